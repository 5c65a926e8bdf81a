"""A JAX gang without grug.Worker: `plain_jax.py [NAME=VALUE ...] [raise]`. It sets those variables itself."""

import atexit
import os
import sys
import time
import urllib.request
from pathlib import Path

import jax
from jax.experimental import multihost_utils


def flush():
    # Long enough to lose a race with the launcher's kill.
    time.sleep(0.5)
    Path("flushed").touch()


os.environ.update(word.split("=", 1) for word in sys.argv[1:] if "=" in word)
rank, address = int(os.environ["GRUG_RANK"]), os.environ["GRUG_COORDINATOR"]
jax.distributed.initialize(address, 2, rank, coordinator_bind_address=address, cluster_detection_method="deactivate")
if "raise" in sys.argv:
    if rank == 1:
        atexit.register(flush)
        raise RuntimeError("my own fault")
    time.sleep(1000)
print("ranks:", multihost_utils.process_allgather(rank).tolist())
print("downloaded:", urllib.request.urlopen(os.environ["DOWNLOAD"]).read().decode())
