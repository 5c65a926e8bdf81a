"""Causal grouped-query attention with rotary positions."""

import jax
import jax.numpy as jnp
from jax import Array

from grug.config.sections.trainer import ModelConfig
from grug.model.blocks import map_rows, rms_norm
from grug.model.parameters import Params

Rotary = tuple[Array, Array]


def rotary_tables(model: ModelConfig, sequence: int) -> Rotary:
    """Cosines and sines, [sequence, head_dim / 2]. They follow from the input's length, and are never state."""
    frequencies = model.rope_theta ** (-jnp.arange(0, model.head_dim, 2, dtype=jnp.float32) / model.head_dim)
    angles = jnp.outer(jnp.arange(sequence, dtype=jnp.float32), frequencies)
    return jnp.cos(angles), jnp.sin(angles)


def attention(model: ModelConfig, layer: Params, x: Array, mask: Array, rotary: Rotary) -> Array:
    """[batch, sequence, hidden] to the same. No token attends to one where `mask` is false."""
    batch, sequence, _ = x.shape

    def heads(name: str, qk_norm: str) -> Array:
        """[batch * kv_heads, heads that share a KV head, sequence, head_dim]."""
        y = x @ layer[name]
        if qk_norm == "full":
            y = rms_norm(y, layer[f"{name}_norm"], model.norm_epsilon)
        y = y.reshape(batch, sequence, model.kv_heads, -1, model.head_dim)
        if qk_norm == "per_head":
            y = rms_norm(y, layer[f"{name}_norm"], model.norm_epsilon)
        return y.transpose(0, 2, 3, 1, 4).reshape(batch * model.kv_heads, -1, sequence, model.head_dim)

    mixed = map_rows(
        _attend,
        _rotate(heads("query", model.qk_norm), rotary),
        _rotate(heads("key", model.qk_norm), rotary)[:, 0],
        heads("value", "none")[:, 0],
        jnp.repeat(mask, model.kv_heads, axis=0),
        scratch_per_row=model.heads // model.kv_heads * sequence**2,
    )
    mixed = mixed.reshape(batch, model.heads, sequence, model.head_dim).transpose(0, 2, 1, 3)
    return mixed.reshape(batch, sequence, -1) @ layer["attention_out"]


def _rotate(x: Array, rotary: Rotary) -> Array:
    # Channel i pairs with channel i + head_dim / 2, as in the published Mixtral, Qwen3 and OLMoE weights.
    cos, sin = rotary
    first, second = jnp.split(x.astype(jnp.float32), 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1).astype(x.dtype)


def _attend(queries: Array, keys: Array, values: Array, mask: Array) -> Array:
    """One KV head of one sequence: queries are [group, sequence, head_dim], keys and values [sequence, head_dim]."""
    sequence, head_dim = keys.shape
    scores = jnp.einsum("gqd,kd->gqk", queries, keys, preferred_element_type=jnp.float32) * head_dim**-0.5
    # A finite floor keeps the row of a padded query, which may see nothing, free of NaN.
    scores = jnp.where(jnp.tri(sequence, dtype=bool) & mask, scores, -1e30)
    return jax.nn.softmax(scores).astype(values.dtype) @ values
