"""Formats numbers, ranks, settings, tables and users' own text for people to read."""

import json
import math
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import groupby
from typing import Any

from grug.config.env.passwords import mask_passwords
from grug.config.tree import as_text

# All control characters but the tab and the newline, and those that reorder the text around them.
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
# Colours pass. Anything else could move the cursor or retitle the terminal.
_CONTROL_BUT_COLOURS = re.compile(r"\x1b(?!\[[0-9;]*m)|[\x00-\x08\x0b\x0c\x0e-\x1a\x1c-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """With passwords masked, and control characters spelt out so that a terminal does not act on them."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), mask_passwords(text))


def one_line(text: str) -> str:
    """For a name in a list or a table, where a line of its own would pass for grug's."""
    return printable(text).replace("\n", "\\n").replace("\t", "\\t")


def only_colours(output: str) -> str:
    """A worker's own output, without the control characters that do more than colour it or end a line."""
    return _CONTROL_BUT_COLOURS.sub("", output)


def masked_json(data: Any, **options: Any) -> str:
    """As `json.dumps`, with the passwords in URLs masked."""
    text = json.dumps(data, **options)
    return json.dumps(mask_passwords(data), **options) if "@" in text else text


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


def number(value: float | None) -> str:
    """A metric's value, such as `2.318`, `46,137,344` or `1e+23`. One that was not finite is stored as None."""
    if value is None or not math.isfinite(value):
        return "not finite"
    return f"{value:,.0f}" if 999.95 <= abs(value) < 1e9 else f"{value:.4g}"


def loss_text(loss: float | None) -> str:
    """With three decimals, so that it keeps its width from step to step, unless it is tiny, huge or not finite."""
    return f"{loss:.3f}" if loss is not None and (loss == 0 or 0.01 <= abs(loss) < 1000) else number(loss)


def share_text(share: float) -> str:
    """A user's own metric, such as `mfu` or `dropped`, may be a percentage or a count."""
    return f"{share:.1%}" if 0 <= share <= 1 else number(share)


def spans_of(numbers: Iterable[int]) -> list[tuple[int, int]]:
    """Each run of consecutive numbers, as its first and its last."""
    # Consecutive numbers have the same difference from their index.
    runs = ([n for _, n in run] for _, run in groupby(enumerate(sorted(numbers)), lambda pair: pair[1] - pair[0]))
    return [(run[0], run[-1]) for run in runs]


def span_texts(numbers: Iterable[int]) -> list[str]:
    """Such as `0-3` and `7`."""
    return [str(first) if first == last else f"{first}-{last}" for first, last in spans_of(numbers)]


def ranks_text(ranks: Collection[int], most: int = 8) -> str:
    """Such as `ranks 0-3, 7`, with at most `most` ranges."""
    return _numbers_text("rank", ranks, most)


def steps_text(steps: Collection[int], most: int = 8) -> str:
    """Such as `steps 41-45, 90`."""
    return _numbers_text("step", steps, most)


def spans_text(numbers: Collection[int], most: int) -> str:
    """Such as `0-3, 7, ...`, with at most `most` ranges."""
    spans = span_texts(numbers)
    return ", ".join([*spans[:most], "..."] if len(spans) > most else spans)


def _numbers_text(noun: str, numbers: Collection[int], most: int) -> str:
    return f"{noun}{'s' if len(numbers) > 1 else ''} {spans_text(numbers, most)}"


def hosts_text(hosts: Sequence[str], most: int = 6) -> str:
    return ", ".join(hosts[:most]) + (f" and {len(hosts) - most:,} more" if len(hosts) > most else "")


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
