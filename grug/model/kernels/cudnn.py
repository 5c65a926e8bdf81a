"""cuDNN's flash attention, for NVIDIA GPUs."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from grug.shapes import KERNEL_TILE, MASKED_QUERIES

_fused = partial(jax.nn.dot_product_attention, implementation="cudnn")


def attend(queries: Array, keys: Array, values: Array, documents: Array | None) -> Array:
    if documents is None:
        return _fused(queries, keys, values, is_causal=True)
    # cuDNN's packed layout needs a bound on the number of documents, and no A100 has it. So it gets a mask, which
    # all heads share, for a bounded number of queries at a time.
    sequence = documents.shape[1]
    if sequence <= MASKED_QUERIES:
        return _fused(queries, keys, values, mask=_same(documents, documents), is_causal=True)
    length = max(size for size in range(KERNEL_TILE, MASKED_QUERIES + 1, KERNEL_TILE) if sequence % size == 0)

    @jax.checkpoint
    def from_position(first: Array) -> Array:
        own, own_documents = (jax.lax.dynamic_slice_in_dim(each, first, length, 1) for each in (queries, documents))
        earlier = first + jnp.arange(length)[:, None] >= jnp.arange(sequence)
        return _fused(own, keys, values, mask=_same(own_documents, documents) & earlier)

    return jax.lax.map(from_position, jnp.arange(0, sequence, length)).swapaxes(0, 1).reshape(queries.shape)


def _same(of_queries: Array, of_keys: Array) -> Array:
    """[batch, 1, queries, keys]."""
    return of_queries[:, None, :, None] == of_keys[:, None, None, :]
