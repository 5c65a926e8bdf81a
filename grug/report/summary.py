"""`grug report`, as JSON data and as text."""

import statistics
from collections import Counter
from typing import Any

from grug.config.units import size
from grug.report.cadence import DEFAULT_FAILURE_EVERY, cadence_text, suggest_cadence
from grug.report.comparison import compare_changes, comparison_rows
from grug.report.history import History, Row, felt_seconds, read_history
from grug.report.spending import LABELS, wall_seconds
from grug.report.status import read_status, status_lines
from grug.rundir.directory import RunDirectory
from grug.text import change_text, columns, count, duration


def read_report(
    directory: RunDirectory, history: History | None = None, failure_every: float = DEFAULT_FAILURE_EVERY
) -> dict[str, Any]:
    history, status = history or read_history(directory), read_status(directory)
    return status | {
        "host_memory": _host_memory(directory, status["workers"]),
        "steps": history.steps,
        "saves": history.saves,
        "failed_saves": history.failed_saves,
        "failures": [{"attempt": span.number, **span.failure} for span in history.spans if span.failure],
        "wall_seconds": wall_seconds(history),
        "changes": compare_changes(history),
        "suggested_cadence": suggest_cadence(history, failure_every),
    }


def _host_memory(directory: RunDirectory, workers: list[Row]) -> Row:
    """The newest launch's forecast, and the highest sum of the peaks of one node's workers."""
    by_node: Counter[int] = Counter()
    for worker in workers:
        by_node[worker["node"]] += worker["peak_rss_bytes"]
    forecast = (directory.launch() or {}).get("host_memory", {"peak_bytes_per_node": None})
    return {**forecast, "measured_bytes_per_node": max(by_node.values(), default=0) or None}


def report_lines(report: dict[str, Any]) -> list[str]:
    lines = status_lines(report) + figure_lines(report)
    if total := sum((spent := report["wall_seconds"]).values()):
        shares = [f"{LABELS[name]} {seconds / total:.0%}" for name, seconds in spent.items() if seconds >= total / 200]
        lines.append(f"wall time {duration(total)}: {'; '.join(shares)}")
    for change in report["changes"]:
        lines.append(f"grug set at step {change['step']}: {', '.join(map(change_text, change['changes']))}")
        lines += [f"  {line}" for line in columns([["", "before", "after"], *comparison_rows(change)])]
    return lines + [cadence_text(advice) for advice in [report["suggested_cadence"]] if advice]


def figure_lines(report: dict[str, Any]) -> list[str]:
    lines = []
    if steps := report["steps"]:
        seconds = [felt_seconds(step) for step in steps]
        median, worst = duration(statistics.median(seconds)), duration(max(seconds))
        lines.append(f"{count(len(steps), 'step')}: median {median}, worst {worst} with compiles")
    if losses := numbers(steps, "loss"):
        lines.append(f"loss: {losses[0]:.3f} at first, {losses[-1]:.3f} at last")
    if dropped := numbers(steps, "dropped"):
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
    return lines + [f"the save of step {save['step']} failed: {save['message']}" for save in report["failed_saves"]]


def numbers(rows: list[Row], name: str) -> list[float]:
    return [row[name] for row in rows if isinstance(row.get(name), int | float)]
