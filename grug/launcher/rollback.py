"""Takes a run that is not live back to an earlier checkpoint, and leaves steps out of it."""

import time
from collections.abc import Callable, Sequence

from grug.backends.slurm.records import refuse_if_queued
from grug.checkpoint import manager
from grug.checkpoint.catalog import Catalog, Checkpoint
from grug.checkpoint.selection import Selector, select_sound
from grug.config.resolved import Resolved
from grug.errors import ConfigError, LaunchError
from grug.launcher import lineage
from grug.launcher.init_source import find_source
from grug.rundir.directory import RunDirectory
from grug.rundir.forks import all_skipped
from grug.rundir.lease import Lease, live_launcher, process_name
from grug.rundir.lines import Rollback, Span, steps_in
from grug.text import count, steps_text

# Every worker is sent each step, and status.json lists them.
_MOST_SKIPPED = 100_000


def roll_back(
    directory: RunDirectory, resolved: Resolved, selector: Selector, skip: Sequence[Span], say: Callable[[str], None]
) -> Checkpoint | None:
    """Returns the checkpoint that the run goes on from. Nothing is written unless it can do so with `resolved`."""
    if owner := live_launcher(directory):
        raise LaunchError(
            f"{directory.url} belongs to a live run ({process_name(owner)}). Use `grug stop` before going back, "
            "with --force if its last steps need no save."
        )
    refuse_if_queued(directory)
    with Lease(directory, say, brief=True) as lease:
        catalog, lines = manager.read_catalog(directory), directory.lines()
        checkpoint = _target(directory, catalog, resolved, selector)
        step = checkpoint.step if checkpoint else resolved.config.run.init_step
        skipped = all_skipped(directory)
        _check_steps(step, skip, skipped, resolved.config.run.steps)
        last = max((each for each in catalog if each.exists and not each.superseded), default=None)
        if checkpoint == last and steps_in(skip) <= skipped:
            return checkpoint
        parent = checkpoint.line if checkpoint else lines.current
        rollback = Rollback(step, parent, list(skip), max(directory.attempts(), default=0), time.time())
        lease.check()
        if not directory.write_rollback(lines.current + 1, rollback):
            raise LaunchError(f"Another command has just rolled {directory.url} back. See `grug status`.")
        say(_summary(rollback, checkpoint, [each for each in manager.read_catalog(directory) if each.superseded]))
    return checkpoint


def _target(directory: RunDirectory, catalog: Catalog, resolved: Resolved, selector: Selector) -> Checkpoint | None:
    """None for the run's start."""
    run = resolved.config.run
    if run.command is not None and not run.uses_worker and not any(each.exists for each in catalog):
        raise ConfigError(
            f"{directory.url} has no checkpoint of grug's, and --from and --skip reach only a command that uses "
            "grug.Worker. If this one does, add run.uses_worker=true."
        )
    is_saved = any(each.exists and each.step == selector for each in catalog)
    if (selector == run.init_step and not is_saved) or (selector is None and not catalog.has_any):
        find_source(resolved)
        return None
    checkpoint = select_sound(catalog, selector)
    lineage.require_same_model(directory, checkpoint, resolved, "Undo them, or choose another run.dir.")
    return checkpoint


def _check_steps(step: int, skip: Sequence[Span], skipped: set[int], last_step: int) -> None:
    for first, last in skip:
        flag = f"--skip {first}-{last}" if first < last else f"--skip {first}"
        if first <= step:
            raise ConfigError(
                f"{flag}: the run goes on after step {step}, so it has trained on step {first} already. "
                f"Give --from a checkpoint before step {first}. `grug checkpoints` lists them."
            )
        if last > last_step:
            raise ConfigError(f"{flag} goes beyond run.steps={last_step}. End it sooner, or raise run.steps.")
    if sum(last - first + 1 for first, last in skip) > _MOST_SKIPPED:
        raise ConfigError(
            f"--skip leaves out over {_MOST_SKIPPED:,} steps. For other data, change the data or run.seed."
        )
    skipped = skipped | steps_in(skip)
    if skip and all(each in skipped for each in range(step + 1, last_step + 1)):
        raise ConfigError(f"--skip leaves no step between {step} and run.steps={last_step}. Raise run.steps.")


def _summary(rollback: Rollback, checkpoint: Checkpoint | None, superseded: Sequence[Checkpoint]) -> str:
    where = "" if checkpoint is None or not checkpoint.superseded else ", on the line that an earlier rollback left"
    parts = [f"rolled back to step {rollback.step}{where}"]
    if rollback.skipped:
        parts.append(f"leaving out {steps_text(steps_in(rollback.skipped))} for good")
    if superseded:
        steps = steps_text({each.step for each in superseded})
        parts.append(f"{count(len(superseded), 'checkpoint')} superseded, of {steps}")
    return "; ".join(parts)
