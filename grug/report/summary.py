"""`grug report` as JSON data and as text: a run's figures, where its time went, and the effect of each `grug set`."""

import statistics
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import compress, pairwise
from typing import Any

from grug.config.units import size
from grug.report.cadence import DEFAULT_FAILURE_EVERY, cadence_text, snapshots_text, suggest_cadence, suggest_snapshots
from grug.report.groups import compare_groups, group_lines
from grug.report.history import History, Row, read_history, step_wall_seconds
from grug.report.incident_text import incident_lines, without_rollbacks
from grug.report.incidents import failures, resizes, rollbacks, spikes
from grug.report.lost_time import lost_time, lost_time_line, saving_seconds
from grug.report.metrics import metric_lines, metric_summaries
from grug.report.recoveries import goodput, recoveries, recovery_line
from grug.report.status import read_status, status_lines
from grug.rundir.directory import RunDirectory
from grug.text import change_text, columns, count, duration, share_text

WALL_TIME_LABELS = {
    "training": "training",
    "saving": "waiting for saves and snapshots",
    "starting": "starting, restoring and compiling",
    "redone": "steps that were done again",
    "other": "between steps, failing and exiting",
    "stopped": "not running",
}
_SNAPSHOT_TIMES = ("blocked_seconds", "total_seconds")
_COMPARED_FIGURES: dict[str, tuple[str, Callable[[Any], str]]] = {
    "steps": ("steps", "{:,}".format),
    "saves": ("saves", "{:,}".format),
    "median_step_seconds": ("median step", duration),
    "worst_step_seconds": ("worst step", duration),
    "median_blocked_seconds": ("wait for a save", duration),
    "peak_rss_bytes": ("highest rank's memory", size),
    "page_faults_per_second": ("page faults a second", "{:,.0f}".format),
}


def read_report(directory: RunDirectory) -> dict[str, Any]:
    return read_history_and_report(directory)[1]


def read_history_and_report(
    directory: RunDirectory, failure_every: float = DEFAULT_FAILURE_EVERY
) -> tuple[History, dict[str, Any]]:
    # The status takes some twenty requests in a row, so it is read beside the history.
    with ThreadPoolExecutor(2, "grug-read") as pool:
        reading_status, reading_launch = pool.submit(read_status, directory), pool.submit(directory.launch)
        history, status = read_history(directory), reading_status.result()
    recovered = recoveries(history)
    return history, status | {
        "host_memory": _host_memory(reading_launch.result() or {}, status["workers"]),
        "groups": compare_groups(status["workers"]),
        "steps": history.steps,
        "metrics": metric_summaries(history),
        "saves": history.saves,
        "failed_saves": history.failed_saves,
        "failures": failures(history),
        "spikes": spikes(history),
        "rollbacks": rollbacks(history),
        "resizes": resizes(history),
        "wall_seconds": wall_seconds(history),
        "goodput": goodput(history),
        "lost_time": lost_time(history, recovered),
        "recoveries": recovered,
        "snapshots": _snapshot_figures(history.snapshots),
        "changes": compare_changes(history),
        "suggested_cadence": suggest_cadence(history, failure_every),
        "suggested_snapshots": suggest_snapshots(history, failure_every),
    }


def _snapshot_figures(snapshots: list[Row]) -> Row | None:
    if not snapshots:
        return None
    medians = {f"median_{name}": statistics.median(numbers(snapshots, name)) for name in _SNAPSHOT_TIMES}
    return {"count": len(snapshots), "bytes": snapshots[-1]["bytes"], **medians}


def _host_memory(launch: Row, workers: list[Row]) -> Row:
    """The newest launch's forecast, and the highest sum of the peaks of one node's workers."""
    by_node: Counter[int] = Counter()
    for worker in workers:
        by_node[worker["node"]] += worker["peak_rss_bytes"]
    forecast = launch.get("host_memory", {"peak_bytes_per_node": None})
    return {**forecast, "measured_bytes_per_node": max(by_node.values(), default=0) or None}


def report_lines(report: dict[str, Any]) -> list[str]:
    # The report has fuller accounts of the metrics and of goodput than the status has.
    status = status_lines(without_rollbacks(report) | {"goodput": None}, with_metrics=False)
    parts = [status + _goodput_lines(report), incident_lines(report), metric_lines(report["metrics"])]
    return [
        line for part in [*parts, _system_lines(report), group_lines(report["groups"])] if part for line in ("", *part)
    ][1:]


def _goodput_lines(report: dict[str, Any]) -> list[str]:
    if report["goodput"] is None:
        return []
    lines = [f"goodput {report['goodput']:.1%}: the share of the wall time in steps that were kept"]
    return [*lines, lost_time_line(report["lost_time"])] if report["lost_time"] else lines


def _system_lines(report: dict[str, Any]) -> list[str]:
    lines = figure_lines(report)
    if total := sum((spent := report["wall_seconds"]).values()):
        shares = [
            f"{WALL_TIME_LABELS[name]} {seconds / total:.0%}"
            for name, seconds in spent.items()
            if seconds >= total / 200
        ]
        lines.append(f"wall time {duration(total)}: {'; '.join(shares)}")
    for change in report["changes"]:
        lines.append(f"grug set at step {change['step']}: {', '.join(map(change_text, change['changes']))}")
        if change["before"]:
            lines += [f"  {line}" for line in columns([["", "before", "after"], *comparison_rows(change)])]
    if advice := report["suggested_cadence"]:
        lines.append(cadence_text(advice))
    if advice := report["suggested_snapshots"]:
        lines.append(snapshots_text(advice))
    return lines


def figure_lines(report: dict[str, Any]) -> list[str]:
    lines = []
    if steps := report["steps"]:
        seconds = [step_wall_seconds(step) for step in steps]
        median, worst = duration(statistics.median(seconds)), duration(max(seconds))
        lines.append(f"{count(len(steps), 'step')}: median {median}, worst {worst} with compiles")
    if mfu := numbers(steps, "mfu"):
        lines.append(f"MFU: median {share_text(statistics.median(mfu))}")
    if (dropped := numbers(steps, "dropped")) and 0 <= min(dropped) <= max(dropped) <= 1:
        lines.append(f"dropped tokens: {statistics.fmean(dropped):.2%} on average, {max(dropped):.2%} at worst")
    if measured := report["host_memory"]["measured_bytes_per_node"]:
        forecast = report["host_memory"]["peak_bytes_per_node"]
        lines.append(
            f"host memory of a node: {size(measured)} at most, forecast {size(forecast) if forecast else 'unknown'}"
        )
    if saves := report["saves"]:
        lines.append(
            f"{count(len(saves), 'save')} of {size(saves[-1]['bytes'])}: "
            f"median {duration(statistics.median(numbers(saves, 'total_seconds')))}, "
            f"and training waited {duration(sum(numbers(saves, 'blocked_seconds')))} in all"
        )
    if taken := report["snapshots"]:
        lines.append(
            f"{count(taken['count'], 'snapshot')} of {size(taken['bytes'])}: "
            f"median {duration(taken['median_total_seconds'])}, "
            f"of which training waited {duration(taken['median_blocked_seconds'])}"
        )
    if report["recoveries"]:
        lines.append(recovery_line(report["recoveries"]))
    return lines


def numbers(rows: list[Row], name: str) -> list[float]:
    """The values of one field, from the rows in which it is a number."""
    return [row[name] for row in rows if isinstance(row.get(name), int | float)]


def wall_seconds(history: History) -> dict[str, float]:
    """The parts of the time from the first attempt's start to the last event."""
    spent = dict.fromkeys(WALL_TIME_LABELS, 0.0)
    kept = set(map(id, history.steps))
    for attempt in history.attempts:
        whole = attempt.ended - attempt.started
        warm = attempt.training_seconds()[1:]
        training = sum(compress(warm, (id(step) in kept for step in attempt.steps[1:])))
        parts = {
            "starting": attempt.steps[0]["time"] - attempt.started if attempt.steps else whole,
            "training": training,
            "redone": sum(warm) - training,
            "saving": saving_seconds(attempt),
        }
        # Step times come from rank 0 and save waits from the slowest rank, so their sum can exceed the whole a little.
        scale = min(1.0, whole / (sum(parts.values()) or 1))
        for name, seconds in parts.items():
            spent[name] += seconds * scale
        spent["other"] += max(whole - sum(parts.values()), 0)
    if history.attempts:
        spent["stopped"] = max(history.attempts[-1].ended - history.attempts[0].started - sum(spent.values()), 0)
    return spent


def compare_changes(history: History) -> list[Row]:
    """Each `grug set`, with the figures since the change before it and up to the change after it.

    A change of only deadlines and policies leaves training as it is, so it has no figures and divides none.
    """
    measured = [
        change for change in history.changes if not all(each["key"].startswith("faults.") for each in change["changes"])
    ]
    edges = [float("-inf"), *(change["time"] for change in measured), float("inf")]
    figures = [_figures_between(history, start, end) for start, end in pairwise(edges)] if measured else []
    sides = dict(zip(map(id, measured), pairwise(figures), strict=True))
    return [
        change | {"before": before, "after": after}
        for change in history.changes
        for before, after in [sides.get(id(change), (None, None))]
    ]


def comparison_rows(change: Row) -> list[list[str]]:
    return [
        [label, *("none" if (value := change[side][name]) is None else text(value) for side in ("before", "after"))]
        for name, (label, text) in _COMPARED_FIGURES.items()
    ]


def _figures_between(history: History, start: float, end: float) -> Row:
    def within(rows: list[Row]) -> list[Row]:
        return [row for row in rows if start <= row["time"] < end]

    seconds = [step_wall_seconds(step) for step in within(history.warm_steps)]
    blocked = [save["blocked_seconds"] for save in within(history.saves)]
    # Samples from before an attempt's first step are left out, since start-up has page faults and peaks of its own.
    trained = [
        [sample for sample in within(attempt.memory) if sample["time"] > attempt.steps[0]["time"]]
        for attempt in history.attempts
        if attempt.steps
    ]
    trained = [samples for samples in trained if samples]
    sampled = sum(samples[-1]["time"] - samples[0]["time"] for samples in trained)
    faults = sum(max(samples[-1]["page_faults"] - samples[0]["page_faults"], 0) for samples in trained)
    return {
        "steps": len(seconds),
        "saves": len(blocked),
        "median_step_seconds": statistics.median(seconds) if seconds else None,
        "worst_step_seconds": max(seconds, default=None),
        "median_blocked_seconds": statistics.median(blocked) if blocked else None,
        "peak_rss_bytes": max((max(each["mib"]) << 20 for samples in trained for each in samples), default=None),
        "page_faults_per_second": faults / sampled if sampled else None,
    }
