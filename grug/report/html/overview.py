"""The top of a run's page: how it stands, what is wrong now, and its goodput."""

import statistics
from collections.abc import Iterator
from typing import Any

from grug.report.history import step_wall_seconds
from grug.report.html import shares
from grug.report.html.markup import Markup, alert, heading, join, note, section, table, tag, tiles
from grug.report.lost_time import cause_text
from grug.report.nodes import local_time, node_lines
from grug.report.summary import numbers
from grug.text import clock, count, duration, hosts_text, number, share_text

_TONES = {"running": "good", "finished": "good", "failed": "bad", "lost": "bad"}
_RECENT_STEPS = 100
_LAST_LINES = 8
_LONGEST_MESSAGE = 1500


def overview(url: str, report: dict[str, Any], as_of: float | None) -> Markup:
    tone = _TONES.get(report["state"], "plain")
    return join(
        [
            heading(report["name"], report["state"], "warning" if tone == "good" and report["warnings"] else tone),
            note(url, f" \N{MIDDLE DOT} up to {local_time(as_of)}" if as_of else ""),
            *_alerts(report),
            tiles(_figures(report)),
        ]
    )


def _alerts(report: dict[str, Any]) -> Iterator[Markup]:
    if report["state"] == "failed" and (failure := report["failure"]):
        where = "" if failure["rank"] is None else f", in rank {failure['rank']} on {failure['host']}"
        when = f" at step {failure['step']:,}" if failure["step"] else ""
        last_lines = "\n".join(failure["last_lines"][-_LAST_LINES:])[-_LONGEST_MESSAGE:]
        title = f"Failed{when}{where} ({failure['kind']})"
        yield alert("bad", title, failure["message"][:_LONGEST_MESSAGE], tag("pre", last_lines) if last_lines else "")
    if report["state"] == "lost":
        yield alert("bad", "Lost", "Its launcher ended without a verdict. `grug resume` continues it.")
    for warning in report["warnings"]:
        yield alert("warning", f"Warning: {warning['kind']}, since {local_time(warning['since'])}", warning["message"])
    if suspects := [each for each in report["rollbacks"] if each["outcome"] == "silent_corruption"]:
        hosts = list(dict.fromkeys(host for each in suspects for host in each["evidence"]["hosts"]))
        text = (
            f"{count(len(suspects), 'fault')} did not come again on the same batches, the last at step "
            f"{suspects[-1]['evidence']['step']:,}. See the rollbacks below."
        )
        yield alert(
            "warning", "Suspected silent corruption", text, f" Have {hosts_text(hosts)} checked." if hosts else ""
        )
    for each in report["damaged_checkpoints"]:
        yield alert("warning", f"Damaged checkpoint of step {each['step']:,}", f"{each['path']}: {each['damage']}")
    if any(node["cause"] != "config" for node in report["excluded_nodes"]):
        yield alert("warning", "Nodes left out", "\n".join(node_lines(report | {"spare_nodes": []})))


def _figures(report: dict[str, Any]) -> Iterator[tuple[str, str, str]]:
    total = f"of {report['total_steps']:,}" if report["total_steps"] else ""
    yield "Step", f"{report['step']:,}", total + (f"; {clock(left)} left" if (left := report["seconds_left"]) else "")
    if (loss := report["metrics"].get("loss")) and not isinstance(loss["value"], list):
        # Millions in full would not fit.
        value = f"{loss['value']:.4g}" if abs(loss["value"] or 0) >= 1e6 else number(loss["value"])
        yield "Loss", value, f"{number(loss['first'])} at first"
    if recent := report["steps"][-_RECENT_STEPS:]:
        typical = statistics.median(map(step_wall_seconds, recent))
        tokens = report["metrics"].get("tokens", {}).get("value")
        is_rate = isinstance(tokens, int | float) and typical > 0
        yield "Step time", duration(typical), f"{number(tokens / typical)} tokens/s" if is_rate else "recent median"
        if mfu := numbers(recent, "mfu"):
            yield "MFU", share_text(statistics.median(mfu)), "recent median"
    if report["goodput"] is not None:
        yield "Goodput", f"{report['goodput']:.1%}", f"of {duration(sum(report['wall_seconds'].values()))}"
    if saved := [each["step"] for each in report["checkpoints"]]:
        behind = report["step"] - max(saved)
        yield "Checkpoint", f"{max(saved):,}", f"{count(behind, 'step')} behind" if behind > 0 else "up to date"
    else:
        yield "Checkpoint", "none", ""
    restarts = sum(row["cause"] != "rollback" for row in report["recoveries"])
    yield "Restarts", f"{restarts:,}", f"and {count(len(each), 'rollback')}" if (each := report["rollbacks"]) else ""


def goodput_section(share: float | None, lost: list[dict[str, Any]]) -> Markup:
    if share is None:
        return Markup()
    rows = [
        [
            cause_text(row),
            duration(row["seconds"]),
            f"{row['share']:.2%}",
            shares.bar([(cause_text(row), row["seconds"])], lost[0]["seconds"], first_colour=5),
        ]
        for row in lost
    ]
    return section(
        "Goodput",
        note(f"{share:.1%} of the wall time went on steps that the run has kept."),
        table(["The rest was lost to", "Time", "Share", ""], rows, "with-bars") if rows else "",
    )
