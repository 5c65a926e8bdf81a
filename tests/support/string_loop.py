"""A small real training loop, which a test steers with code of its own.

Each argument is `POINT:CODE`. The code runs at that point, with `worker`, `rank`, `step`, `state` and the helpers here.
The points are `start`; `before`, `computed` and `after` in each step; `end`; and `teardown`, after the `with` block.
"""

# ruff: noqa: E402
import gc
import os
import sys
import time

# Collections during the imports and at exit would be a quarter of each launch.
gc.disable()

import jax
import jax.numpy as jnp
import numpy as np

from grug import Worker

gc.freeze()
gc.enable()

# Compiling would otherwise be a third of each launch.
QUICKLY = "--xla_cpu_use_fusion_emitters=false --xla_backend_optimization_level=0"
os.environ["XLA_FLAGS"] = f"{QUICKLY} {os.environ.get('XLA_FLAGS', '')}"


def at(point):
    for argument in sys.argv[1:]:
        if argument.startswith(f"{point}:"):
            exec(argument.partition(":")[2], globals())


def until(name):
    while not os.path.exists(name):
        time.sleep(0.02)


def once(name):
    """True the first time in any attempt."""
    try:
        open(name, "x").close()
        return True
    except FileExistsError:
        return False


def pace(name="go"):
    """Keep the run slow and unfinished until the file exists."""
    if not os.path.exists(name):
        time.sleep(0.02)
        if step == worker.config.run.steps:
            until(name)


def init_state():
    weights = jnp.linspace(0, 1, 64, device=jax.NamedSharding(worker.mesh, jax.P("expert")))
    return {"weights": weights, "momentum": jnp.zeros_like(weights), "key": jax.random.key(0), "seen": 0}


@jax.jit(donate_argnums=0)
def train_step(state, target):
    key, noise = jax.random.split(state["key"])
    error = state["weights"] - target + 0.1 * jax.random.normal(noise, (64,))
    momentum = 0.9 * state["momentum"] + error
    state = {"weights": state["weights"] - 0.05 * momentum, "momentum": momentum, "key": key, "seen": state["seen"] + 1}
    return state, jnp.mean(error**2)


with Worker.start() as worker:
    rank, step, stop = worker.rank, 0, False
    loader = np.random.default_rng(7)
    bits = loader.bit_generator
    worker.track("loader", lambda: bits.state, lambda state: setattr(bits, "state", state), skip=loader.normal)
    at("start")
    state = worker.restore_or_init(init_state)
    for step in worker.steps():  # noqa: B007
        target = loader.normal()
        at("before")
        state, loss = train_step(state, target)
        at("computed")
        worker.finish_step(state, loss=loss, target=target)
        at("after")
        if stop:
            break
    at("end")
at("teardown")
gc.freeze()
