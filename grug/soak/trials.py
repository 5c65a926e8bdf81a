"""Runs every policy in turn, again and again, so that a slow hour of the cluster falls on all of them."""

import contextlib
import io
import secrets
import sys
import time
from collections.abc import Sequence
from typing import Any

from grug.config.loading import load
from grug.config.resolved import Resolved
from grug.errors import ConfigError, GrugError, RunFailed
from grug.launcher.launch import run
from grug.planning.unused import unused_settings
from grug.report.history import Row, felt_seconds, read_history
from grug.report.status import read_status
from grug.rundir.directory import RunDirectory
from grug.soak import figures
from grug.soak.policies import NO_SAVES, Policy
from grug.soak.results import store_result
from grug.storage import Store, open_store
from grug.text import count, duration

_FOR_EVERY_TRIAL = ("faults.max_restarts=0", "export.tensorboard=false", "export.wandb_project=null")
_FOR_WORKERS = ("checkpoint.at_end=false", "faults.on_oom=raise")
_MOST_STEPS_KEPT = 1000


def soak(resolved: Resolved, policies: Sequence[Policy], repeats: int) -> dict[str, Any]:
    """The result, which is stored too after each trial. A stop or Ctrl-C ends it with what it has."""
    _check(resolved)
    config = resolved.config
    if config.watch.step_pattern is not None and not _cadence_reaches(resolved):
        policies = [policy for policy in policies if policy.name != NO_SAVES]
        _say(f"warning: {NO_SAVES} is left out, since the command gets no {{grug.config.checkpoint.KEY}}")
    folder = f"soak-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
    store = open_store(open_store(str(config.run.dir)).path(folder))
    rows: list[Row] = [
        {"name": policy.name, "overrides": list(policy.overrides), "trials": [], "failures": []} for policy in policies
    ]
    head = {"name": config.run.name, "repeats": repeats, "resolved": resolved.to_json()}
    _say(f"{count(len(rows) * repeats, 'trial')} of {count(config.run.steps, 'step')}, in {store.url}")
    noise = _OnlyWarnings()
    # Each repeat begins one policy later, so that none always follows the same other.
    turns = [(repeat + 1, rows[(repeat + n) % len(rows)]) for repeat in range(repeats) for n in range(len(rows))]
    for number, (repeat, row) in enumerate(turns, start=1):
        name = f"{row['name']}-{repeat}"
        try:
            with contextlib.redirect_stdout(noise), contextlib.redirect_stderr(noise):
                trial = _run_trial(resolved, row["overrides"], store, name)
        except KeyboardInterrupt:
            trial = None
        except GrugError as error:
            # What fails from the start is a fault of the config or the cluster, and not a result.
            if number == 1:
                raise
            row["failures"].append(str(error))
            _say(f"[{number}/{len(turns)}] {name} failed, and is kept in {store.path(name)}: {error}")
            continue
        if trial is None:
            return store_result(store, head | {"state": "stopped"}, rows)
        row["trials"].append(trial)
        _say(f"[{number}/{len(turns)}] {name}: {duration(trial['total_seconds'])}, {count(trial['saves'], 'save')}")
        if row["name"] != NO_SAVES and trial["saves"] < 2 and config.watch.step_pattern is None:
            noise.write("warning: a trial made fewer than two saves. Raise run.steps, or save more often.\n")
        store_result(store, head | {"state": "running"}, rows)
    return store_result(store, head | {"state": "finished"}, rows)


def _check(resolved: Resolved) -> None:
    config, policy = resolved.config, resolved.config.checkpoint
    if config.watch.step_pattern is not None:
        if "{grug.run_dir}" not in (config.watch.checkpoints or ""):
            raise ConfigError(
                "each trial must save into a folder of its own, or it would resume from a real run's checkpoints and "
                "write over them. Give the command an output under {grug.run_dir}, and point watch.checkpoints there."
            )
        return
    every = min(filter(None, [policy.every_steps, policy.keep_every_steps]), default=None)
    if policy.every_time is None and (every is None or config.run.steps <= 2 * every):
        raise ConfigError(
            f"run.steps={config.run.steps} leaves fewer than two saves with steps after them. "
            "Raise it, or lower checkpoint.every_steps: ten saves or more make a good soak."
        )


def _cadence_reaches(resolved: Resolved) -> bool:
    probe = load(resolved, ["checkpoint.every_steps=1", "checkpoint.every_time=1h"])
    return not {"checkpoint.every_steps", "checkpoint.every_time"} <= set(unused_settings(probe))


def _run_trial(resolved: Resolved, overrides: Sequence[str], store: Store, name: str) -> Row | None:
    """None if it was stopped."""
    own = _FOR_EVERY_TRIAL + _FOR_WORKERS * (resolved.config.watch.step_pattern is None)
    try:
        state = run(load(load(resolved, overrides), [*own, f"run.dir={store.path(name)}"])).state
    except RunFailed:
        directory = RunDirectory(open_store(store.path(name)))
        if (state := str((directory.status() or {}).get("state"))) != "stopped":
            raise
    trial = None
    if state == "finished":
        directory = RunDirectory.existing(store.path(name))
        history = read_history(directory)
        if len(history.spans) > 1:
            store.delete(name)
            print(f"warning: {name} was preempted, and runs again", file=sys.stderr)
            return _run_trial(resolved, overrides, store, name)
        trial = figures.measure(history, read_status(directory)["workers"])
        began = history.steps[0]["time"]
        trial["step_seconds"] = _thinned([(step["step"], felt_seconds(step)) for step in history.warm_steps])
        trial["memory_mib"] = _thinned(
            [(s["time"] - began, max(s["mib"])) for s in history.memory if s["time"] >= began]
        )
    store.delete(name)
    return trial


def _thinned(points: list[tuple[float, float]]) -> list[list[float]]:
    """The highest of each stretch."""
    each = max(-(-len(points) // _MOST_STEPS_KEPT), 1)
    highest = (max(points[start : start + each], key=lambda point: point[1]) for start in range(0, len(points), each))
    return [[round(x, 2), round(y, 5)] for x, y in highest]


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


class _OnlyWarnings(io.StringIO):
    """Takes the output of the trials' launchers, and lets warnings, waits for nodes and a stop through, once each."""

    def __init__(self) -> None:
        super().__init__()
        self._stream = sys.stderr
        self._seen: set[str] = set()

    def write(self, text: str) -> int:
        if text.startswith(("warning: ", "waiting ", "Ctrl-C")) and text not in self._seen:
            self._seen.add(text)
            print(text, end="", file=self._stream, flush=True)
        return len(text)
