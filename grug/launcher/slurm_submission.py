"""`grug submit --slurm`: queues a batch job that runs the launcher, and returns."""

import contextlib
import os
import secrets
import shutil
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from grug.backends.ray import packaging, versions
from grug.backends.slurm import script
from grug.backends.slurm.commands import SlurmRefusal, node_names, slurm
from grug.backends.slurm.payload import KEY_VARIABLE, BatchPayload
from grug.backends.slurm.records import LOG, SCRIPT, SLURM, SlurmJob, refuse_if_queued
from grug.config.resolved import Resolved
from grug.controller.bad_nodes import Standing
from grug.errors import ConfigError, LaunchError, StorageError
from grug.launcher import inheritance, preflight
from grug.launcher.metrics import require_packages
from grug.launcher.output import print_unless_stalled
from grug.report.status import LIVE_STATES, read_status
from grug.rundir.directory import RunDirectory
from grug.rundir.lease import in_use, live_owner

_BESIDE_OBJECT_STORAGE = ".grug-slurm"
_COMPLETING_SECONDS = 60.0
_POLL_SECONDS = 1.0
_UNREACHABLE = ("Unable to contact", "Socket timed out", "configuration source", "configuration file")


def excluded_nodes(resolved: Resolved, directory: RunDirectory) -> list[str]:
    """Slurm's names for `cluster.exclude_nodes`, and for the nodes that the run cannot get on with."""
    record = inheritance.bad_nodes(directory, lambda _: None)
    record.forget_old(time.time())
    hosts = [host for host in record.blames if record.standing(host) >= Standing.FAILING]
    hosts += resolved.config.cluster.exclude_nodes
    return node_names(hosts) if hosts else []


def submit_batch_job(resolved: Resolved, directory: RunDirectory, *, is_successor: bool = False) -> str:
    """Returns the job's id. The job is held until the run directory names it, so of two submitters one wins.

    A successor is submitted by the run's present job, which launches nothing more.
    """
    versions.require_installed()
    require_packages(resolved)
    payload = BatchPayload(resolved, {"cwd": os.getcwd(), "git": packaging.git_state()})
    try:
        number = max(directory.numbers("submissions"), default=0) + 1
        if not is_successor:
            _require_idle(directory)
        excluded = excluded_nodes(resolved, directory)
        options = script.job_options(resolved, excluded)
        with _job_folder(directory, number) as folder, _held_job(payload, options, folder) as job_id:
            directory.establish(resolved.config.run.name)
            preflight.hand_over_tokenizer(resolved)
            submission = {
                **{"address": SLURM, "id": job_id, "folder": str(folder), "time": time.time(), "excluded": excluded},
                "after_launch": directory.newest_owner(),
                # For `grug resume`, if the job is cancelled before it has launched.
                **{"resolved": resolved.to_json(), "cwd": os.getcwd()},
            }
            if not directory.write_submission(submission, number):
                raise LaunchError(f"{directory.url} was submitted a moment ago. See `grug status`.")
            if not options.get("hold"):
                slurm(["scontrol", "release", job_id])
    except StorageError as error:
        raise LaunchError(f"run.dir cannot be used: {error}") from None
    print_unless_stalled(f"submitted as the Slurm job {job_id}; its log will be {folder / LOG}", sys.stderr)
    return job_id


def _require_idle(directory: RunDirectory) -> None:
    if directory.identity() is None:
        return
    if job := SlurmJob.of(directory):
        # Only once its processes are gone does a job show whether it was cancelled or requeued.
        deadline = time.monotonic() + _COMPLETING_SECONDS
        while job.end() is None and (state := job.in_slurm()) and state.state == "COMPLETING":
            if time.monotonic() > deadline:
                break
            time.sleep(_POLL_SECONDS)
        refuse_if_queued(directory)
    # An owner that has given its verdict is on its way out, and the new launcher waits for that.
    if (status := read_status(directory))["state"] in LIVE_STATES:
        if owner := live_owner(directory):
            raise in_use(directory, owner)
        if status["job"] and job is None:
            raise LaunchError(
                f"{directory.url} is already submitted, as the Ray job {status['job']['id']}. "
                "Stop that first, or choose another run.dir."
            )


@contextlib.contextmanager
def _job_folder(directory: RunDirectory, number: int) -> Iterator[Path]:
    """For the script, the payload and the log. Slurm needs a filesystem for them. A failure leaves nothing behind."""
    remote = "://" in directory.url
    parent = Path(_BESIDE_OBJECT_STORAGE).absolute() if remote else Path(directory.store.path("slurm"))
    folder = parent / f"{number:06d}-{secrets.token_hex(4)}"
    new = [each for each in folder.parents if not os.path.exists(each)]
    try:
        folder.mkdir(parents=True)
        yield folder
    except BaseException as error:
        shutil.rmtree(folder, ignore_errors=True)
        for each in new:
            with contextlib.suppress(OSError):
                each.rmdir()
        if isinstance(error, OSError):
            fix = "Submit from a folder that you can write to." if remote else "Choose another run.dir."
            raise LaunchError(f"cannot write the job's files to {folder}: {error.strerror}. {fix}") from None
        raise


@contextlib.contextmanager
def _held_job(payload: BatchPayload, options: script.Options, folder: Path) -> Iterator[str]:
    """Gives the job's id, and cancels the job if the block fails."""
    env = script.job_environment(os.environ, payload.resolved) | {KEY_VARIABLE: payload.seal(folder)}
    command = [sys.executable, "-P", "-m", "grug.launcher.slurm_job", str(folder)]
    (folder / SCRIPT).write_bytes(os.fsencode(script.batch_script(options, command)))
    # The options are given again here, because a shell's SBATCH_ variables would win over the script's.
    own: script.Options = {"hold": True, "parsable": True, "output": script.literal_path(str(folder / LOG))}
    try:
        answer = slurm(["sbatch", *script.arguments(options | own), str(folder / SCRIPT)], env)
    except SlurmRefusal as refusal:
        if any(words in refusal.answer for words in _UNREACHABLE):
            raise LaunchError(f"{refusal}. Check `scontrol ping`, and submit again.") from None
        raise ConfigError(
            f"Slurm refused the job: {refusal.answer}\nIt was asked for {' '.join(script.arguments(options))}\n"
            "Change cluster.slurm, where null takes an option away, or cluster.nodes."
        ) from None
    # A site's wrapper may print lines of its own first.
    job_id = answer.strip().rpartition("\n")[2].partition(";")[0]
    if not job_id.isdecimal():
        raise LaunchError(f"sbatch answered {answer.strip()!r}, and no job's id. Check `squeue --me` for a held job.")
    try:
        yield job_id
    except BaseException:
        with contextlib.suppress(LaunchError):
            slurm(["scancel", job_id])
        raise
