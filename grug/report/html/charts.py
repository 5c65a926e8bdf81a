"""Charts as inline SVG, whose size does not grow with their data."""

import base64
import statistics
import struct
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

from grug.report.html.axes import BOTTOM, HEIGHT, LEFT, RIGHT, TOP, WIDTH, Axis, Marks, draw_marks, frame, x_of, y_of
from grug.report.html.markup import Markup, join, tag

T = TypeVar("T")
Point = tuple[float, float]

COLUMNS = (RIGHT - LEFT) // 2
_HEAT = (217, 90, 13)


@dataclass(frozen=True)
class Series:
    label: str
    colour: int
    runs: Sequence[Sequence[Point]]
    """Each is drawn as a line of its own."""


def by_column(x: Axis, items: Iterable[tuple[float, T]], columns: int = COLUMNS) -> dict[int, list[T]]:
    found = defaultdict(list)
    for place, item in items:
        found[min(int(x.share(place) * columns), columns - 1)].append(item)
    return dict(sorted(found.items()))


def lines(title: str, x: Axis, y: Axis, series: Sequence[Series], marks: Sequence[Marks] = ()) -> Markup:
    """Where points share a column, the line is their median and a band spans them all, so no spike is lost."""
    shapes = [shape for each in series for run in each.runs if run for shape in _line(x, y, run, each.colour)]
    keys = [(each.label, each.colour) for each in series if each.label]
    keys += [(kind.label, kind.colour) for kind in marks if kind.places]
    return join([_svg(title, HEIGHT, *frame(x, y), *draw_marks(x, marks), *shapes), legend(keys)])


def _line(x: Axis, y: Axis, run: Sequence[Point], colour: int) -> Iterator[Markup]:
    columns = by_column(x, ((point[0], point) for point in run)).values()

    def path(pick: Callable[[list[float]], float]) -> list[str]:
        return [f"{x_of(x, each[0][0]):.1f},{y_of(y, pick([value for _, value in each])):.1f}" for each in columns]

    if len(columns) < len(run):
        yield tag("polygon", points=" ".join([*path(max), *reversed(path(min))]), class_=f"band c{colour}")
    middle = path(statistics.median)
    # The repeat makes a lone point a dot.
    yield tag("polyline", points=" ".join([*middle, middle[-1]]), class_=f"line c{colour}")


def heat(title: str, x: Axis, y: Axis, columns: Sequence[Sequence[float] | None], low: float, high: float) -> Markup:
    """Each column holds one value for each row, from the bottom up. The stronger the colour, the nearer to `high`."""
    count = max(len(column or ()) for column in columns)
    # Rows that share a pixel show their highest.
    each = -(-count * 2 // (BOTTOM - TOP))

    def strength(column: Sequence[float] | None, row: int) -> int:
        values = column[row : row + each] if column else ()
        return round(16 + 239 * min(max((max(values) - low) / (high - low or 1), 0), 1)) if values else 0

    rows = [bytes(strength(column, row) for column in columns) for row in reversed(range(0, count, each))]
    box = {"x": LEFT, "y": TOP, "width": RIGHT - LEFT, "height": BOTTOM - TOP}
    image = tag("image", href=_png(rows), preserveAspectRatio="none", **box)
    return _svg(title, HEIGHT, *frame(x, y, grid=False), image)


def _png(rows: list[bytes]) -> str:
    """One colour, and each byte its opacity."""
    chunks = {
        b"IHDR": struct.pack(">IIBBBBB", len(rows[0]), len(rows), 8, 3, 0, 0, 0),
        b"PLTE": bytes(_HEAT) * 256,
        b"tRNS": bytes(range(256)),
        b"IDAT": zlib.compress(b"".join(b"\0" + row for row in rows)),
        b"IEND": b"",
    }
    data = b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(body)) + name + body + struct.pack(">I", zlib.crc32(name + body))
        for name, body in chunks.items()
    )
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def shares(title: str, parts: Sequence[tuple[str, float]]) -> Markup:
    total, start, bars = sum(amount for _, amount in parts), 0.0, []
    for colour, (label, amount) in enumerate(parts):
        width = WIDTH * amount / total
        bars.append(tag("rect", tag("title", label), x=start, y=4, width=width, height=24, class_=f"bar c{colour}"))
        start += width
    keys = [(label, colour) for colour, (label, amount) in enumerate(parts) if amount]
    return join([_svg(title, 34, *bars), legend(keys)])


def bars(title: str, rows: Sequence[tuple[str, float, float, float]], text: Callable[[float], str]) -> Markup:
    """Each row is a label, a value, and the lowest and the highest of its repeats."""
    left, shapes = 190, []
    scale = (WIDTH - left - 90) / (max(high for *_, high in rows) or 1)
    for index, (label, value, low, high) in enumerate(rows):
        top = 4 + 24 * index
        shapes += [
            tag("text", label[:28], x=left - 8, y=top + 13, text_anchor="end"),
            tag("rect", x=left, y=top, width=value * scale + 1.0, height=18, class_="bar c0"),
            tag("line", x1=left + low * scale, x2=left + high * scale, y1=top + 9, y2=top + 9, class_="mark c1"),
            tag("text", text(value), x=left + high * scale + 8, y=top + 13),
        ]
    return _svg(title, 8 + 24 * len(rows), *shapes)


def legend(keys: Sequence[tuple[str, int]]) -> Markup:
    return tag("div", *(tag("span", tag("i", class_=f"c{colour}"), label) for label, colour in keys), class_="legend")


def _svg(title: str, height: int, *shapes: Markup) -> Markup:
    chart = tag("svg", *shapes, viewBox=f"0 0 {WIDTH} {height}", role="img", aria_label=title)
    return tag("div", chart, class_="scrolls")
