"""The commands that start from a run's stored config: `grug resume` and `grug fork`."""

import os
from typing import Any

from grug.backends.slurm.allocation import off_allocation
from grug.backends.slurm.records import SLURM, SlurmJob
from grug.checkpoint import manager
from grug.checkpoint.catalog import Checkpoint
from grug.cli.arguments import Arguments, schema
from grug.cli.launch import destination, submit_and_show, warn_of_ignored_settings
from grug.cli.printing import say, warn
from grug.config.env.settings import shell_settings
from grug.config.loading import load
from grug.config.resolved import Resolved
from grug.config.stored_passwords import require_passwords, with_passwords
from grug.errors import ConfigError
from grug.launcher import fork, lineage
from grug.launcher.alerting import require_alerting
from grug.launcher.launch import ready_to_run_here, run
from grug.launcher.prometheus import require_free_port
from grug.launcher.rollback import roll_back
from grug.launcher.submission import check_submission
from grug.planning.diff import changes, written_changes
from grug.rundir.directory import RunDirectory
from grug.rundir.stored_config import in_directory, open_directory, stored_config, stored_launch
from grug.storage import open_store


def resume_command(arguments: Arguments) -> int:
    directory = RunDirectory.existing(arguments.positionals[0])
    launch, stored = _last_given(directory)
    resolved = _resolve(arguments, launch, stored)
    if resolved.config.run.dir != directory.url:
        raise ConfigError("grug resume continues RUN_DIR, so run.dir cannot change. For a new run, use `grug fork`.")
    address = _prepare(arguments, launch, resolved)
    skip = [span for spans in arguments.flag_values.get("--skip", []) for span in spans]
    if skip or "--from" in arguments.flags:
        ready = _checked(resolved, address)
        checkpoint = roll_back(open_directory(ready, on_node=False), ready, arguments.flags.get("--from"), skip, say)
        if checkpoint is not None:
            _say_what_is_not_undone(fork.config_at(directory, checkpoint, stored), stored, resolved)
    warn_of_ignored_settings(arguments, resolved)
    return _start(resolved, address)


def fork_command(arguments: Arguments) -> int:
    source, url = arguments.positionals[0], open_store(arguments.positionals[1]).url
    parent, checkpoint = manager.open_checkpoint(source, arguments.flags.get("--from"))
    launch, newest = _last_given(parent)

    def resolve(checkpoint: Checkpoint) -> tuple[Resolved, Resolved]:
        then = fork.config_at(parent, checkpoint, newest)
        resolved = _resolve(arguments, launch, fork.as_fork(then, parent, checkpoint, url))
        if fixed := [key for key in fork.FIXED_KEYS if resolved.origins[key] != fork.GRUG_FORK]:
            raise ConfigError(f"grug fork sets {fixed[0]} itself, from RUN_DIR, NEW_DIR and --from. Leave it out.")
        lineage.require_same_model(parent, checkpoint, resolved, "Undo them: a fork goes on with the same weights.")
        return then, resolved

    # All that could refuse the fork comes before the parent is touched.
    then, resolved = resolve(checkpoint)
    address = _prepare(arguments, launch, resolved)
    _checked(resolved, address)
    if not address:
        # The parent has the same port, and may be live.
        require_free_port(resolved)
    fork.claim(child := open_directory(resolved, on_node=False), resolved.config.run.name)
    is_chosen = "--from" in arguments.flags or manager.split_path(source)[1] is not None
    kept = fork.keep_for_fork(parent, checkpoint, checkpoint.name if is_chosen else None, say)
    if kept.key != checkpoint.key:
        then, resolved = resolve(kept)
    fork.record_fork(parent, kept, child, warn)
    say(f"forked from {parent.url} at step {kept.step}{', which is superseded there' if kept.superseded else ''}")
    if later := written_changes(then, newest):
        say("\n  ".join(["the parent made these changes after that step, and the fork lacks them:", *map(str, later)]))
    return _start(resolved, address)


def _say_what_is_not_undone(then: Resolved, newest: Resolved, resolved: Resolved) -> None:
    """A rollback may be meant to take a change of the config back, and it takes back only the weights."""
    differing = {change.key for change in changes(then, resolved)}
    if stay := [str(change) for change in written_changes(then, newest) if change.key in differing]:
        say("\n  ".join(["these later changes stay, unless you override them:", *stay]))


def _last_given(directory: RunDirectory) -> tuple[dict[str, Any], Resolved]:
    """The newest launch and its config. A Slurm job that never left the queue has only its submission."""
    job = SlurmJob.of(directory)
    if job is None or max(directory.numbers("launches"), default=0) > job.submission["after_launch"]:
        return stored_launch(directory), stored_config(directory)
    launch = {"cwd": job.submission["cwd"], "job": {"address": SLURM, "id": job.id}}
    return launch, in_directory(Resolved.from_json(job.submission["resolved"]), directory.url)


def _resolve(arguments: Arguments, launch: dict[str, Any], stored: Resolved) -> Resolved:
    to_slurm = launch.get("job", {}).get("address") == SLURM
    # A run that was submitted keeps its address, so that cluster.address=null can ask for it to run here.
    stored = with_passwords(stored if to_slurm else off_allocation(stored), os.environ)
    resolved = load(stored, arguments.overrides, schema=schema(), command=arguments.worker_command)
    require_passwords(resolved)
    return resolved


def _prepare(arguments: Arguments, launch: dict[str, Any], resolved: Resolved) -> str | None:
    """Go to the launch's folder. Returns where to submit the run, or None to run it here."""
    for warning in resolved.warnings:
        warn(warning)
    if names := _ignored_variables(arguments, resolved):
        warn(
            f"this shell's {', '.join(names)} will not reach the workers, which get the run's stored environment. "
            f"To change that, add the override env.{names[0]}=VALUE."
        )
    try:
        os.chdir(launch["cwd"])
    except OSError:
        warn(f"it was launched in {launch['cwd']}, which is not here. Using this folder.")
    was_submitted = "job" in launch and not resolved.config.cluster.on_this_machine
    return destination(arguments) or (launch["job"]["address"] if was_submitted else None)


def _ignored_variables(arguments: Arguments, resolved: Resolved) -> list[str]:
    """Those that `grug run` would take from this shell, and that the run does not have as they are here."""
    known = {(setting.name, setting.value) for setting in resolved.environment}
    typed = arguments.overridden_keys
    captured = shell_settings(os.environ, (), only_named=False)
    return [each.name for each in captured if (each.name, each.value) not in known and f"env.{each.name}" not in typed]


def _checked(resolved: Resolved, address: str | None) -> Resolved:
    """The config as its launcher will have it. Raises whatever would refuse the launch before it begins."""
    if address:
        return check_submission(resolved, address)
    require_alerting(resolved)
    return ready_to_run_here(resolved)


def _start(resolved: Resolved, address: str | None) -> int:
    return submit_and_show(resolved, address) if address else run(resolved).exit_code
