"""Step time and memory over a run's running time, with its saves, restarts and changes marked."""

import statistics
from collections.abc import Callable, Iterator

from grug.config.units import size
from grug.report.history import History, Row, Span, felt_seconds
from grug.report.html import charts
from grug.report.html.axes import Axis, Marks
from grug.report.html.charts import Series
from grug.report.html.markup import Markup, note, section
from grug.text import change_text, clock, duration

_MOST_RANKS_AS_LINES = 4
_COLOURS = (0, 1, 6, 7)
MiB = 2**20


class Timeline:
    """The attempts lie end to end, so that a pause of days between two takes no room."""

    def __init__(self, history: History) -> None:
        self._history = history
        self._shifts, elapsed = {}, 0.0
        for span in history.spans:
            self._shifts[span.number] = elapsed - span.started
            elapsed += span.ended - span.started
        self._axis = Axis(0, elapsed, clock, is_clock=True)
        self._marks = list(self._all_marks())

    def step_time(self) -> Markup:
        runs = [[(self._at(span, step), felt_seconds(step)) for step in span.steps[1:]] for span in self._history.spans]
        if not any(runs):
            return Markup()
        y = Axis(0, 1.05 * max(seconds for run in runs for _, seconds in run), duration)
        return section(
            "Step time",
            note("From the end of one step to the end of the next, less each attempt's first, which compiles."),
            charts.lines("Step time", self._axis, y, [Series("step", 0, runs)], self._marks),
        )

    def memory(self) -> Markup:
        if not (samples := self._history.memory):
            return Markup()
        ranks, top = max(len(each["mib"]) for each in samples), max(max(each["mib"]) for each in samples)
        y = Axis(0, 1.05 * top * MiB, size, unit=MiB * (1024 if top > 4096 else 1))
        if ranks <= _MOST_RANKS_AS_LINES:
            series = [self._memory_series(f"rank {rank}", _COLOURS[rank], _of_rank(rank)) for rank in range(ranks)]
            return section("Host memory", charts.lines("Each rank's memory", self._axis, y, series, self._marks))
        picks: dict[str, Callable[[list[int]], float]] = {"median": statistics.median, "highest": max, "lowest": min}
        series = [
            self._memory_series(f"{name} rank", _COLOURS[n], pick) for n, (name, pick) in enumerate(picks.items())
        ]
        return section(
            "Host memory",
            charts.lines("The ranks' memory", self._axis, y, series, self._marks),
            *self._memory_map(ranks, top),
        )

    def _memory_map(self, ranks: int, top: int) -> Iterator[Markup]:
        placed = [(self._at(span, each), each["mib"]) for span in self._history.spans for each in span.memory]
        count = min(charts.COLUMNS // 2, max(len(placed) // 3, 1))
        found = charts.by_column(self._axis, placed, count)
        columns = [
            [max(rank) for rank in zip(*found[index], strict=False)] if index in found else None
            for index in range(count)
        ]
        low = statistics.median(min(column) for column in columns if column)
        highest = next(mib.index(top) for _, mib in placed if top in mib)
        yield note(f"Each rank, from {size(low * MiB)} or less (pale) to the {size(top * MiB)} of rank {highest}.")
        y = Axis(-0.5, ranks - 0.5, "rank {:.0f}".format, is_whole=True)
        yield charts.heat("Each rank's memory", self._axis, y, columns, low, top)

    def _memory_series(self, label: str, colour: int, pick: Callable[[list[int]], float]) -> Series:
        runs = [
            [(self._at(span, sample), mib * MiB) for sample in span.memory if (mib := pick(sample["mib"]))]
            for span in self._history.spans
        ]
        return Series(label, colour, runs)

    def _at(self, span: Span, row: Row) -> float:
        return float(max(row["time"], span.started) + self._shifts[span.number])

    def _all_marks(self) -> Iterator[Marks]:
        spans = self._history.spans
        saves = [
            (self._at(span, {"time": save["time"] - save["total_seconds"]}), f"save of step {save['step']}")
            for span in spans
            for save in span.saves
        ]
        yield Marks("save", 2, saves, tall=False)
        yield Marks("restart", 3, [(s.started + self._shifts[s.number], f"attempt {s.number}") for s in spans[1:]])
        changes = [
            (self._at(span, change), ", ".join(map(change_text, change["changes"])))
            for change in self._history.changes
            for span in spans
            if span.started <= change["time"] + 0.001 and change["time"] <= span.ended
        ]
        yield Marks("grug set", 4, changes)


def _of_rank(rank: int) -> Callable[[list[int]], float]:
    return lambda mib: mib[rank] if rank < len(mib) else 0
