"""A soak's result as text and as a page."""

import shlex
from collections.abc import Callable
from typing import Any

from grug.config.units import size
from grug.report.history import Row
from grug.report.html import charts
from grug.report.html.charts import Axis
from grug.report.html.markup import Markup, join, note, section, table, tag
from grug.report.html.run import settings_section
from grug.soak.results import FIGURES
from grug.text import clock, columns, count, duration

_EXPLAINED = (
    "Each figure is the median of the repeats, with half their range. Memory is that of the highest rank, and what is "
    "kept is beyond a run without saves."
)
MiB = 2**20


def soak_lines(result: dict[str, Any]) -> list[str]:
    rows = [[policy["name"], *(" ".join(cell) for cell in _cells(policy))] for policy in _measured(result)]
    verdict = result["recommendation"]
    return [
        *columns([["policy", *(label for label, _ in FIGURES.values())], *rows]),
        _EXPLAINED,
        *_failures(result),
        "",
        verdict["reason"],
        *([f"  {_overrides_text(verdict)}"] if verdict["policy"] else []),
    ]


def soak_article(result: dict[str, Any]) -> Markup:
    policies, verdict = _measured(result), result["recommendation"]
    rows = [
        [policy["name"], *(join([median, tag("small", spread)]) for median, spread in _cells(policy))]
        for policy in policies
    ]
    overrides = [[policy["name"], shlex.join(policy["overrides"]) or "none"] for policy in result["policies"]]
    return tag(
        "article",
        tag("h1", f"Soak of {result['name']}: {result['state']}, {count(result['repeats'], 'repeat')}"),
        note(result["path"]),
        tag("p", verdict["reason"]),
        tag("p", tag("code", _overrides_text(verdict))) if verdict["policy"] else "",
        *(tag("p", line) for line in _failures(result)),
        table(["policy", *(label for label, _ in FIGURES.values())], rows),
        note(_EXPLAINED),
        *(_bars(policies, name) for name in ("total_seconds", "blocked_seconds", "kept_bytes") if policies),
        _curves(policies, "step_seconds", "Step time", "step {:,.0f}".format, duration, 1),
        _curves(policies, "memory_mib", "Host memory", clock, size, MiB),
        section("Policies", table(["Policy", "Overrides"], overrides)),
        settings_section(result["resolved"]),
    )


def _measured(result: dict[str, Any]) -> list[Row]:
    return [policy for policy in result["policies"] if policy["trials"]]


def _cells(policy: Row) -> list[tuple[str, str]]:
    return [
        (text(policy[name]["median"]), f"±{text((policy[name]['max'] - policy[name]['min']) / 2)}")
        for name, (_, text) in FIGURES.items()
    ]


def _failures(result: dict[str, Any]) -> list[str]:
    return [
        f"{policy['name']} failed {count(len(failures), 'time')}: {failures[0].splitlines()[0]}"
        for policy in result["policies"]
        if (failures := policy["failures"])
    ]


def _overrides_text(verdict: Row) -> str:
    return shlex.join(verdict["overrides"]) or "The config has it already."


def _bars(policies: list[Row], name: str) -> Markup:
    label, text = FIGURES[name]
    rows = [(policy["name"], policy[name]["median"], policy[name]["min"], policy[name]["max"]) for policy in policies]
    return section(label.capitalize(), charts.bars(label, rows, text))


def _curves(
    policies: list[Row],
    name: str,
    title: str,
    x_text: Callable[[float], str],
    y_text: Callable[[float], str],
    unit: int,
) -> Markup:
    series = []
    for index, policy in enumerate(policies):
        typical = sorted(policy["trials"], key=lambda trial: trial["total_seconds"])[len(policy["trials"]) // 2]
        series.append(charts.Series(policy["name"], index % 8, [[(x, y * unit) for x, y in typical[name]]]))
    if not (points := [point for each in series for point in each.runs[0]]):
        return Markup()
    x = Axis(0, max(x for x, _ in points), x_text, is_clock=x_text is clock, is_whole=True)
    top = max(y for _, y in points)
    y = Axis(0, 1.05 * top, y_text, unit * (1024 if top > 4096 * MiB else 1))
    return section(title, note("In each policy's median repeat."), charts.lines(title, x, y, series))
