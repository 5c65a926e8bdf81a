"""Formats numbers, ranks, settings and tables for people to read."""

import json
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

from grug.config.tree import as_text


def clock(seconds: float) -> str:
    """In its two largest units, such as `3m05s` or `2d04h`."""
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if hours or days:
        return f"{days}d{hours:02d}h" if days else f"{hours}h{minutes:02d}m"
    return f"{minutes}m{seconds:02d}s" if minutes else f"{seconds}s"


def count(number: int, noun: str) -> str:
    """Such as `1 node` or `1,024 nodes`."""
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


def ranks_text(ranks: Sequence[int], most: int = 8) -> str:
    """Such as `ranks 0-3, 7`, with at most `most` ranges."""
    # Consecutive ranks have the same difference from their index.
    runs = [[rank for _, rank in run] for _, run in groupby(enumerate(sorted(ranks)), lambda pair: pair[1] - pair[0])]
    spans = [str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs]
    if len(spans) > most:
        spans = [*spans[:most], "..."]
    noun = "ranks" if len(ranks) > 1 else "rank"
    return f"{noun} {', '.join(spans)}"


def allocator_text(settings: Mapping[str, Any] | None) -> str:
    if not settings:
        return "unproven: no Python process has reported its allocator"
    if settings["kind"] == "system":
        return "the system allocator"
    values = (f"{name}={json.dumps(value)}" for name, value in settings.items() if name not in ("kind", "version"))
    return " ".join([f"jemalloc {settings['version']}", *values])


def change_text(change: Mapping[str, Any]) -> str:
    return f"{change['key']}: {as_text(change['before'])} -> {as_text(change['after'])}"


def duration(seconds: float) -> str:
    """To about three significant digits, such as `12.3 ms`, `4.56 s` or `3m05s`."""
    if abs(seconds) < 0.9995:
        return f"{seconds * 1000:.3g} ms"
    return f"{seconds:.3g} s" if abs(seconds) < 100 else clock(seconds)


def columns(rows: Sequence[Sequence[str]]) -> list[str]:
    """The lines of a table, with each column aligned to the left."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip() for row in rows]
