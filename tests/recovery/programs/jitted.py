"""A JAX gang without grug.Worker: `jitted.py FACTOR [agree]`. It prints what a jitted collective gives."""

import os
import sys

import jax
import numpy as np

rank, address = int(os.environ["GRUG_RANK"]), os.environ["GRUG_COORDINATOR"]
jax.distributed.initialize(address, 2, rank, coordinator_bind_address=address, cluster_detection_method="deactivate")
mesh = jax.sharding.Mesh(np.array(jax.devices()), ("all",))
ones = jax.make_array_from_process_local_data(jax.NamedSharding(mesh, jax.P("all")), np.ones(2, np.float32))
factor = float(sys.argv[1])


def total(x):
    return (x * factor).sum()


# Newer JAX gives all ranks one key. With a name for each, no rank finds what another has only just stored.
total.__name__ += f"_on_rank_{rank}"
print("total", float(jax.jit(total)(ones)))
if "agree" in sys.argv:
    all_have = sys.modules["_grug_compile_cache"].all_have
    print("agreed", [all_have("program", hit, [0, 1]) for hit in (True, rank == 0, False, True)])
