"""The records of a fork: `parent.json` in the new run, and one under forks/ in the run that it came from."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass

from grug.rundir.concurrent_reads import concurrently
from grug.rundir.directory import RunDirectory, encode
from grug.rundir.lines import Lines, Span, steps_in

_PARENT = "parent.json"


@dataclass(frozen=True)
class Fork:
    """One end of a fork, as the other end records it."""

    dir: str
    id: str
    """The run's id, by which it is known after it has moved."""
    step: int
    checkpoint: str
    """Its key in the parent."""
    time: float
    skipped: Sequence[Span] = ()
    """The later steps that the parent leaves out, and so the fork does too."""


def parent_of(directory: RunDirectory) -> Fork | None:
    record = directory.read(_PARENT)
    return Fork(**record) if record else None


def skipped_by_choice(directory: RunDirectory, lines: Lines) -> set[int]:
    """The steps that a run leaves out for its rollbacks, and for its parent."""
    parent = parent_of(directory)
    return lines.skipped | steps_in(parent.skipped if parent else ())


def all_skipped(directory: RunDirectory) -> set[int]:
    """The steps that a run leaves out, for any cause."""
    return {*directory.skips(), *skipped_by_choice(directory, directory.lines())}


def forks_of(directory: RunDirectory) -> list[Fork]:
    """Oldest first."""
    keys = [f"forks/{name}" for name in directory.store.list("forks") if name.endswith(".json")]
    return sorted((Fork(**record) for record in concurrently(directory.read, keys) if record), key=lambda f: f.time)


def write_parent(directory: RunDirectory, parent: Fork) -> None:
    directory.store.write(_PARENT, encode(asdict(parent)))


def write_fork(directory: RunDirectory, fork: Fork) -> None:
    directory.store.write(f"forks/{fork.id}.json", encode(asdict(fork)))
