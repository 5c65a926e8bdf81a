import jax
import jax.numpy as jnp

import grug

# More than any GPU has, and on a CPU more than a process can address.
ELEMENTS = 2**38 if jax.config.jax_platforms != "cpu" else 2**48

with grug.Worker.start() as worker:
    for _ in worker.steps():
        worker.finish_step(None, loss=jnp.ones((ELEMENTS >> 20, 2**20))[0, 0])
