"""A loop that uses a device before `Worker.start()`, as one process may."""

import jax.numpy as jnp

import grug

with open("starts", "a") as starts:
    print("started", file=starts)
weights = jnp.ones(3)
with grug.Worker.start() as worker:
    state = worker.restore_or_init(lambda: weights)
    for _ in worker.steps():
        worker.finish_step(state, loss=1.0)
