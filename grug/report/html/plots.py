"""A run's charts: step time and memory against time, and loss, dropped tokens and expert load against the step."""

import statistics
from collections.abc import Callable, Iterator

from grug.config.units import size
from grug.report.history import Attempt, History, Row, step_wall_seconds
from grug.report.html import charts
from grug.report.html.charts import Axis, Marks, Series
from grug.report.html.markup import Markup, note, section
from grug.text import change_text, clock, duration

_MOST_RANKS_AS_LINES = 4
_COLOURS = (0, 1, 6, 7)
_STEPS_IN_A_COLUMN = 8
MiB = 2**20


class Timeline:
    """Draws the charts against time, with saves, restarts and changes marked.

    The attempts lie end to end, so that a pause of days between two takes no room.
    """

    def __init__(self, history: History) -> None:
        self._history = history
        self._shifts, elapsed = {}, 0.0
        for attempt in history.attempts:
            self._shifts[attempt.number] = elapsed - attempt.started
            elapsed += attempt.ended - attempt.started
        self._axis = Axis(0, elapsed, clock, is_clock=True)
        self._marks = list(self._all_marks())

    def step_time(self) -> Markup:
        runs = [
            [(self._at(attempt, step), step_wall_seconds(step)) for step in attempt.steps[1:]]
            for attempt in self._history.attempts
        ]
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
        y = memory_axis(top)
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
        placed = [
            (self._at(attempt, each), each["mib"]) for attempt in self._history.attempts for each in attempt.memory
        ]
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
            [(self._at(attempt, sample), mib * MiB) for sample in attempt.memory if (mib := pick(sample["mib"]))]
            for attempt in self._history.attempts
        ]
        return Series(label, colour, runs)

    def _at(self, attempt: Attempt, row: Row) -> float:
        return float(max(row["time"], attempt.started) + self._shifts[attempt.number])

    def _all_marks(self) -> Iterator[Marks]:
        attempts = self._history.attempts
        saves = [
            (self._at(attempt, {"time": save["time"] - save["total_seconds"]}), f"save of step {save['step']}")
            for attempt in attempts
            for save in attempt.saves
        ]
        yield Marks("save", 2, saves, tall=False)
        yield Marks("restart", 3, [(s.started + self._shifts[s.number], f"attempt {s.number}") for s in attempts[1:]])
        changes = [
            (self._at(attempt, change), ", ".join(map(change_text, change["changes"])))
            for change in self._history.changes
            for attempt in attempts
            if attempt.started <= change["time"] + 0.001 and change["time"] <= attempt.ended
        ]
        yield Marks("grug set", 4, changes)


def memory_axis(top_mib: int) -> Axis:
    return Axis(0, 1.05 * top_mib * MiB, size, unit=MiB * (1024 if top_mib > 4096 else 1))


def _of_rank(rank: int) -> Callable[[list[int]], float]:
    return lambda mib: mib[rank] if rank < len(mib) else 0


def curve(steps: list[Row], name: str, title: str, text: Callable[[float], str], *, from_zero: bool = False) -> Markup:
    points = [(step["step"], step[name]) for step in steps if isinstance(step.get(name), int | float)]
    if not points:
        return Markup()
    values = [value for _, value in points]
    margin = (max(values) - min(values)) / 20 or 0.01
    y = Axis(min(0, *values) if from_zero else min(values) - margin, max(values) + margin, text)
    return section(title, charts.lines(title, _axis_of(steps), y, [Series("", 0, [points])]))


def expert_load(steps: list[Row]) -> Markup:
    loads = [(step["step"], step["expert_load"]) for step in steps if isinstance(step.get("expert_load"), list)]
    x, count = _axis_of(steps), min(len(loads), charts.COLUMNS // 2)
    columns: list[list[float] | None] = [None] * count
    for index, found in charts.by_column(x, loads, count).items():
        some = filter(_is_load, found[:: -(-len(found) // _STEPS_IN_A_COLUMN)])
        means = [statistics.fmean(expert) for expert in zip(*some, strict=False)]
        columns[index] = [mean / even for mean in means] if means and (even := statistics.fmean(means)) else None
    if not (drawn := [column for column in columns if column]):
        return Markup()
    last, top = drawn[-1], max(map(max, drawn))
    return section(
        "Expert load",
        note(
            f"Each expert's tokens, from none (pale) to {top:.2f} times an even share (strong). At the end, expert "
            f"{last.index(max(last))} has {max(last):.2f} times and expert {last.index(min(last))} has {min(last):.2f}."
        ),
        charts.heat("Expert load", x, Axis(-0.5, len(last) - 0.5, "{:.0f}".format, is_whole=True), columns, 0, top),
    )


def _is_load(values: list[object]) -> bool:
    return bool(values) and all(isinstance(value, int | float) for value in values)


def _axis_of(steps: list[Row]) -> Axis:
    return step_axis(steps[0]["step"], steps[-1]["step"]) if steps else step_axis(0, 0)


def step_axis(first: int, last: int) -> Axis:
    # With seven digits, the word would run into the next label and off the chart.
    return Axis(first, last, ("step {:,.0f}" if last < 1e6 else "{:,.0f}").format, is_whole=True)
