"""A worker that times `finish_step` between steps of 100 ms, with a state of 300 arrays and no save due."""

import json
import statistics
import sys
import time
from pathlib import Path

import jax
import jax.numpy as jnp

import grug

with grug.Worker.start() as worker:
    sharding = jax.NamedSharding(worker.mesh, jax.P("expert"))
    state = worker.restore_or_init(lambda: {f"leaf{n}": jnp.ones(64, device=sharding) for n in range(300)})
    train_step = jax.jit(lambda state: ({name: x + 1 for name, x in state.items()}, state["leaf0"].sum()))
    seconds = []
    for _ in worker.steps():
        state, loss = jax.block_until_ready(train_step(state))
        time.sleep(0.1)
        began = time.perf_counter()
        worker.finish_step(state, loss=loss)
        seconds.append(time.perf_counter() - began)
    Path(sys.argv[1], f"{worker.rank}.json").write_text(json.dumps(statistics.median(seconds)))
