"""Small pieces that attention, the experts and the loss share."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array

Weights = tuple[Array, Array, Array]
"""The gate, up and down matrices of a device's own experts, each with a leading experts axis."""

Result = TypeVar("Result")

# 1 GiB of float32.
MAX_SCRATCH_ELEMENTS = 2**28


def rms_norm(x: Array, gain: Array, epsilon: float) -> Array:
    wide = x.astype(jnp.float32)
    return (wide * jax.lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + epsilon) * gain).astype(x.dtype)


def swiglu(x: Array, gate: Array, up: Array, down: Array) -> Array:
    """[tokens, width] to the same, or [experts, tokens, width] with a leading experts axis on the weights."""
    return gated(x @ gate, x @ up) @ down


@jax.custom_vjp
def gated(gate: Array, up: Array) -> Array:
    """silu(gate) * up. The custom gradient saves only the two inputs, where JAX's would save three more such arrays."""
    return jax.nn.silu(gate) * up


def _gated_forward(gate: Array, up: Array) -> tuple[Array, tuple[Array, Array]]:
    return gated(gate, up), (gate, up)


def _gated_backward(kept: tuple[Array, Array], grad: Array) -> tuple[Array, Array]:
    gate, up = kept
    sigmoid = jax.nn.sigmoid(gate)
    return grad * up * sigmoid * (1 + gate * (1 - sigmoid)), grad * gate * sigmoid


gated.defvjp(_gated_forward, _gated_backward)


def map_rows(function: Callable[..., Result], *arrays: Array, scratch_per_row: int) -> Result:
    """Applies `function` along the leading axis: at once when its scratch is small, and otherwise a piece at a time.

    Attention scores and logits are a step's largest arrays, so the backward pass recomputes each piece.
    """
    rows_at_once = max(1, MAX_SCRATCH_ELEMENTS // scratch_per_row)
    if len(arrays[0]) <= rows_at_once:
        return jax.vmap(function)(*arrays)
    piece = jax.checkpoint(lambda row: function(*row))
    return jax.lax.map(piece, arrays, batch_size=rows_at_once)
