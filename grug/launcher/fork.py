"""Makes the directory and the config of a run that goes on from another's checkpoint.

A fork is a run whose `run.init_from` is that checkpoint, and whose `run.init_step` is its step. Nothing is copied, so
the parent keeps the checkpoint for good.
"""

import time
from collections.abc import Callable
from dataclasses import replace

from grug.checkpoint import manager
from grug.checkpoint.catalog import Checkpoint
from grug.checkpoint.selection import Selector, select_sound
from grug.config.resolved import Resolved
from grug.config.tree import DEFAULT
from grug.errors import ConfigError, StorageError
from grug.launcher.retention import change_retention
from grug.report.history import read_history
from grug.rundir.directory import BAD_NODES, RunDirectory
from grug.rundir.forks import Fork, all_skipped, forks_of, write_fork, write_parent
from grug.rundir.stored_config import stored_config
from grug.storage import open_store
from grug.text import spans_of

GRUG_FORK = "grug fork"
FIXED_KEYS = ("run.dir", "run.init_from", "run.init_step")
# These say where and for how long the parent runs now, and do not change a step's result.
_AS_OF_NOW = ("run.steps", "run.time_limit", "cluster.address", "cluster.exclude_nodes", "cluster.slurm")


def claim(child: RunDirectory, name: str) -> None:
    """A fork that was cut short before its launch may be made again."""
    if child.identity() is not None and (child.numbers("launches") or child.numbers("submissions")):
        raise ConfigError(
            f"{child.url} holds a run already. Give a new folder, or continue that run with `grug resume`."
        )
    child.establish(name)


def config_at(parent: RunDirectory, checkpoint: Checkpoint, newest: Resolved) -> Resolved:
    """The config that the parent trained its next step with, so that the fork's losses are the same."""
    if (launch := _launch_after(parent, checkpoint)) is None:
        return newest
    resolved = stored_config(parent, launch)
    for key in _AS_OF_NOW:
        section, _, name = key.partition(".")
        resolved = _with(resolved, key, getattr(getattr(newest.config, section), name), newest.origins.get(key))
    return resolved


def as_fork(resolved: Resolved, parent: RunDirectory, checkpoint: Checkpoint, url: str) -> Resolved:
    values = {
        "run.name": url.rstrip("/").rpartition("/")[2],
        "run.dir": url,
        "run.init_from": parent.store.path(checkpoint.key),
        "run.init_step": checkpoint.step,
    }
    for key, value in values.items():
        resolved = _with(resolved, key, value, GRUG_FORK)
    return _with(resolved, "run.init_only", (), DEFAULT)


def keep_for_fork(
    parent: RunDirectory, checkpoint: Checkpoint, selector: Selector, say: Callable[[str], None]
) -> Checkpoint:
    """Returns the checkpoint that is kept. `selector` is its name, or None for whichever is the newest by then."""
    if checkpoint.permanent:
        return checkpoint
    try:
        answer = change_retention(parent, "keep", selector, say)
    except StorageError as error:
        raise StorageError(
            f"The parent's checkpoint cannot be kept for the fork: {error} "
            "Fork from a permanent one, which needs no write."
        ) from None
    say(f"the parent keeps step {answer['step']} until `grug checkpoints --release {answer['step']}`")
    return select_sound(manager.read_catalog(parent), manager.split_path(answer["path"])[1])


def record_fork(parent: RunDirectory, checkpoint: Checkpoint, child: RunDirectory, warn: Callable[[str], None]) -> None:
    spans = spans_of(step for step in all_skipped(parent) if step > checkpoint.step)
    origin = Fork(parent.url, (parent.identity() or {})["id"], checkpoint.step, checkpoint.key, time.time(), spans)
    write_parent(child, origin)
    if bad_nodes := parent.read(BAD_NODES):
        child.write_bad_nodes(bad_nodes)
    try:
        write_fork(parent, replace(origin, dir=child.url, id=(child.identity() or {})["id"]))
    except StorageError as error:
        warn(f"the parent has no record of this fork: {error}")


def forks_that_need(directory: RunDirectory, checkpoint: Checkpoint) -> list[Fork]:
    """The unfinished ones with no checkpoint of their own yet, as far as they can be seen from here."""

    def needs(fork: Fork) -> bool:
        try:
            child = RunDirectory(open_store(fork.dir))
            if (child.identity() or {}).get("id") != fork.id or (child.status() or {}).get("state") == "finished":
                return False
            return manager.read_catalog(child).newest is None
        except (ConfigError, StorageError):
            return False

    return [fork for fork in forks_of(directory) if fork.checkpoint == checkpoint.key and needs(fork)]


def _launch_after(parent: RunDirectory, checkpoint: Checkpoint) -> int | None:
    """None for the newest."""
    if checkpoint.launch >= max(parent.numbers("launches"), default=0):
        return None
    if checkpoint.superseded:
        return checkpoint.launch
    history = read_history(parent)
    next_step = next((step for step in history.steps if step["step"] > checkpoint.step), None)
    return next((each.launch for each in history.attempts if any(step is next_step for step in each.steps)), None)


def _with(resolved: Resolved, key: str, value: object, origin: str | None) -> Resolved:
    section, _, name = key.partition(".")
    config = replace(resolved.config, **{section: replace(getattr(resolved.config, section), **{name: value})})
    return replace(resolved, config=config, origins={**resolved.origins, key: origin or DEFAULT})
