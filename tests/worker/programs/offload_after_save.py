"""Moves a saved array to host memory, and fails unless its device buffer is freed."""

import gc
import time
import weakref

import jax
import jax.numpy as jnp
import psutil

import grug

with grug.Worker.start() as worker:
    device = jax.NamedSharding(worker.mesh, jax.P("expert"))
    state = worker.restore_or_init(lambda: {"optimizer": jnp.ones(2**25, device=device)})
    for _ in worker.steps():
        assert not gc.isenabled()
        jax.block_until_ready(state)
        before = psutil.Process().memory_info().rss
        worker.finish_step(state)
        worker.wait_for_save()
        old = weakref.ref(state["optimizer"])
        state["optimizer"] = jax.device_put(old(), device.with_memory_kind("pinned_host")).block_until_ready()
        assert old() is None
        assert [array.sharding.memory_kind for array in jax.live_arrays() if array.size > 99] == ["pinned_host"]
        # XLA may hand a buffer back from a thread of its own.
        deadline = time.monotonic() + 20
        while psutil.Process().memory_info().rss - before > 2**26:
            assert time.monotonic() < deadline
            time.sleep(0.01)
