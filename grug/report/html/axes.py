"""The frame of a chart: its scales, ticks and marks."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from grug.report.html.markup import Markup, tag

WIDTH, HEIGHT = 920, 220
LEFT, RIGHT, TOP, BOTTOM = 80, 876, 16, 194
_CLOCK_STEPS = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10800, 21600, 43200, 86400)


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    text: Callable[[float], str]
    unit: float = 1
    """Ticks fall on round multiples of it."""
    is_clock: bool = False
    is_whole: bool = False

    def share(self, value: float) -> float:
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
            step = max(next(power * n for n in (1, 2, 5, 10, 20) if power * n >= rough), self.is_whole)
        return [n * step for n in range(math.ceil(self.low / step), math.floor(self.high / step) + 1)]


@dataclass(frozen=True)
class Marks:
    label: str
    colour: int
    places: Sequence[tuple[float, str]]
    """Where on the x axis, and what pointing at it shows."""
    tall: bool = True


def x_of(axis: Axis, value: float) -> float:
    return LEFT + axis.share(value) * (RIGHT - LEFT)


def y_of(axis: Axis, value: float) -> float:
    return BOTTOM - axis.share(value) * (BOTTOM - TOP)


def frame(x: Axis, y: Axis, *, grid: bool = True) -> Iterator[Markup]:
    for value in y.ticks(5):
        if grid:
            yield tag("line", x1=LEFT, x2=RIGHT, y1=y_of(y, value), y2=y_of(y, value), class_="grid")
        yield tag("text", y.text(value), x=LEFT - 8, y=y_of(y, value) + 4, text_anchor="end")
    for value in x.ticks(8):
        yield tag("line", x1=x_of(x, value), x2=x_of(x, value), y1=BOTTOM, y2=BOTTOM + 5, class_="grid")
        yield tag("text", x.text(value), x=x_of(x, value), y=BOTTOM + 19, text_anchor="middle")


def draw_marks(x: Axis, marks: Sequence[Marks]) -> Iterator[Markup]:
    for kind in marks:
        # One for every three pixels is as many as can be told apart.
        for place, text in {round(x_of(x, place) / 3): (place, text) for place, text in kind.places}.values():
            style, bottom = ("mark dashed", BOTTOM) if kind.tall else ("mark", TOP - 4)
            at = x_of(x, place)
            yield tag("line", tag("title", text), x1=at, x2=at, y1=2, y2=bottom, class_=f"{style} c{kind.colour}")
