"""One of two JAX processes: restores the checkpoint `one`, saves it as `two`, and prints the bytes that it wrote."""

import sys

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from grug.checkpoint.arrays.reader import restore
from grug.checkpoint.arrays.writer import Writer
from grug.storage import open_store

store, port, process = open_store(sys.argv[1]), sys.argv[2], int(sys.argv[3])
address = f"127.0.0.1:{port}"
jax.distributed.initialize(address, 2, process, coordinator_bind_address=address, cluster_detection_method="deactivate")
mesh = Mesh(np.array(jax.devices()).reshape(2, 2), ("x", "y"))
values = np.arange(2048 * 1024, dtype=np.float32).reshape(2048, 1024)
specs = {"sharded": P("x", "y"), "replicated": P(), "partly": P(None, "y")}
like = {
    name: jax.ShapeDtypeStruct(values.shape, values.dtype, sharding=NamedSharding(mesh, spec))
    for name, spec in specs.items()
}
like["rng"] = jax.ShapeDtypeStruct((), jax.random.key(0).dtype, sharding=NamedSharding(mesh, P()))
like["weak"] = jax.ShapeDtypeStruct((), np.int32, sharding=NamedSharding(mesh, P()))
like["local"] = jax.ShapeDtypeStruct((3,), np.int32)
state = restore(store, "one", like, staging_bytes=1 << 22)
assert state["weak"].weak_type
for name in specs:
    for shard in state[name].addressable_shards:
        np.testing.assert_array_equal(shard.data, values[shard.index])
# The ranks are deliberately not JAX's process numbers.
writer = Writer(store, rank=1 - process, world_size=2, staging_bytes=1 << 23)
writer.save("two", state, extra=None, on_done=lambda receipt: print(receipt.bytes))
writer.wait()
