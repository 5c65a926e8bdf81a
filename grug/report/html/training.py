"""Loss, dropped tokens and expert load, by step."""

import statistics
from collections.abc import Callable

from grug.report.history import Row
from grug.report.html import charts
from grug.report.html.axes import Axis
from grug.report.html.markup import Markup, note, section

_STEPS_IN_A_COLUMN = 8


def curve(steps: list[Row], name: str, title: str, text: Callable[[float], str], *, from_zero: bool = False) -> Markup:
    points = [(step["step"], step[name]) for step in steps if isinstance(step.get(name), int | float)]
    if not points:
        return Markup()
    values = [value for _, value in points]
    margin = (max(values) - min(values)) / 20 or 0.01
    y = Axis(min(0, *values) if from_zero else min(values) - margin, max(values) + margin, text)
    return section(title, charts.lines(title, _step_axis(steps), y, [charts.Series("", 0, [points])]))


def expert_load(steps: list[Row]) -> Markup:
    loads = [(step["step"], step["expert_load"]) for step in steps if isinstance(step.get("expert_load"), list)]
    x, count = _step_axis(steps), min(len(loads), charts.COLUMNS // 2)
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


def _step_axis(steps: list[Row]) -> Axis:
    first, last = (steps[0]["step"], steps[-1]["step"]) if steps else (0, 0)
    return Axis(first, last, "step {:,.0f}".format, is_whole=True)
