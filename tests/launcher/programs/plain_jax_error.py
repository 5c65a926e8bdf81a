"""A JAX gang without grug.Worker. Rank 1 raises, and then blocks in JAX's exit handler waiting for rank 0."""

import os
import time

import jax

rank, address = int(os.environ["GRUG_RANK"]), os.environ["GRUG_COORDINATOR"]
jax.distributed.initialize(address, 2, rank, coordinator_bind_address=address, cluster_detection_method="deactivate")
if rank == 1:
    raise RuntimeError("my own fault")
time.sleep(1000)
