"""Charts of several runs against the step: their values laid over each other, and their gaps from the first."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from grug.report.compare.costs import memory_samples
from grug.report.compare.metrics import EMPTY, ROUNDING, Column, gaps
from grug.report.compare.runs import Run
from grug.report.compare.text import loss_of
from grug.report.history import Row
from grug.report.html import charts, plots
from grug.report.html.charts import Axis, Marks, Point, Series
from grug.report.html.markup import Markup, note, section, tag
from grug.text import duration

# The two that are left mark restarts and the step at which the losses part.
COLOURS = (0, 1, 2, 4, 6, 7)
_PARTING, _RESTART = 3, 5
# One slow step, such as a late compile, must not flatten the rest.
_TALLEST_IN_MEDIANS = 3


class Overlays:
    """Draws the first run and the later ones that have steps in common with it, over those steps."""

    def __init__(self, first: Run, pairs: Sequence[tuple[Run, Row]]) -> None:
        self._runs = [first, *(run for run, _ in pairs)]
        self._first = min(found["steps"]["first"] for _, found in pairs)
        self._last = max(found["steps"]["last"] for _, found in pairs)
        self._x = plots.step_axis(self._first, self._last)
        partings = [
            (loss["parting_step"], f"{run.label} parts at step {loss['parting_step']:,}")
            for run, found in pairs
            if (loss := loss_of(found)) and loss["parting_step"] is not None
        ]
        restarts = [
            (step, f"attempt {attempt.number} of {run.label}")
            for run in self._runs
            for attempt in run.attempts[1:]
            if self._first <= (step := attempt.steps[0]["step"]) <= self._last
        ]
        self._restarts = Marks("restart", _RESTART, restarts, tall=False)
        self._partings = Marks("the losses part", _PARTING, partings)

    def metric(self, name: str) -> Markup:
        columns = [self._shown(run.metrics.get(name, EMPTY)) for run in self._runs]
        found = [gaps(columns[0], column) for column in columns[1:]]
        is_loss, is_vector = name == "loss", any(column.is_vector for column in columns)
        marks = [self._partings, self._restarts] if is_loss else [self._restarts]
        title, first = "Loss" if is_loss else name, self._runs[0].label
        parts = [] if is_vector else [self._chart(title, columns, [*marks, self._not_finite(columns)])]
        if any(each.gap.any() for each in found):
            where = ", in the element where it is largest" if is_vector else ""
            signed = [EMPTY, *(Column(each.steps, each.gap) for each in found)]
            parts += [tag("h3", f"The gap from {first}{where}"), self._chart(f"{title}: gap", signed, marks, around=0)]
        if is_loss and any(((each.share > 0) & (each.share <= ROUNDING)).any() for each in found):
            shares = [Column(each.steps, each.share).where(each.share > 0) for each in found]
            parts += self._powers_of_ten(
                [EMPTY, *(Column(each.steps, np.log10(each.values)) for each in shares)], marks
            )
        return section(title, *parts) if any(parts) else Markup()

    def _powers_of_ten(self, powers: list[Column], marks: list[Marks]) -> Iterator[Markup]:
        every = np.concatenate([[math.log10(ROUNDING)], *(each.values for each in powers)])
        y = Axis(math.floor(every.min()), math.ceil(every.max()), "1e{:.0f}".format, is_whole=True)
        yield tag("h3", "The size of the gap, as a share of the loss")
        yield note(f"Up to {ROUNDING:g} it counts as rounding. Steps with no gap are left out.")
        yield charts.lines("Loss: size of the gap", self._x, y, self._series(powers), marks, level=math.log10(ROUNDING))

    def step_time(self) -> Markup:
        columns = [self._shown(run.step_seconds) for run in self._runs]
        if not (medians := [float(np.median(each.values)) for each in columns if len(each.steps)]):
            return Markup()
        top = _TALLEST_IN_MEDIANS * max(medians) or math.inf
        cut = f" Longer steps are drawn at {duration(top)}." if any((e.values > top).any() for e in columns) else ""
        columns = [Column(each.steps, np.minimum(each.values, top)) for each in columns]
        return section(
            "Step time",
            note(f"From the end of one step to the end of the next, less each attempt's first, which compiles.{cut}"),
            self._chart("Step time", columns, [self._restarts], suffix=" s"),
        )

    def memory(self) -> Markup:
        samples = [memory_samples(run, self._first, self._last) for run in self._runs]
        if not any(samples):
            return Markup()
        columns = [
            Column(
                np.array([step for step, _ in each]), np.array([max(mib) * plots.MiB for _, mib in each], dtype=float)
            )
            for each in samples
        ]
        y = plots.memory_axis(max(max(mib) for each in samples for _, mib in each))
        chart = charts.lines("Host memory", self._x, y, self._series(columns), [self._restarts])
        return section("Host memory", note("Of each run's highest rank."), chart)

    def _shown(self, column: Column) -> Column:
        return column.where((column.steps >= self._first) & (column.steps <= self._last))

    def _not_finite(self, columns: list[Column]) -> Marks:
        places = [
            (step, f"not finite in {run.label}")
            for run, column in zip(self._runs, columns, strict=True)
            for step in column.steps[~column.finite].tolist()
        ]
        return Marks("not finite", _PARTING, places, tall=False)

    def _chart(
        self, title: str, columns: list[Column], marks: list[Marks], *, around: float | None = None, suffix: str = ""
    ) -> Markup:
        columns = [each.where(each.finite) for each in columns]
        if not len(values := np.concatenate([each.values for each in columns])):
            return Markup()
        values = values if around is None else np.append(values, around)
        y = _value_axis(float(values.min()), float(values.max()), suffix)
        return charts.lines(title, self._x, y, self._series(columns), marks, level=around)

    def _series(self, columns: list[Column]) -> list[Series]:
        # The first run is drawn wide, so that it still shows under one that equals it.
        return [
            Series(run.label, colour, [list(self._points(column))], is_wide=run is self._runs[0])
            for run, colour, column in zip(self._runs, COLOURS, columns, strict=False)
            if len(column.steps)
        ]

    def _points(self, column: Column) -> Iterator[Point]:
        """Of the points in one column of the chart, only the three that it draws."""
        edges = np.linspace(self._first, self._last, charts.COLUMNS + 1)[1:-1]
        cuts = column.steps.searchsorted(edges)
        for steps, values in zip(np.split(column.steps, cuts), np.split(column.values, cuts), strict=True):
            if len(steps) > 3:
                yield from (
                    (float(steps[len(steps) // 2]), float(pick(values))) for pick in (np.min, np.median, np.max)
                )
            else:
                yield from zip(steps.tolist(), values.tolist(), strict=True)


def _value_axis(low: float, high: float, suffix: str) -> Axis:
    # Five digits fit beside the axis. What is too fine for them is left to the chart of the gap.
    largest = max(abs(low), abs(high))
    margin = max((high - low or largest or 1) / 20, largest * 1e-3, 1e-300)
    return Axis(low - margin, high + margin, lambda value: f"{value:.5g}{suffix}".replace("e+0", "e"))
