"""Trains a state of 384 MiB in place."""

import jax
import jax.numpy as jnp

import grug

with grug.Worker.start() as worker:
    sharding = jax.NamedSharding(worker.mesh, jax.P("expert"))
    state = worker.restore_or_init(lambda: [jnp.ones(2**24, device=sharding) for _ in range(6)])
    step_function = jax.jit(lambda state: [leaf + 1 for leaf in state], donate_argnums=0)
    for _ in worker.steps():
        state = step_function(state)
        worker.finish_step(state)
