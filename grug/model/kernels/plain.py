"""Attention in ordinary XLA, a few heads or a few queries at a time when its scores are large."""

import jax
import jax.numpy as jnp
from jax import Array

from grug.model import blocks


def attend(queries: Array, keys: Array, values: Array, documents: Array | None, mask: Array) -> Array:
    """No token attends to one where `mask` is false."""
    batch, sequence, kv_heads, head_dim = keys.shape
    group = queries.shape[2] // kv_heads

    def by_kv_head(x: Array) -> Array:
        """[batch * kv_heads, heads that share a KV head, sequence, head_dim]."""
        x = x.reshape(batch, sequence, kv_heads, -1, head_dim)
        return x.transpose(0, 2, 3, 1, 4).reshape(batch * kv_heads, -1, sequence, head_dim)

    mixed = blocks.map_rows(
        _one_kv_head,
        by_kv_head(queries),
        by_kv_head(keys)[:, 0],
        by_kv_head(values)[:, 0],
        *(jnp.repeat(each, kv_heads, axis=0) for each in (mask, documents) if each is not None),
        scratch_per_row=group * sequence**2,
    )
    return mixed.reshape(batch, -1, sequence, head_dim).transpose(0, 2, 1, 3)


def _one_kv_head(queries: Array, keys: Array, values: Array, mask: Array, documents: Array | None = None) -> Array:
    """Queries are [group, sequence, head_dim], keys and values [sequence, head_dim]."""
    group, sequence, head_dim = queries.shape
    positions = jnp.arange(sequence)

    def mix(queries: Array, places: Array) -> Array:
        visible = (places[:, None] >= positions) & mask
        if documents is not None:
            visible &= documents[places, None] == documents
        scores = jnp.einsum("gqd,kd->gqk", queries, keys, preferred_element_type=jnp.float32) * head_dim**-0.5
        # A finite floor keeps the row of a padded query, which may see nothing, free of NaN.
        return jax.nn.softmax(jnp.where(visible, scores, -1e30)).astype(values.dtype) @ values

    if group * sequence**2 <= blocks.MAX_SCRATCH_ELEMENTS:
        return mix(queries, positions)

    def of_position(query: Array, place: Array) -> Array:
        return mix(query[:, None], place[None])[:, 0]

    return blocks.map_rows(of_position, queries.swapaxes(0, 1), positions, scratch_per_row=group * sequence).swapaxes(
        0, 1
    )
