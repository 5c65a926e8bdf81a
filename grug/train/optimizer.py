"""AdamW, with a state whose structure does not depend on any setting, so that each can change on a resume."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from grug.config.sections.trainer import OptimizerConfig, TrainerConfig
from grug.model.parameters import Params
from grug.offload.pieces import update_in_pieces
from grug.shapes import weights

Updated = tuple[Params, optax.ScaleByAdamState]


def learning_rate(config: OptimizerConfig, update: Array | int) -> Array:
    """The rate of the `update`-th update, counted from 1."""
    rate = config.learning_rate * jnp.minimum(1.0, update / max(config.warmup_steps, 1))
    if config.decay_until_step is None:
        return rate
    first = config.warmup_steps if config.decay_from_step is None else config.decay_from_step
    length, share = config.decay_until_step - first, config.final_rate_share
    if config.decay_shape == "linear":
        decay = optax.linear_schedule(1.0, share, length)
    else:
        decay = optax.cosine_decay_schedule(1.0, length, share)
    return rate * decay(jnp.maximum(update - first, 0))


def initial_moments(params: Params) -> optax.ScaleByAdamState:
    return optax.scale_by_adam().init(params)


def apply_gradients(
    trainer: TrainerConfig, params: Params, moments: optax.ScaleByAdamState, grads: Params, shardings: Any = None
) -> tuple[Params, optax.ScaleByAdamState, dict[str, Array]]:
    """The new weights and moments, and this update's metrics. State in host memory needs the weights' `shardings`."""
    config = trainer.optimizer
    norm = optax.tree.norm(grads)
    scale = 1.0 if config.clip_norm is None else config.clip_norm / jnp.maximum(norm, config.clip_norm)
    rate = learning_rate(config, optax.safe_increment(moments.count))
    decays = {name: 0 if weight.std is None else config.weight_decay for name, weight in weights(trainer.model).items()}

    def adamw(state: Updated, grads: Params) -> Updated:
        params, moments = state
        grads = optax.tree.scale(scale, grads)
        directions, moments = optax.scale_by_adam(config.beta1, config.beta2).update(grads, moments)
        params = jax.tree.map_with_path(
            lambda path, value, direction: value - rate * (direction + decays[path[0].key] * value), params, directions
        )
        return params, moments

    params, moments = update_in_pieces(adamw, (params, moments), grads, shardings)
    return params, moments, {"grad_norm": norm, "learning_rate": rate}
