"""Scenarios for test_sources.py."""

import functools
import os
import signal

import jax
import jax.numpy as jnp
import numpy as np
from support.loop import Loop, once

import grug


class Averaging(Loop):
    """Has leaves that Loop lacks, one with a sentinel on each rank. Rank 1 is killed once, after step 4."""

    def on_start(self):
        self.worker.restore_or_init = functools.partial(self.worker.restore_or_init, missing="init")

    def init_state(self):
        state = super().init_state()
        best = jnp.where(state["weights"] % 0.5 < 0.1, jnp.inf, 0.0)
        return state | {"extra": {"average": jnp.zeros_like(state["weights"]), "count": 0, "best": best}}

    def before_step(self):
        self.extra = self.state.pop("extra")

    def before_finish(self):
        average, count = self.extra["average"], self.extra["count"] + 1
        average += (self.state["weights"] - average) / count
        self.state["extra"] = self.extra | {"average": average, "count": count}

    def after_step(self):
        if (self.rank, self.step) == (1, 4) and once("killed"):
            self.worker.wait_for_save()
            os.kill(os.getpid(), signal.SIGKILL)

    def on_end(self):
        self.worker.wait_for_save()
        weights = self.state["weights"]
        like = jax.ShapeDtypeStruct(weights.shape, weights.dtype, sharding=weights.sharding)
        # As if step 6 had been saved between the two ranks' looks at the run.
        read = grug.restore(self.worker.config.run.dir, like, step=None if self.rank else 4, subtree="weights")
        pairs = zip(read.addressable_shards, weights.addressable_shards, strict=True)
        if not read.is_fully_addressable and all(np.array_equal(a.data, b.data) for a, b in pairs):
            print("read its own half of step 6")
