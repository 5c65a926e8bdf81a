"""What a run's steps were computed with: the settings, the code, and the environment that each rank really had."""

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

from grug.config.env import malloc_conf, placeholders, variables
from grug.config.live import GRUG_SET, LIVE_KEYS
from grug.config.resolved import Resolved
from grug.planning.diff import Given, given_settings, planned_variables, variable_key
from grug.report.compare.runs import Run
from grug.report.history import Attempt, Row
from grug.rundir.concurrent_reads import concurrently

ByRank = list[Given | None]
"""Each rank's value, or None where it has none. A list of one stands for all the ranks."""

_NODE, _LAUNCH = "node", "launch"
# These are the `allocator` settings again.
_POLICY_KEYS = frozenset(variable_key("MALLOC_CONF", option) for option in malloc_conf.POLICY)
# Ray unpacks a job's code in a folder that is named for the cluster's start.
_RAY_SESSION = re.compile(r"(?<=/session_)\d[\d_-]+(?=/)")


@dataclass(frozen=True)
class Conditions:
    """What held from one step until the next restart or `grug set`."""

    first_step: int
    settings: Mapping[str, Given]
    planned: Mapping[str, Given]
    """The variables of the config, which stand in for `actual` until both runs have started their workers."""
    actual: Mapping[str, ByRank] = field(default_factory=dict)
    hosts: frozenset[str] = frozenset()
    changed: Mapping[str, Given] = field(default_factory=dict)
    """By `grug set`, since the launch."""

    def values(self, *, as_planned: bool) -> dict[str, ByRank]:
        shared = {**self.settings, **(self.planned if as_planned else {})}
        found: dict[str, ByRank] = {key: [given] for key, given in shared.items()}
        return found | ({} if as_planned else dict(self.actual)) | {key: [each] for key, each in self.changed.items()}


def conditions_between(run: Run, first: int, last: int) -> list[Conditions]:
    """Those of these steps, in order. An attempt whose launch's record is unreadable has none."""
    begun = [attempt for attempt in run.attempts if attempt.steps[0]["step"] <= last]
    earlier = sum(attempt.steps[0]["step"] <= first for attempt in begun)
    attempts = begun[max(earlier - 1, 0) :]
    numbers = list({attempt.launch for attempt in attempts})
    launches = dict(zip(numbers, concurrently(run.directory.launch, numbers), strict=True))
    environments = concurrently(run.directory.environments, [attempt.number for attempt in attempts], at_most=8)
    found: list[Conditions] = []
    for attempt, workers in zip(attempts, environments, strict=True):
        if launch := launches[attempt.launch]:
            began = _conditions(attempt.steps[0]["step"], launch, workers)
            # What was set during steps that were done again is part of a later attempt's conditions, or of none.
            found = [each for each in found if each.first_step < began.first_step]
            found += _with_changes(began, run.history.changes, launch.get("started", 0), attempt)
    return found


def newest_conditions(run: Run) -> list[Conditions]:
    """Those that the run has now, or none if it has never been launched."""
    if (launch := run.directory.launch()) is None:
        return []
    attempt = run.history.attempts[-1] if run.history.attempts else None
    if attempt is None or attempt.started < launch.get("started", 0):
        return [_conditions(0, launch, [])]
    began = _conditions(0, launch, run.directory.environments(attempt.number))
    *_, newest = _with_changes(began, run.history.changes, launch.get("started", 0), attempt)
    return [replace(newest, first_step=0)]


def _with_changes(now: Conditions, changes: list[Row], launched: float, attempt: Attempt) -> Iterator[Conditions]:
    for change in changes:
        if launched <= change["time"] <= attempt.ended:
            values = {each["key"]: (each["after"], GRUG_SET) for each in change["changes"] if each["key"] in LIVE_KEYS}
            if attempt.steps and change["time"] >= attempt.steps[0]["time"] and change["step"] >= now.first_step:
                yield now
                now = replace(now, first_step=change["step"] + 1)
            now = replace(now, changed={**now.changed, **values})
    yield now


def _conditions(first_step: int, launch: Row, workers: list[Row]) -> Conditions:
    resolved = Resolved.from_json(launch["resolved"])
    origin = {f"git.{name}": value for name, value in (launch.get("git") or {}).items()} | {"cwd": launch.get("cwd")}
    settings = given_settings(resolved) | {key: (value, _LAUNCH) for key, value in origin.items() if value is not None}
    planned = planned_variables(resolved)
    ranks = [dict(_as_it_ran(worker, settings, planned)) for worker in workers]
    actual: dict[str, ByRank] = {"workers": [(len(workers), "placement")]} if workers else {}
    for key in dict.fromkeys(key for rank in ranks for key in rank):
        values = [rank.get(key) for rank in ranks]
        actual[key] = values[:1] if values.count(values[0]) == len(values) else values
    if resolved.config.allocator.kind == "jemalloc":
        planned = {key: given for key, given in planned.items() if key not in _POLICY_KEYS}
    hosts = frozenset(worker["host"] for worker in workers if "host" in worker)
    return Conditions(first_step, settings, planned, actual, hosts)


def _as_it_ran(worker: Row, settings: Mapping[str, Given], planned: Mapping[str, Given]) -> Iterator[tuple[str, Given]]:
    """One rank's record, without what grug derives from the run's name and its place, such as ports and devices."""
    allocator = worker.get("allocator", {})
    for name, value in allocator.items():
        key = f"allocator.{name}"
        chosen = [
            settings.get(each) for each in (*(f"workers.{group}.{key}" for group in worker.get("groups", ())), key)
        ]
        if value is not None:
            yield (
                key,
                next((given for given in chosen if given and given[0] == value), (_without_session(value), _NODE)),
            )
    if cpus := worker.get("cpus"):
        yield "pinned_cpus", (len(cpus), _NODE)
    for key, (value, origin) in _variables(worker):
        if origin == "placement" or (key in _POLICY_KEYS and allocator.get("kind") == "jemalloc"):
            continue
        # A placeholder is compared as it was written, so `{grug.run_dir}/dumps` is the same in every run.
        written = planned.get(key)
        is_expanded = written and written[1] == origin and placeholders.has_placeholder(written[0] or "")
        yield _without_session(key), written if written and is_expanded else (_without_session(value), origin)


def _variables(worker: Row) -> Iterator[tuple[str, Given]]:
    env, origins = dict(worker["env"]), worker["origins"]
    if "PYTHONPATH" in env:
        # Its first entry is grug's own, and the rest is recorded even where it comes from the node.
        env["PYTHONPATH"] = env["PYTHONPATH"].partition(os.pathsep)[2] or None
        origins = {"PYTHONPATH": _NODE, **origins} if env["PYTHONPATH"] else origins
    for name, origin in origins.items():
        if isinstance(origin, str):
            yield variable_key(name, ""), (None if variables.is_merged(name) else env.get(name), origin)
        else:
            parts = _parts(name, env.get(name) or "")
            yield from (
                (variable_key(name, part), (parts[part], each)) for part, each in origin.items() if part in parts
            )


@cache
def _parts(name: str, text: str) -> dict[str, str]:
    return {piece.key: piece.value for piece in variables.split(name, text)}


def _without_session(value: Any) -> Any:
    return _RAY_SESSION.sub("*", value) if isinstance(value, str) and "/session_" in value else value
