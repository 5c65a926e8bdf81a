"""Reads an Orbax checkpoint as `run.init_from` does, beside Orbax's own restore and a copy of the files.

python benchmarks/orbax_import.py [--mib 200 2048] [--repeats 3]

The state is random bfloat16 weights in arrays of about 32 MiB, saved by StandardCheckpointer from four CPU devices and
read onto two. Each case is a process of its own under jemalloc, as a worker is, timed after its imports, with the files
in the page cache. Memory is the process's peak, less what it had before and less the state.
"""

import argparse
import json
import os
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial

from measure import interleaved, judge, spread

from grug.hostmem.allocator import find_jemalloc

ARRAY_MIB = 32


def measure(case: str, folder: str, mib: int) -> tuple[float, float]:
    import jax
    import jax.numpy as jnp
    import numpy as np
    import orbax.checkpoint as ocp

    from grug.checkpoint.foreign import from_orbax  # noqa: F401 - imports are not timed
    from grug.checkpoint.foreign.opening import open_source
    from grug.config.schema import LaunchConfig

    count = round(mib / ARRAY_MIB)
    shape = (mib * 2**20 // (count * 2 * 4096) // 4 * 4, 4096)
    sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices()[: 4 if case == "save" else 2], ("x",)), jax.P("x"))
    like = {f"w{n}": jax.ShapeDtypeStruct(shape, jnp.bfloat16, sharding=sharding) for n in range(count)}
    checkpointer, state = ocp.StandardCheckpointer(), {}
    before, began = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.perf_counter()
    if case == "save":
        weights = np.random.default_rng(0).standard_normal(shape, np.float32).astype(jnp.bfloat16)
        checkpointer.save(folder, dict.fromkeys(like, jax.device_put(weights, sharding)))
        checkpointer.wait_until_finished()
    elif case == "copy":
        shutil.copytree(folder, f"{folder}.copy")
    elif case == "orbax":
        state = jax.block_until_ready(checkpointer.restore(folder, like))
    else:
        source = open_source("orbax", folder, LaunchConfig())
        assert source.arrays().keys() == like.keys()
        state = source.read(like)
    seconds, peak = time.perf_counter() - began, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    shutil.rmtree(f"{folder}.copy", ignore_errors=True)
    return seconds, (peak - before) / 1024 - sum(array.nbytes for array in state.values()) / 2**20


def in_a_process(case: str, folder: str, mib: int) -> list[float]:
    command = [sys.executable, __file__, "--mib", str(mib), "--case", case, folder]
    env = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "4", "LD_PRELOAD": find_jemalloc(None)}
    return json.loads(subprocess.run(command, env=env, stdout=subprocess.PIPE, check=True).stdout)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mib", type=int, nargs="+", default=[200, 2048])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--case", nargs=2, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.case:
        print(json.dumps(measure(*given.case, *given.mib)))
        return
    for mib in given.mib:
        with tempfile.TemporaryDirectory() as scratch:
            in_a_process("save", folder := f"{scratch}/step", mib)
            cases = {case: partial(in_a_process, case, folder, mib) for case in ("grug", "orbax", "copy")}
            results = interleaved(cases, given.repeats)
        seconds = {}
        for case, runs in results.items():
            times, memory = map(list, zip(*runs, strict=True))
            seconds[case] = statistics.median(times)
            print(f"{mib} MiB, {case}: {spread(times)} s, {spread(memory)} MiB beside the state")
        judge(f"{mib} MiB, time against Orbax's own restore", seconds["grug"] / seconds["orbax"], 1.1)
        judge(f"{mib} MiB, time against a copy", seconds["grug"] / seconds["copy"], 1.5)


if __name__ == "__main__":
    main()
