"""One save or one restore, in a process of its own. A restore writes its figures to the file RESULT.

job.py JOB PLACE MIB RESULT
"""

import importlib
import json
import re
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import grug

LEAVES = 16
JOB, PLACE, MIB, RESULT = sys.argv[1:]
SHAPE = (int(MIB) * 256 // LEAVES, 1024)


def kernel_figure(file: str, field: str) -> int:
    return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self", file).read_text())[0])


def sharding() -> jax.NamedSharding:
    return jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "expert"), jax.P("expert"))


def init_state(seed: int) -> dict[str, Any]:
    """Weights and Adam's two moments. Orbax compresses, so their digits are random, as those of real ones are."""
    make = jax.jit(lambda n: jax.random.normal(jax.random.key(n), SHAPE), out_shardings=sharding())
    params = {f"leaf{n}": make(seed + n).block_until_ready() for n in range(LEAVES)}
    return {"params": params, "mu": jax.tree.map(jnp.negative, params), "nu": jax.tree.map(jnp.square, params)}


def params_like() -> dict[str, Any]:
    return {f"leaf{n}": jax.ShapeDtypeStruct(SHAPE, jnp.float32, sharding=sharding()) for n in range(LEAVES)}


def measure(restore: Callable[[], Any], seed: int = 0) -> None:
    """The kernel counts the bytes: `rchar` has all that read calls returned, and `read_bytes` what the disk gave."""
    Path("/proc/self/clear_refs").write_text("5")
    before = {field: kernel_figure("io", field) for field in ("rchar", "read_bytes")}
    resident, began = kernel_figure("status", "VmRSS"), time.perf_counter()
    params = jax.block_until_ready(restore())
    figures = {"seconds": time.perf_counter() - began, "peak": (kernel_figure("status", "VmHWM") - resident) * 1024}
    figures |= {field: kernel_figure("io", field) - count for field, count in before.items()}
    expected = jax.random.normal(jax.random.key(seed + 3), SHAPE)
    assert len(params) == LEAVES and np.allclose(params["leaf3"], expected, atol=1e-5), "it restored something else"
    Path(RESULT).write_text(json.dumps(figures))


def with_orbax() -> None:
    import orbax.checkpoint as ocp

    checkpointer = ocp.PyTreeCheckpointer()
    if JOB == "orbax-save":
        checkpointer.save(PLACE, init_state(0))
        return
    like = {"params": params_like()}
    places = ocp.checkpoint_utils.construct_restore_args(like)
    arguments = ocp.args.PyTreeRestore(like, restore_args=places, partial_restore=True)
    measure(lambda: checkpointer.restore(PLACE, arguments)["params"])


def as_worker() -> None:
    with grug.Worker.start() as worker:
        if JOB == "save":
            state = worker.restore_or_init(partial(init_state, 0))
            for _ in worker.steps():
                worker.finish_step(state)
        else:
            seed = 0 if JOB == "init_only" else 100
            measure(lambda: worker.restore_or_init(partial(init_state, 100))["params"], seed)


if JOB.startswith("orbax"):
    with_orbax()
elif JOB in ("numpy", "like"):
    # As for Orbax, imports are not part of the figures.
    importlib.import_module("grug.reading.onto_devices")
    measure(partial(grug.restore, PLACE, params_like() if JOB == "like" else None, subtree="params"))
else:
    as_worker()
