"""A run before and after each `grug set`."""

import statistics
from collections.abc import Callable
from itertools import pairwise
from typing import Any

from grug.config.units import size
from grug.report.history import History, Row, felt_seconds
from grug.text import duration

FIGURES: dict[str, tuple[str, Callable[[Any], str]]] = {
    "steps": ("steps", "{:,}".format),
    "saves": ("saves", "{:,}".format),
    "median_step_seconds": ("median step", duration),
    "worst_step_seconds": ("worst step", duration),
    "median_blocked_seconds": ("wait for a save", duration),
    "peak_rss_bytes": ("highest rank's memory", size),
    "page_faults_per_second": ("page faults a second", "{:,.0f}".format),
}


def compare_changes(history: History) -> list[Row]:
    """Each side reaches as far as the neighbouring change."""
    edges = [float("-inf"), *(change["time"] for change in history.changes), float("inf")]
    sides = [_figures(history, start, end) for start, end in pairwise(edges)] if history.changes else []
    return [
        change | {"before": before, "after": after}
        for change, (before, after) in zip(history.changes, pairwise(sides), strict=True)
    ]


def comparison_rows(change: Row) -> list[list[str]]:
    return [
        [label, *("none" if (value := change[side][name]) is None else text(value) for side in ("before", "after"))]
        for name, (label, text) in FIGURES.items()
    ]


def _figures(history: History, start: float, end: float) -> Row:
    def within(rows: list[Row]) -> list[Row]:
        return [row for row in rows if start <= row["time"] < end]

    seconds = [felt_seconds(step) for step in within(history.warm_steps)]
    blocked = [save["blocked_seconds"] for save in within(history.saves)]
    # Start-up has faults and peaks of its own.
    trained = [
        [sample for sample in within(span.memory) if sample["time"] > span.steps[0]["time"]]
        for span in history.spans
        if span.steps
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
