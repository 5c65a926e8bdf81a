"""Which experts each token visits, and the two ways of keeping their load even."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from grug.config.sections.trainer import ModelConfig


class Routes(NamedTuple):
    """The choices of one device's tokens in one layer."""

    experts: Array
    """[tokens, top_k]. Padding names the expert one past the last, which no device holds."""
    weights: Array
    """[tokens, top_k]."""
    counts: Array
    """[experts]: how many tokens chose each."""
    probability: Array
    """[experts]: the router's probability for each, summed over tokens."""
    z: Array | None = None
    """The squared log-sum-exp of the router's logits, summed over tokens, if the model has a loss on it."""


def route(model: ModelConfig, x: Array, router: Array, bias: Array, mask: Array) -> Routes:
    """Routes [tokens, hidden]. The bias changes which experts are chosen, and not their weights."""
    # Rounding flips near ties between experts, so the router always works in full float32.
    logits = jnp.matmul(x.astype(jnp.float32), router, precision="highest")
    probabilities = jax.nn.softmax(logits)
    _, experts = jax.lax.top_k(jax.lax.stop_gradient(probabilities + bias), model.top_k)
    experts = jnp.where(mask[:, None], experts, model.experts)
    chosen = experts[:, :, None] == jnp.arange(model.experts)
    weights = jnp.sum(jnp.where(chosen, probabilities[:, None, :], 0), axis=-1)
    if model.renormalize_top_k:
        weights /= jnp.maximum(jnp.sum(weights, axis=-1, keepdims=True), 1e-9)
    return Routes(
        experts=experts,
        weights=weights,
        counts=jnp.sum(chosen, axis=(0, 1)),
        probability=jnp.sum(jnp.where(mask[:, None], probabilities, 0), axis=0),
        z=jnp.sum(jax.nn.logsumexp(logits, axis=-1) ** 2, where=mask) if model.router_z_loss else None,
    )


def imbalance(load: Array, probability: Array) -> Array:
    """The Switch Transformer's auxiliary loss, 1 when even. Both inputs are [layers, experts], with rows of sum 1."""
    return load.shape[-1] * jnp.mean(jnp.sum(load * probability, axis=-1))


def nudge_bias(bias: Array, load: Array, rate: float) -> Array:
    """Raises the bias of experts with less than an even share and lowers the rest, as in DeepSeek-V3."""
    return bias + rate * jnp.sign(jnp.mean(load, axis=-1, keepdims=True) - load)
