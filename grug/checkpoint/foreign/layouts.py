"""Tells from its files who wrote a folder. No JAX here, since the launcher asks."""

import importlib.util
import re
from collections.abc import Sequence
from dataclasses import dataclass

from grug.checkpoint.foreign.records import (
    LEVANTER_ARRAYS,
    LEVANTER_COMMIT,
    OCDBT_ROOT,
    ORBAX_COMMIT,
    ORBAX_STEP,
    ORBAX_TREE,
    PUT_BACK,
    join,
    orbax_items,
    read_record,
)
from grug.errors import ConfigError
from grug.storage import Store

_TEMPORARY = ".orbax-checkpoint-tmp"
# 100, checkpoint_100 and step-100, and each while Orbax is still writing it.
_STEP = re.compile(rf"(?P<prefix>.+[_-])?(?P<step>[0-9]+)(?:{re.escape(_TEMPORARY)}.*)?")
_LEVANTER_STEP = re.compile(r"step-[0-9]+")
# Looking inside an entry costs a request, so a folder with more of them than this is not searched.
_MOST_ENTRIES = 64
_OWN_FOLDER = "_grug"


@dataclass(frozen=True)
class _Found:
    format: str
    key: str
    complete: bool


def locate(store: Store, *, workers_here: bool = True) -> tuple[str, str] | None:
    """The format and the URL of the checkpoint that a folder is or holds, or None if it looks like none.

    Of a folder of steps it gives the newest that is complete. `workers_here` says that the workers have this
    process's packages.
    """
    names = store.list("")
    found = _identify(store, "", names) or _newest(store, "", names) or _one_level_down(store, names)
    if found is None:
        return None
    url = store.path(found.key)
    if not found.complete:
        raise ConfigError(
            f"{url} is a save that {found.format.title()} has not finished, and no complete step was found. "
            "Wait for the save to end, or give run.init_from a complete step."
        )
    if found.format == "orbax":
        _require_trees(store, found.key)
    if workers_here:
        require_reader(url)
    return found.format, url


def step_of(store: Store, url: str) -> int | None:
    """How many steps the checkpoint that `locate` found has behind it, if it says."""
    key = url.removeprefix(store.url).strip("/")
    names = store.list(key)
    # Levanter and MaxText both name a checkpoint after the last step that it holds, and count steps from 0.
    if ORBAX_STEP not in names and (step := _levanter_step(store, key, names)) is not None:
        return step + 1
    parent, name = url.split("/")[-2:]
    if match := _STEP.fullmatch(name):
        items = orbax_items(store, key)
    elif ORBAX_STEP not in names and (match := _STEP.fullmatch(parent)):
        items = {name: key}
    else:
        return None
    return int(match["step"]) + 1 if _is_maxtext(store, items) else int(match["step"])


def require_reader(url: str) -> None:
    if not all(importlib.util.find_spec(package) for package in ("orbax", "tensorstore")):
        raise ConfigError(f"Reading {url} needs Orbax where the workers run. Run: pip install 'grug-launch[orbax]'")


def _identify(store: Store, key: str, names: Sequence[str]) -> _Found | None:
    """The checkpoint that a folder is itself, given the names in it."""
    if _OWN_FOLDER in names:
        # Orbax can read these too, but only the run knows which of them are sound.
        raise ConfigError(
            f"{store.path(key)} is a checkpoint of grug's. Give run.init_from its run directory, or "
            "RUN_DIR/checkpoints/NAME."
        )
    name = store.path(key).rpartition("/")[2]
    if not {ORBAX_STEP, ORBAX_TREE, ORBAX_COMMIT} & {*names} and _TEMPORARY not in name:
        if _levanter_step(store, key, names) is not None:
            return _Found("levanter", key, complete=True)
        if LEVANTER_ARRAYS in names and _LEVANTER_STEP.fullmatch(name):
            return _Found("levanter", key, complete=False)
        # Not every release of Orbax leaves a file beside a step's items.
        if not (_STEP.fullmatch(name) and _has_a_tree(store, key, names)):
            return None
    return _Found("orbax", key, _orbax_has_finished(store, key, names))


def _has_a_tree(store: Store, key: str, names: Sequence[str]) -> bool:
    items = [name for name in names if not _STEP.fullmatch(name)]
    return len(items) <= _MOST_ENTRIES and any(store.exists(join(key, item, ORBAX_TREE)) for item in items)


def _orbax_has_finished(store: Store, key: str, names: Sequence[str]) -> bool:
    """A checkpoint may have been copied between a disk and a bucket, so the signs of either count on both."""
    if any(_TEMPORARY in part for part in store.path(key).split("/")[-2:]):
        return False
    if ORBAX_COMMIT in names:
        return True
    if ORBAX_STEP in names:
        # The record is empty for a moment when the save begins.
        record = store.read(join(key, ORBAX_STEP)) and read_record(store, join(key, ORBAX_STEP))
        return bool(record and record.get("commit_timestamp_nsecs"))
    # With no sign at all, a folder on a disk has been renamed, and one that the user names is taken at their word.
    return not key or "://" not in store.url


def _levanter_step(store: Store, key: str, names: Sequence[str]) -> int | None:
    """Levanter writes this record when all else is stored. Other programs write files of its name."""
    if LEVANTER_COMMIT not in names:
        return None
    try:
        record = read_record(store, join(key, LEVANTER_COMMIT)) or {}
    except ConfigError:
        if OCDBT_ROOT in names:
            raise
        return None
    return record["step"] if isinstance(record.get("step"), int) and "timestamp" in record else None


def _newest(store: Store, folder: str, names: Sequence[str]) -> _Found | None:
    """The newest complete step in a folder, or else the newest unfinished one."""
    series: dict[str, list[tuple[int, str]]] = {}
    for match in filter(None, map(_STEP.fullmatch, names)):
        series.setdefault(match["prefix"] or "", []).append((int(match["step"]), join(folder, match[0])))
    found = [each for steps in series.values() if (each := _newest_of_series(store, steps))]
    return _only(store, found)


def _newest_of_series(store: Store, steps: list[tuple[int, str]]) -> _Found | None:
    unfinished = None
    for _, key in sorted(steps, reverse=True):
        found = _identify(store, key, store.list(key))
        if found and found.complete:
            return found
        unfinished = unfinished or found
    return unfinished


def _one_level_down(store: Store, names: Sequence[str]) -> _Found | None:
    """Levanter keeps its steps below the trainer's id, and MaxText below `checkpoints`."""
    # A model's folder may also hold the checkpoints of the run that trained it.
    if len(names) > _MOST_ENTRIES or "config.json" in names:
        return None
    found = []
    for name in names:
        steps = [step for step in store.list(name) if name == "checkpoints" or _LEVANTER_STEP.fullmatch(step)]
        if newest := _newest(store, name, steps):
            found.append(newest)
    return _only(store, found)


def _only(store: Store, found: list[_Found]) -> _Found | None:
    if len(complete := [each for each in found if each.complete]) > 1:
        raise ConfigError(
            f"{store.url} holds several series of checkpoints. Give run.init_from one of their newest steps:",
            *(f"  {store.path(each.key)}" for each in complete),
        )
    return next(iter(complete or found), None)


def _require_trees(store: Store, step: str) -> None:
    if not (items := orbax_items(store, step)):
        raise ConfigError(
            f"{store.path(step)} has no item with a {ORBAX_TREE} file, so it holds no arrays that grug can read. "
            "If an old Orbax or a handler of your own wrote it, restore it there and save it with StandardSave."
        )
    for key in (join(folder, ORBAX_TREE) for folder in items.values()):
        if "tree_metadata" not in (read_record(store, key) or {}):
            raise ConfigError(f"{store.path(key)} is missing or lists no tree. {PUT_BACK}")


def _is_maxtext(store: Store, items: dict[str, str]) -> bool:
    """MaxText saves a train state as an item of this name."""
    if "items" not in items:
        return False
    leaves = (read_record(store, join(items["items"], ORBAX_TREE)) or {}).get("tree_metadata", {})
    return "('step',)" in leaves and any("'decoder'" in leaf for leaf in leaves)
