"""A run of the built-in trainer with one checkpoint, made within the test's own process."""

import jax
import numpy as np
from support.saved_runs import save_and_commit

from grug.checkpoint.catalog import Checkpoint
from grug.rundir.stored_config import open_directory
from grug.train.step import Training


def save_run(resolved, mesh, step=1, router_bias=0.0, scale=1.0):
    """Adds a launch and its checkpoint to `run.dir`, without the optimizer. Returns the weights, which are random."""
    directory, random = open_directory(resolved), np.random.default_rng(step)
    run_id, launch = directory.establish("saved"), max(directory.numbers("launches"), default=0) + 1
    directory.write_launch(launch, {"resolved": resolved.to_json(), "cwd": "/"})
    like = Training(resolved.config, mesh).abstract_inputs()[0]._replace(optimizer=None)
    params = {name: scale * (random.random(each.shape, np.float32) - 0.5) for name, each in like.params.items()}
    state = like._replace(params=params, router_bias=np.full(like.router_bias.shape, router_bias, np.float32))
    state = jax.tree.map(lambda value, each: jax.device_put(value, each.sharding), state, like)
    save_and_commit(directory, Checkpoint(step, launch, run_id, launch=launch), state, staging_bytes=1 << 28)
    return params
