"""One run's part of a page."""

import statistics
from collections.abc import Callable, Mapping
from typing import Any

from grug.config.env.passwords import mask_passwords
from grug.config.tree import as_text, flatten
from grug.config.units import size
from grug.report import lineage
from grug.report.cadence import cadence_text, snapshots_text
from grug.report.groups import group_table
from grug.report.history import History, Row
from grug.report.html import shares
from grug.report.html.incidents import log_section, rollbacks_section
from grug.report.html.markup import Markup, folded, join, note, section, table, tag
from grug.report.html.metric_charts import MetricCharts
from grug.report.html.overview import goodput_section, overview
from grug.report.html.timeline import Timeline
from grug.report.incident_text import without_rollbacks
from grug.report.recoveries import RECOVERY_HEADS, STAGE_LABELS, recovery_cells
from grug.report.status import allocator_lines
from grug.report.summary import WALL_TIME_LABELS, comparison_rows, figure_lines, numbers
from grug.rundir.directory import RunDirectory
from grug.text import change_text, count, duration

_RANKS_LISTED = 5
_RECOVERIES_LISTED = 10


def run_article(directory: RunDirectory, history: History, report: dict[str, Any]) -> Markup:
    """What the person on call asks comes first, then the metrics, and then the system."""
    timeline = Timeline(history, report)
    facts = [
        *figure_lines(report),
        *lineage.status_lines(without_rollbacks(report)),
        *allocator_lines(report["workers"]),
    ]
    return tag(
        "article",
        overview(directory.url, report, history.attempts[-1].ended if history.attempts else None),
        goodput_section(report["goodput"], report["lost_time"]),
        log_section(history, report),
        rollbacks_section(report["rollbacks"]),
        *MetricCharts(history, report).sections(),
        timeline.step_time(),
        timeline.nodes(),
        timeline.memory(),
        _wall_time(report["wall_seconds"]),
        _slowest_ranks(report["workers"]),
        _groups(report["groups"]),
        recoveries_section(report["recoveries"]),
        *map(_change, report["changes"]),
        _cadence(report["suggested_cadence"], report["suggested_snapshots"]),
        section("Other figures", tag("ul", *(tag("li", fact) for fact in facts))) if facts else "",
        settings_section(directory.resolved()),
        _environment(directory.environments(report["attempts"])),
    )


def _wall_time(spent: Mapping[str, float]) -> Markup:
    if not (total := sum(spent.values())):
        return Markup()
    parts = [
        (f"{WALL_TIME_LABELS[name]}: {duration(seconds)}, {seconds / total:.1%}", seconds)
        for name, seconds in spent.items()
    ]
    return section("Where the wall time went", shares.shares("Wall time", parts))


def _slowest_ranks(workers: list[Row]) -> Markup:
    measures: list[tuple[str, str, Callable[[float], str]]] = [
        ("own_step_seconds", "Own time in a step", duration),
        ("save_seconds", "Time to write its share", duration),
        ("peak_rss_bytes", "Peak memory", size),
    ]
    heads, columns = [], []
    for name, title, text in measures:
        if values := numbers(workers, name):
            worst = sorted((w for w in workers if w.get(name) is not None), key=lambda w: -w[name])[:_RANKS_LISTED]
            heads.append(f"{title} (median {text(statistics.median(values))})")
            columns.append([f"{text(w[name])}  rank {w['rank']} on {w['host']}" for w in worst])
    if not columns:
        return Markup()
    return section(
        "Slowest ranks",
        note("In the newest attempt. A rank's own time leaves out its wait for its devices and its peers."),
        table(heads, zip(*columns, strict=False)),
    )


def _groups(groups: list[Row]) -> Markup:
    if not groups:
        return Markup()
    heads, *rows = group_table(groups)
    return section(
        "Groups of workers",
        note("Medians in the newest attempt. A rank's own time leaves out its wait for its devices and its peers."),
        table([head.capitalize() for head in heads], rows),
    )


def recoveries_section(rows: list[Row], most: int = _RECOVERIES_LISTED) -> Markup:
    spent = {label: sum(row["seconds"][name] for row in rows) for name, label in STAGE_LABELS.items()}
    if not sum(spent.values()):
        return Markup()
    parts = [(f"{label}: {duration(seconds / len(rows))}", seconds) for label, seconds in spent.items()]
    longest = max(sum(row["seconds"].values()) for row in rows[-most:])
    cells = [
        [*recovery_cells(row), shares.bar([(STAGE_LABELS[k], v) for k, v in row["seconds"].items()], longest)]
        for row in rows[-most:]
    ]
    return section(
        f"Recoveries: the last {most} of {len(rows)}" if len(rows) > most else "Recoveries",
        note("The mean of all, and then each one."),
        shares.shares("Where a recovery's time went", parts),
        table([*(head.capitalize() for head in RECOVERY_HEADS), ""], cells, "figures-only with-bars"),
    )


def _cadence(saves: Row | None, snapshots: Row | None) -> Markup:
    texts = [text(advice) for text, advice in ((cadence_text, saves), (snapshots_text, snapshots)) if advice]
    return section("Cadence", *(tag("p", text) for text in texts)) if texts else Markup()


def _change(change: Row) -> Markup:
    return section(
        f"grug set at step {change['step']:,}",
        tag("p", tag("code", ", ".join(map(change_text, change["changes"])))),
        table(["", "Before", "After"], comparison_rows(change)) if change["before"] else "",
    )


def settings_section(resolved: Mapping[str, Any] | None) -> Markup:
    if resolved is None:
        return Markup()
    rows = [
        [key, as_text(value), resolved["origins"].get(key, "default")]
        for key, value in flatten(mask_passwords(resolved["config"]))
    ]
    head = ["Setting", "Value", "Origin"]
    defaults = [row for row in rows if row[2] == "default"]
    return section(
        "Settings",
        table(head, (row for row in rows if row[2] != "default")),
        folded(f"{len(defaults)} settings at their defaults", table(head, defaults)),
    )


def _environment(workers: list[Row]) -> Markup:
    """A variable that differs between ranks is shown once, as rank 0 has it."""
    if not workers:
        return Markup()
    rows = []
    for name, origins in sorted(workers[0]["origins"].items()):
        values = {worker["env"].get(name) for worker in workers}
        value = workers[0]["env"].get(name, "removed")
        others = tag("small", f"in rank 0; the ranks have {len(values)} values") if len(values) > 1 else ""
        parts = origins if isinstance(origins, str) else "\n".join(f"{key}: {each}" for key, each in origins.items())
        rows.append([name, join([value, others]), parts])
    return section("Environment", folded(count(len(rows), "variable"), table(["Variable", "Value", "Origin"], rows)))
