"""One of two JAX processes: reads `params` of each checkpoint, and prints the bytes that it took from storage."""

import json
import sys

import jax
import numpy as np
import psutil

from grug.checkpoint.foreign.opening import open_source
from grug.config.schema import LaunchConfig
from grug.storage.objects import ObjectStore

address, process, *urls = sys.argv[1:]
jax.distributed.initialize(
    address, 2, int(process), coordinator_bind_address=address, cluster_detection_method="deactivate"
)
mesh = jax.sharding.Mesh(jax.devices(), ("x",))
values = np.random.default_rng(0).integers(1 << 32, size=(1024, 1024), dtype=np.uint32)
wanted = {"params": jax.ShapeDtypeStruct(values.shape, values.dtype, sharding=jax.NamedSharding(mesh, jax.P("x")))}
fetched = []


def counted(read):
    def count(*arguments):
        data = read(*arguments)
        fetched.append(len(data or b""))
        return data

    return count


def bytes_from(url):
    """The kernel counts what a process reads from files, but not what it receives from sockets."""
    return sum(fetched) if "://" in url else psutil.Process().io_counters().read_chars


ObjectStore.read, ObjectStore.read_range = counted(ObjectStore.read), counted(ObjectStore.read_range)
taken = []
for url in [urls[0], *urls]:  # The first round does the imports.
    before = bytes_from(url)
    params = open_source("orbax", url, LaunchConfig()).read(wanted)["params"]
    taken.append(bytes_from(url) - before)
    for shard in params.addressable_shards:
        np.testing.assert_array_equal(shard.data, values[shard.index])
print(json.dumps(taken[1:]))
