"""Makes a run directory with committed checkpoints within the test's own process."""

from grug.checkpoint import manager, tracked
from grug.checkpoint.arrays.writer import Writer
from grug.checkpoint.catalog import Checkpoint
from grug.rundir.directory import RunDirectory
from grug.storage import open_store
from grug.worker.initial_state import InitialState


def save_in_run(url, step, state, *, began_as=None, tracks=None):
    """Returns the checkpoint's key. `began_as` is what `init_state` gave, if that had other types or sentinels."""
    directory = RunDirectory(open_store(str(url)))
    checkpoint = Checkpoint(step, 1, directory.establish("saved"))
    _, initial = InitialState.create(lambda: state if began_as is None else began_as)
    extra, resume = tracked.encode(tracks) if tracks else None, initial.resume_info(state, print)
    save_and_commit(directory, checkpoint, state, staging_bytes=64 << 20, extra=extra, resume=resume)
    return checkpoint.key


def save_and_commit(directory, checkpoint, state, *, staging_bytes, extra=None, resume=None):
    writer, outcomes = Writer(directory.store, rank=0, world_size=1, staging_bytes=staging_bytes), []
    writer.save(checkpoint.key, state, extra=extra, on_done=outcomes.append, resume=resume)
    writer.wait()
    manager.commit(directory, checkpoint, world_size=1, size=outcomes[0].bytes)
