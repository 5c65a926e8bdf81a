"""How two runs are related, from the records of their forks."""

from collections.abc import Iterator

from grug.checkpoint.manager import read_catalog
from grug.errors import GrugError
from grug.report.compare.runs import Run
from grug.rundir.directory import RunDirectory
from grug.rundir.forks import parent_of
from grug.storage import open_store

_ANCESTOR_SECONDS = 5.0


def relation(first: Run, run: Run) -> str:
    """What `run` is to `first`: its `fork`, its `parent`, its `sibling`, some other `relative`, or `unrelated`."""
    if run.parent and run.parent.id == first.id:
        return "fork"
    if first.parent and first.parent.id == run.id:
        return "parent"
    if first.parent and run.parent and first.parent.id == run.parent.id:
        return "sibling"
    return "unrelated" if set(_line_of(first)).isdisjoint(_line_of(run)) else "relative"


def _line_of(run: Run) -> Iterator[str]:
    """The ids of a run and of its ancestors, up to the first that has moved or cannot be read."""
    seen, parent = {run.id}, run.parent
    yield run.id
    while parent and parent.id not in seen:
        seen.add(parent.id)
        yield parent.id
        try:
            directory = RunDirectory(open_store(parent.dir).within(_ANCESTOR_SECONDS))
            parent = parent_of(directory) if (directory.identity() or {}).get("id") == parent.id else None
        except GrugError:
            return


def has_left_fork(parent: Run, fork: Run) -> bool:
    """Whether the parent's line no longer passes through the checkpoint that the fork began from."""
    if fork.parent is None or fork.parent.id != parent.id:
        return False
    checkpoint = read_catalog(parent.directory).get(fork.parent.checkpoint)
    # The checkpoint may have been deleted since.
    row = parent.row(fork.parent.step)
    return bool((checkpoint and checkpoint.superseded) or (row and row["time"] > fork.parent.time))
