"""One process that trains with saves or restores, through one writer. It runs in that writer's own environment.

workload.py WRITER train|restore FOLDER MIB SAVES EVERY LINGER
"""

import ctypes
import json
import re
import resource
import statistics
import sys
import time
from itertools import pairwise
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from writers import WRITERS

LEAVES = 16
QUIET_STEPS = 30


def memory_mib(field: str) -> float:
    return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def forget_freed_memory() -> None:
    """What start-up has left with the allocator would hide as much of a save's memory."""
    process = ctypes.CDLL(None)
    if hasattr(process, "mallctl"):
        process.mallctl(b"arena.4096.purge", None, None, None, ctypes.c_size_t(0))
    process.malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")


@jax.jit(donate_argnums=0)
def train_step(state: dict[str, jax.Array]) -> tuple[dict[str, jax.Array], jax.Array]:
    """It reads and writes the whole state in place, as an optimizer does, and keeps every core busy."""
    # A loss that read the state would make XLA copy all of it first.
    return {name: leaf * 0.999 + 0.001 for name, leaf in state.items()}, jnp.float32(1)


def train(writer: Any, init_state: Any, saves: int, every: int, linger: float) -> dict[str, float]:
    """A shared machine's speed drifts by more than saves cost, so the baseline is the last steps before each save."""
    state = writer.start(init_state)
    for _ in range(QUIET_STEPS):
        state, _ = jax.block_until_ready(train_step(state))
    forget_freed_memory()
    base, faults = memory_mib("VmRSS"), resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    # Each stretch is a save, the steps beside it, and then the quiet steps. The first has only the getting ready.
    stretches: list[list[float]] = [[] for _ in range(saves + 1)]
    resident, waited, began = [], 0.0, time.perf_counter()
    for step in writer.steps((saves + 1) * every - 1):
        state, loss = jax.block_until_ready(train_step(state))
        writer.finish_step(step, state, loss)
        ended = time.perf_counter()
        stretches[step // every].append(ended - began)
        if step % every == every - QUIET_STEPS - 1:
            # A real run would not stop here, so this wait counts as added time and not as part of a step.
            writer.wait()
            waited, ended = waited + time.perf_counter() - ended, time.perf_counter()
            resident.append(memory_mib("VmRSS") - base)
        began = ended
    peak, faults = memory_mib("VmHWM") - base, resource.getrusage(resource.RUSAGE_SELF).ru_minflt - faults
    quiet = [statistics.fmean(stretch[-QUIET_STEPS:]) for stretch in stretches]
    busy = [stretch[:-QUIET_STEPS] for stretch in stretches]
    baselines = map(statistics.fmean, pairwise([quiet[0], *quiet]))
    without_saves = sum(len(stretch) * baseline for stretch, baseline in zip(busy, baselines, strict=True))
    seconds = [each for stretch in busy for each in stretch]
    time.sleep(linger)
    kept = memory_mib("VmRSS") - base
    fifth = max(len(resident) // 5, 1)
    return {
        "quiet_seconds": without_saves,
        "added_seconds": sum(seconds) + waited - without_saves,
        "worst_step_seconds": max(seconds),
        "peak_mib": peak,
        "kept_mib": kept,
        "growth_mib": statistics.median(resident[-fifth - 1 : -1]) - statistics.median(resident[1 : fifth + 1]),
        "page_faults": faults,
    }


def main() -> None:
    name, job, folder = sys.argv[1:4]
    mib, saves, every, linger = map(int, sys.argv[4:])
    writer = WRITERS[name](Path(folder), every)
    sharding = jax.NamedSharding(writer.mesh, jax.P("expert"))

    def init_state() -> dict[str, jax.Array]:
        shape = (mib * 256 // LEAVES, 1024)
        make = jax.jit(lambda seed: jax.random.normal(jax.random.key(seed), shape), out_shardings=sharding)
        return {f"leaf{n}": jax.block_until_ready(make(n)) for n in range(LEAVES)}

    with writer.context:
        if job == "train":
            figures = train(writer, init_state, saves, every, linger)
        else:
            leaf = jax.ShapeDtypeStruct((mib * 256 // LEAVES, 1024), jnp.float32, sharding=sharding)
            began = time.perf_counter()
            state = jax.block_until_ready(writer.restore({f"leaf{n}": leaf for n in range(LEAVES)}, saves * every))
            figures = {"restore_seconds": time.perf_counter() - began}
            assert all(0.05 < float(jnp.mean(leaf)) < 1 for leaf in state.values()), "it restored something else"
    Path(folder, f"{job}.json").write_text(json.dumps(figures))


if __name__ == "__main__":
    main()
