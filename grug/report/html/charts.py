"""Charts as inline SVG, whose size does not grow with their data."""

import base64
import math
import statistics
import struct
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

from grug.report.html.markup import Markup, join, tag

T = TypeVar("T")
Point = tuple[float, float]

WIDTH, HEIGHT = 920, 220
LEFT, RIGHT, TOP, BOTTOM = 80, 876, 16, 194
_CLOCK_STEPS = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10800, 21600, 43200, 86400)
COLUMNS = (RIGHT - LEFT) // 2
_HEAT_RGB = (217, 90, 13)


@dataclass(frozen=True)
class Axis:
    """The range of one axis, and how its ticks are placed and labelled."""

    low: float
    high: float
    text: Callable[[float], str]
    unit: float = 1
    """Ticks fall on round multiples of it."""
    is_clock: bool = False
    is_whole: bool = False

    def share(self, value: float) -> float:
        """How far along the axis a value lies, from 0 to 1."""
        return (value - self.low) / (self.high - self.low) if self.high > self.low else 0.5

    def ticks(self, most: int) -> list[float]:
        rough = (self.high - self.low) / most
        if rough <= 0:
            return [self.low]
        if self.is_clock and rough <= _CLOCK_STEPS[-1]:
            step: float = next(each for each in _CLOCK_STEPS if each >= rough)
        else:
            unit = _CLOCK_STEPS[-1] if self.is_clock else self.unit
            power = unit * 10 ** math.floor(math.log10(rough / unit))
            step = max(next(power * n for n in (1, 2, 5, 10, 20) if power * n >= rough), 1 if self.is_whole else 0)
        return [n * step for n in range(math.ceil(self.low / step), math.floor(self.high / step) + 1)]


@dataclass(frozen=True)
class Marks:
    """Vertical lines for one kind of event, such as saves."""

    label: str
    colour: int
    places: Sequence[tuple[float, str]]
    """Each mark's place on the x axis, and its tooltip."""
    tall: bool = True


@dataclass(frozen=True)
class Series:
    """Points that share a colour and an entry in the legend."""

    label: str
    colour: int
    runs: Sequence[Sequence[Point]]
    """Each is drawn as a line of its own."""
    is_wide: bool = False


def by_column(x: Axis, items: Iterable[tuple[float, T]], columns: int = COLUMNS) -> dict[int, list[T]]:
    """Group items by the column of the chart in which their place on the x axis falls."""
    found = defaultdict(list)
    for place, item in items:
        found[min(int(x.share(place) * columns), columns - 1)].append(item)
    return dict(sorted(found.items()))


def lines(
    title: str, x: Axis, y: Axis, series: Sequence[Series], marks: Sequence[Marks] = (), *, level: float | None = None
) -> Markup:
    """Where points share a column, the line is their median and a band spans them all, so no spike is lost.

    `level` is a value to read the lines against, such as zero.
    """
    shapes = [shape for each in series for run in each.runs if run for shape in _line(x, y, run, each)]
    if level is not None:
        shapes.insert(0, tag("line", x1=LEFT, x2=RIGHT, y1=_y_pixel(y, level), y2=_y_pixel(y, level), class_="level"))
    keys = [(each.label, each.colour) for each in series if each.label]
    keys += [(kind.label, kind.colour) for kind in marks if kind.places]
    return join([_svg(title, HEIGHT, *_frame(x, y), *_draw_marks(x, marks), *shapes), legend(keys)])


def _line(x: Axis, y: Axis, run: Sequence[Point], series: Series) -> Iterator[Markup]:
    columns = by_column(x, ((point[0], point) for point in run)).values()

    def path(pick: Callable[[list[float]], float]) -> list[str]:
        return [
            f"{_x_pixel(x, each[0][0]):.1f},{_y_pixel(y, pick([value for _, value in each])):.1f}" for each in columns
        ]

    if len(columns) < len(run):
        yield tag("polygon", points=" ".join([*path(max), *reversed(path(min))]), class_=f"band c{series.colour}")
    middle = path(statistics.median)
    # The last point is repeated so that a line of one point shows as a dot.
    style = "line wide" if series.is_wide else "line"
    yield tag("polyline", points=" ".join([*middle, middle[-1]]), class_=f"{style} c{series.colour}")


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
    return _svg(title, HEIGHT, *_frame(x, y, grid=False), image)


def _png(rows: list[bytes]) -> str:
    """A data URL for an image of one colour, in which each byte of `rows` is a pixel's opacity."""
    chunks = {
        b"IHDR": struct.pack(">IIBBBBB", len(rows[0]), len(rows), 8, 3, 0, 0, 0),
        b"PLTE": bytes(_HEAT_RGB) * 256,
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
    """One bar, divided among the labelled amounts."""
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


def _x_pixel(axis: Axis, value: float) -> float:
    return LEFT + axis.share(value) * (RIGHT - LEFT)


def _y_pixel(axis: Axis, value: float) -> float:
    return BOTTOM - axis.share(value) * (BOTTOM - TOP)


def _frame(x: Axis, y: Axis, *, grid: bool = True) -> Iterator[Markup]:
    for value in y.ticks(5):
        if grid:
            yield tag("line", x1=LEFT, x2=RIGHT, y1=_y_pixel(y, value), y2=_y_pixel(y, value), class_="grid")
        yield tag("text", y.text(value), x=LEFT - 8, y=_y_pixel(y, value) + 4, text_anchor="end")
    for value in x.ticks(8):
        yield tag("line", x1=_x_pixel(x, value), x2=_x_pixel(x, value), y1=BOTTOM, y2=BOTTOM + 5, class_="grid")
        yield tag("text", x.text(value), x=_x_pixel(x, value), y=BOTTOM + 19, text_anchor="middle")


def _draw_marks(x: Axis, marks: Sequence[Marks]) -> Iterator[Markup]:
    for kind in marks:
        # Keep one mark in every three pixels, since closer ones cannot be told apart.
        for place, text in {round(_x_pixel(x, place) / 3): (place, text) for place, text in kind.places}.values():
            style, bottom = ("mark dashed", BOTTOM) if kind.tall else ("mark", TOP - 4)
            at = _x_pixel(x, place)
            yield tag("line", tag("title", text), x1=at, x2=at, y1=2, y2=bottom, class_=f"{style} c{kind.colour}")
