"""Times the snapshots of 512 MiB beside plain copies of it, and each restore: `large_state.py FOLDER`."""

import mmap
import os
import signal
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import grug

LEAVES, SHAPE, FATAL_STEP = 16, (8192, 1024), 159
BYTES = LEAVES * SHAPE[0] * SHAPE[1] * 4
State = dict[str, jax.Array]


@jax.jit(donate_argnums=0)
def train_step(state: State) -> tuple[State, jax.Array]:
    return {name: leaf * 0.999 + 0.001 for name, leaf in state.items()}, jnp.float32(1)


def plain_copy(state: State, buffer: mmap.mmap) -> None:
    """On every core."""
    shards = [shard.data for leaf in state.values() for shard in leaf.addressable_shards]
    rows = np.frombuffer(buffer, np.float32).reshape(len(shards), *shards[0].shape)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(lambda row, shard: np.copyto(row, np.from_dlpack(shard)), rows, shards))


def note(name: str, seconds: float) -> None:
    Path(sys.argv[1], f"{name}_ms.figure").write_text(str(1000 * seconds))


with grug.Worker.start() as worker:
    sharding = jax.NamedSharding(worker.mesh, jax.P("expert"))
    init_state = jax.jit(
        lambda: {f"leaf{n}": jnp.full(SHAPE, 0.5 / (n + 1)) for n in range(LEAVES)}, out_shardings=sharding
    )
    began = time.perf_counter()
    state = jax.block_until_ready(worker.restore_or_init(init_state))
    if Path(sys.argv[1], "snapshot_ms.figure").exists():
        restored = "disk" if Path(sys.argv[1], "memory_ms.figure").exists() else "memory"
        note(restored, time.perf_counter() - began)
        assert float(jnp.mean(state["leaf0"])) > 0.52, "it restored something else"
        if restored == "memory":
            # What any restore has to do on CPUs: fill memory that the process has never touched.
            began = time.perf_counter()
            plain_copy(state, mmap.mmap(-1, BYTES, mmap.MAP_PRIVATE))
            note("fresh_copy", time.perf_counter() - began)
    else:
        restored, buffer = None, mmap.mmap(-1, BYTES, mmap.MAP_PRIVATE)
        buffer.madvise(mmap.MADV_HUGEPAGE)
    waits, copies = [], []
    for step in worker.steps():
        state, loss = jax.block_until_ready(train_step(state))
        began = time.perf_counter()
        worker.finish_step(state, loss=loss)
        if step % 20 == 0:
            waits.append(time.perf_counter() - began)
        elif step % 20 == 18 and not restored:
            began = time.perf_counter()
            plain_copy(state, buffer)
            copies.append(time.perf_counter() - began)
        if step == FATAL_STEP and not restored:
            note("snapshot", statistics.median(waits))
            note("copy", statistics.median(copies))
            os.kill(os.getpid(), signal.SIGKILL)
