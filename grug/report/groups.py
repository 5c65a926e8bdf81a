"""The config's `workers` groups side by side, and beside the workers that are in none, in the newest attempt."""

import statistics
from collections import defaultdict
from collections.abc import Callable

from grug.config.units import size
from grug.report.history import Row
from grug.text import columns, duration, spans_text

_FIGURES: dict[str, tuple[str, Callable[[float], str]]] = {
    "own_step_seconds": ("own time in a step", duration),
    "save_seconds": ("time to write its share", duration),
    "training_page_faults": ("page faults after step 1", "{:,.0f}".format),
    "rss_bytes": ("memory", size),
    "peak_rss_bytes": ("peak memory", size),
}
_SPANS_SHOWN = 4


def compare_groups(workers: list[Row]) -> list[Row]:
    """The last row, whose name is None, has the workers that no group selects. Empty if there is no group."""
    members: dict[str | None, list[Row]] = defaultdict(list)
    for worker in workers:
        # An earlier release stored no groups.
        for name in worker.get("groups") or [None]:
            members[name].append(worker)
    if not any(members):
        return []
    return [
        {"name": name, "ranks": [worker["rank"] for worker in own], **{key: _median(own, key) for key in _FIGURES}}
        for name, own in sorted(members.items(), key=lambda pair: pair[0] is None)
    ]


def _median(workers: list[Row], key: str) -> float | None:
    """A worker that was never sampled has zeros."""
    values = [each[key] for each in workers if each[key] is not None and (each["peak_rss_bytes"] or "seconds" in key)]
    return statistics.median(values) if values else None


def group_table(groups: list[Row]) -> list[list[str]]:
    """With its headings as the first row."""
    rows = [["group", "ranks", *(label for label, _ in _FIGURES.values())]]
    for group in groups:
        figures = ("unknown" if group[key] is None else text(group[key]) for key, (_, text) in _FIGURES.items())
        rows.append([group["name"] or "(the others)", spans_text(group["ranks"], _SPANS_SHOWN), *figures])
    return rows


def group_lines(groups: list[Row]) -> list[str]:
    if not groups:
        return []
    return [
        "groups of workers, as medians in the newest attempt:",
        *(f"  {row}" for row in columns(group_table(groups))),
    ]
