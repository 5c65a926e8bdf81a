"""`grug checkpoints`: lists a run's checkpoints, shows or verifies them, and keeps, releases or deletes one."""

import sys
import time
from typing import cast

from grug.checkpoint import manager
from grug.checkpoint.catalog import Checkpoint
from grug.checkpoint.selection import Action, Selector, select_any, select_for
from grug.cli.arguments import Arguments
from grug.cli.control import open_patiently
from grug.cli.printing import say, show, show_json, warn
from grug.config.units import size
from grug.errors import EXIT_FAILED, EXIT_FINISHED, ConfigError, GrugError
from grug.launcher.fork import forks_that_need
from grug.launcher.retention import change_retention
from grug.report.checkpoints import Row, checkpoint_rows, leaf_rows, listing_lines, tree_lines
from grug.rundir.directory import RunDirectory
from grug.text import count

# In this order, so that a keep that fails leaves the releases and deletes beside it undone.
_DONE = {
    "keep": "step {step} is kept for good, in {path}",
    "release": "step {step} is released: the run's next save may delete it",
    "delete": "step {step} is deleted",
}
_MOST_FILES_NAMED = 10
_PROGRESS_SECONDS = 10.0
_TERMINAL_PROGRESS_SECONDS = 0.2


def checkpoints_command(arguments: Arguments) -> int:
    url, name = manager.split_path(arguments.positionals[0])
    directory, as_json = open_patiently(url), "--json" in arguments.flags
    changes = [(action, each) for action in _DONE for each in arguments.flag_values.get(f"--{action}", [])]
    for action, selector in changes:
        (say if as_json else show)(_change(directory, cast(Action, action), selector))
    if changes and not as_json and "--verify" not in arguments.flags:
        return EXIT_FINISHED

    catalog = manager.read_catalog(directory)
    chosen = [select_any(catalog, name)] if name else [each for each in catalog if each.exists]
    found = {each.name: _verify(directory, each) for each in reversed(chosen)} if "--verify" in arguments.flags else {}
    # Verifying may have marked some, and a live run may have deleted others.
    rows = checkpoint_rows(directory, manager.read_catalog(directory) if found else catalog)
    rows = [row for row in rows if name in (None, row["name"])]
    if "--verify" in arguments.flags:
        rows = [row | {"damaged_files": found.get(row["name"])} for row in rows]
    elif name is not None:
        rows[0]["leaves"] = leaf_rows(directory, chosen[0])

    if as_json:
        show_json(rows, indent=2)
    else:
        show("\n".join(_lines(directory, rows)))
    return EXIT_FAILED if any(row.get("damaged_files") for row in rows) else EXIT_FINISHED


def _change(directory: RunDirectory, action: Action, selector: Selector) -> str:
    if action != "keep":
        checkpoint = select_for(action, manager.read_catalog(directory), selector, is_live=False)
        if checkpoint.sound and (forks := forks_that_need(directory, checkpoint)):
            raise ConfigError(
                f"The fork {forks[0].dir} has no checkpoint of its own yet, and needs that of step {checkpoint.step}. "
                "Wait until it has saved, or delete its directory."
            )
        selector = checkpoint.name
    return _DONE[action].format(**change_retention(directory, action, selector, say))


def _lines(directory: RunDirectory, rows: list[Row]) -> list[str]:
    if not rows:
        return [f"{directory.url} has no checkpoint of grug's. `grug status` lists those that watch.checkpoints shows."]
    if "leaves" in rows[0]:
        return tree_lines(rows[0])
    if "damaged_files" not in rows[0]:
        return listing_lines(rows)
    checked = [row for row in rows if row["damaged_files"] is not None]
    lines = [line for row in checked for line in _verdict_lines(row)]
    damaged = sum(bool(row["damaged_files"]) for row in checked)
    return [
        *lines,
        f"{count(len(checked), 'checkpoint')} verified: {f'{damaged:,} damaged' if damaged else 'all sound'}",
    ]


def _verdict_lines(row: Row) -> list[str]:
    if files := row["damaged_files"]:
        rest = [f"and {len(files) - _MOST_FILES_NAMED:,} more"] if len(files) > _MOST_FILES_NAMED else []
        return [f"step {row['step']}: DAMAGED", *(f"  {line}" for line in [*files[:_MOST_FILES_NAMED], *rest])]
    if row["damage"]:
        return [f"step {row['step']}: sound again. To use it, delete {row['path']}/_grug/damaged.json"]
    return [f"step {row['step']}: sound"]


def _verify(directory: RunDirectory, checkpoint: Checkpoint) -> list[str] | None:
    """What is damaged, or None if a live run has deleted the checkpoint meanwhile."""
    from grug.checkpoint.arrays.verifying import verify

    progress = _Progress(checkpoint.step)
    try:
        damage = verify(directory.store, checkpoint.key, progress.update)
    finally:
        progress.end()
    if not checkpoint.committed:
        damage.insert(0, f"{directory.store.path(checkpoint.key)}: {checkpoint.damage}")
    if not damage:
        return damage
    if (now := manager.read_catalog(directory).get(checkpoint.key)) is None or not now.exists:
        return None
    if now.sound:
        # Otherwise retention would count it, and delete a sound one in its place.
        try:
            change_retention(directory, "mark_damaged", checkpoint.name, say, damage[0])
        except GrugError as error:
            warn(f"step {checkpoint.step} could not be marked as damaged: {error}")
    return damage


class _Progress:
    """One line that is redrawn on a terminal, and a line now and then in a log."""

    def __init__(self, step: int) -> None:
        self._step = step
        self._on_terminal = sys.stderr.isatty()
        self._due = 0.0

    def update(self, done: int, total: int) -> None:
        if (now := time.monotonic()) < self._due:
            return
        self._due = now + (_TERMINAL_PROGRESS_SECONDS if self._on_terminal else _PROGRESS_SECONDS)
        line = f"verifying step {self._step}: {size(done)} of {size(total)}"
        print(f"\r{line}\x1b[K" if self._on_terminal else f"{line}\n", end="", file=sys.stderr, flush=True)

    def end(self) -> None:
        if self._on_terminal:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)
