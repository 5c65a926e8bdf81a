"""JAX's Splash attention, a Pallas kernel for TPUs."""

import math

import jax
import jax.numpy as jnp
from jax import Array

# As in MaxText's base config.
BLOCK = 512
_BLOCK_NAMES = ("block_q", "block_kv", "block_q_dkv", "block_kv_dkv", "block_q_dq", "block_kv_dq")


def attend(queries: Array, keys: Array, values: Array, documents: Array | None) -> Array:
    # Importing Pallas would add to every start on other hardware.
    from jax.experimental.pallas.ops.tpu import splash_attention as splash

    _, sequence, heads, head_dim = queries.shape
    sizes = splash.BlockSizes(**dict.fromkeys(_BLOCK_NAMES, math.gcd(sequence, BLOCK)))  # type: ignore[arg-type]
    mask = splash.MultiHeadMask([splash.CausalMask((sequence, sequence))] * heads)
    kernel = splash.make_splash_mha_single_device(mask, block_sizes=sizes)
    segments = None if documents is None else splash.SegmentIds(documents, documents)
    # The kernel does not scale the scores.
    queries = (queries.astype(jnp.float32) * head_dim**-0.5).astype(queries.dtype)
    return jax.vmap(kernel)(*(each.swapaxes(1, 2) for each in (queries, keys, values)), segments).swapaxes(1, 2)
