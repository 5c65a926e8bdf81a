"""Saves and resumes a state as a worker does, within the test's own process."""

import jax
import jax.numpy as jnp
import numpy as np
from support.meshes import mesh_of
from support.snapshots import take

from grug.checkpoint.arrays.from_snapshot import SnapshotReader
from grug.checkpoint.arrays.reader import restore
from grug.checkpoint.arrays.writer import Writer
from grug.storage import open_store
from grug.worker.abstract_state import describe
from grug.worker.initial_state import InitialState


class Run:
    """One process's saves and resumes, without a launcher."""

    def __init__(self, folder, init_state):
        self.store, self.init_state, self.warnings = open_store(str(folder)), init_state, []
        self.state, self.initial = InitialState.create(init_state)
        self.writer = Writer(self.store, rank=0, world_size=1, staging_bytes=1 << 20)
        self.saves = 0

    def check(self, state):
        self.writer.check(state, self.initial.resume_info(state, self.warnings.append))
        self.initial.require_fit(state)
        self.initial.require_finite(state)

    def save(self, state):
        """Returns the leaves that have diverged."""
        self.saves, receipts = self.saves + 1, []
        info = self.initial.resume_info(state, self.warnings.append)
        self.writer.save(str(self.saves), state, extra=None, on_done=receipts.append, resume=info)
        self.writer.wait()
        return receipts[0].non_finite

    def resume(self, init_state=None):
        like = describe(init_state or self.init_state, mesh_of(expert=4))
        return restore(self.store, str(self.saves), like, staging_bytes=1 << 20)


def assert_resumes_exactly(run, step):
    """Steps 3 and 4 from a checkpoint of step 2, or a snapshot of it, give the same bits and types as without it."""

    def contents(state):
        arrays = [leaf for leaf in jax.tree.leaves(state) if isinstance(leaf, jax.Array)]
        plain = [jax.random.key_data(x) if jnp.issubdtype(x.dtype, jax.dtypes.prng_key) else x for x in arrays]
        return [(str(jax.typeof(array)), np.asarray(array).tobytes()) for array in plain]

    run.check(state := step(run.state))
    state = step(state)
    assert run.save(state) == ()
    snapshot, diverged, _ = take(state, run.initial.resume_info(state, run.warnings.append))
    unbroken, mesh = contents(step(step(state))), mesh_of(expert=4)
    assert contents(step(step(run.resume()))) == unbroken
    assert contents(step(step(SnapshotReader(snapshot, describe(run.init_state, mesh), mesh).restore()))) == unbroken
    assert diverged == ()
    assert run.warnings == []
