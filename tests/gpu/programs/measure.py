"""What needs the device in this very process. Prints one JSON object. The arguments are a config and its overrides."""

import json
import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import grug
from grug.checkpoint.arrays import transfer
from grug.checkpoint.arrays.grid import Box
from grug.model.kernels import cudnn, plain
from grug.train.step import Training
from grug.worker.runtime import build_mesh

device = jax.devices()[0]


def step_peak():
    resolved = grug.load(sys.argv[1], sys.argv[2:])
    training = Training(resolved.config, build_mesh(resolved.mesh, [device]))
    batch = jax.tree.map(lambda each: jnp.ones_like(each, device=each.sharding), training.abstract_inputs()[1])
    state = training.init_state()
    for _ in range(2):
        state, _ = jax.block_until_ready(training.step(state, batch))
    return (device.memory_stats() or {}).get("peak_bytes_in_use")


def attention_error(sequence, with_documents):
    """The largest relative error of cuDNN's result and gradients."""
    random = np.random.default_rng(0)
    grad, *inputs = (jnp.asarray(random.normal(size=(1, sequence, n, 128)), jnp.bfloat16) for n in (4, 4, 2, 2))
    documents = np.cumsum(random.random((1, sequence)) < 0.005, axis=1, dtype=np.int32) if with_documents else None

    @partial(jax.jit, static_argnums=0)
    def outcome(attend, *inputs):
        result, pull_back = jax.vjp(partial(attend, documents=documents), *inputs)
        return [each.astype(jnp.float32) for each in (result, *pull_back(grad))]

    pairs = outcome(cudnn.attend, *inputs), outcome(partial(plain.attend, mask=np.ones((1, sequence), bool)), *inputs)
    return max(float(np.linalg.norm(a - b) / np.linalg.norm(b)) for a, b in zip(*pairs, strict=True))


def host_copies(kind):
    """How many a save makes of a part of an array in that memory."""
    values = np.arange(1 << 20, dtype=np.float32)
    array = jax.device_put(values, jax.NamedSharding(build_mesh({"data": 1}, [device]), jax.P(), memory_kind=kind))
    source = array.addressable_shards[0].data
    np.testing.assert_array_equal(transfer.copy_out(source, Box.of((slice(8, 4096),), values.shape)), values[8:4096])
    return transfer.copies_made(source)


found = {"peak": step_peak(), "copies": [host_copies(kind) for kind in ("device", "pinned_host")]}
if device.platform == "cpu":
    cudnn._fused, cudnn.MASKED_QUERIES = jax.nn.dot_product_attention, 128
lengths = (cudnn.MASKED_QUERIES, 2 * cudnn.MASKED_QUERIES)
found["attention"] = [attention_error(lengths[0], False), *(attention_error(length, True) for length in lengths)]
print(json.dumps(found))
