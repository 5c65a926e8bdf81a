"""Causal grouped-query attention with rotary positions."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from grug.config.sections.trainer import ModelConfig
from grug.model.blocks import rms_norm
from grug.model.kernels import cudnn, plain, splash
from grug.model.parameters import Params
from grug.shapes import Kernel


class Positions(NamedTuple):
    """Where the tokens stand. It follows from the input, and is never state."""

    cos: Array
    """[sequence, 1, head_dim / 2], as is `sin`."""
    sin: Array
    mask: Array
    """[batch, sequence]. False on padding."""
    documents: Array | None
    """[batch, sequence]: the number of each token's document. None lets attention cross their ends."""


def positions_of(model: ModelConfig, tokens: Array, mask: Array, end_token: int | None) -> Positions:
    frequencies = model.rope_theta ** (-jnp.arange(0, model.head_dim, 2, dtype=jnp.float32) / model.head_dim)
    angles = jnp.outer(jnp.arange(tokens.shape[1], dtype=jnp.float32), frequencies)[:, None]
    # An end token belongs to the document that it ends. Rotary positions are relative, so they need no reset.
    documents = None if end_token is None else jnp.cumsum(tokens == end_token, axis=1) - (tokens == end_token)
    return Positions(jnp.cos(angles), jnp.sin(angles), mask, documents)


def attention(model: ModelConfig, kernel: Kernel, layer: Params, x: Array, positions: Positions) -> Array:
    """[batch, sequence, hidden] to the same."""
    batch, sequence, _ = x.shape

    def heads(name: str, qk_norm: str) -> Array:
        y = x @ layer[name]
        if qk_norm == "full":
            y = rms_norm(y, layer[f"{name}_norm"], model.norm_epsilon)
        y = y.reshape(batch, sequence, -1, model.head_dim)
        return rms_norm(y, layer[f"{name}_norm"], model.norm_epsilon) if qk_norm == "per_head" else y

    queries, keys = (_rotate(heads(name, model.qk_norm), positions) for name in ("query", "key"))
    inputs = queries, keys, heads("value", "none"), positions.documents
    if kernel == "plain":
        mixed = plain.attend(*inputs, positions.mask)
    else:
        mixed = (cudnn if kernel == "cudnn" else splash).attend(*inputs)
    return mixed.reshape(batch, sequence, -1) @ layer["attention_out"]


def _rotate(x: Array, positions: Positions) -> Array:
    # Channel i pairs with channel i + head_dim / 2, as in the published Mixtral, Qwen3 and OLMoE weights.
    cos, sin = positions.cos, positions.sin
    first, second = jnp.split(x.astype(jnp.float32), 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1).astype(x.dtype)
