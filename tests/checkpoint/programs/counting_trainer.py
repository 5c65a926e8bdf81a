"""A trainer whose loss is read from its weights, and equals the step only if every resume restored them.

It goes no further than the step in the file that it is given. WORKERS_ENDPOINT sends the workers alone to another S3
server, and LIMIT_FILE_SIZE="rank R at step N" makes that one write fail.
"""

import os
import resource
import sys
import time
from pathlib import Path

import jax
import jax.numpy as jnp

import grug

allowed = Path(sys.argv[1])
if endpoint := os.environ.get("WORKERS_ENDPOINT"):
    os.environ["AWS_ENDPOINT_URL"] = endpoint

with grug.Worker.start() as worker:
    sharding = jax.NamedSharding(worker.mesh, jax.P("expert"))
    weights = worker.restore_or_init(lambda: jnp.zeros(2**16, device=sharding))
    print("rank", worker.rank, "is training", flush=True)
    for step in worker.steps():
        while step > int(allowed.read_text()):
            time.sleep(0.01)
        weights += 1
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        if limited := os.environ.get("LIMIT_FILE_SIZE") == f"rank {worker.rank} at step {step}":
            worker.wait_for_save()
            resource.setrlimit(resource.RLIMIT_FSIZE, (1024, limits[1]))
        worker.finish_step(weights, loss=weights.addressable_data(0).min())
        if limited:
            worker.wait_for_save()
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
