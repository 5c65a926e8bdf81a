"""The mixture-of-experts layer, as one device runs it inside `shard_map`."""

from typing import NamedTuple

from jax import Array

from grug.config.sections.trainer import ModelConfig
from grug.model.blocks import swiglu
from grug.model.dispatch import capacity, ragged, rounds
from grug.model.parameters import Params
from grug.model.routing import route


class RoutingSums(NamedTuple):
    """One layer's routing statistics, as sums over tokens so that they can be added across devices."""

    counts: Array
    probability: Array
    dropped: Array
    z: Array | None


def mixture(model: ModelConfig, layer: Params, bias: Array, x: Array, mask: Array) -> tuple[Array, RoutingSums]:
    """[tokens, hidden] to the same. Where `mask` is false, a token visits no routed expert and takes no capacity."""

    weights = layer["expert_gate"], layer["expert_up"], layer["expert_down"]
    routes = route(model, x, layer["router"], bias, mask)
    sent = x if model.expert_latent is None else x @ layer["latent_in"]
    if model.capacity_factor is not None:
        y, dropped = capacity.dispatch(sent, routes, weights, model.capacity_factor)
    elif model.dropless_dispatch == "ragged":
        y, dropped = ragged.dispatch(sent, routes, weights)
    else:
        y, dropped = rounds.dispatch(sent, routes, weights)
    y = y.astype(x.dtype)
    if model.expert_latent is not None:
        y = y @ layer["latent_out"]
    if model.shared_experts:
        y += swiglu(x, layer["shared_gate"], layer["shared_up"], layer["shared_down"])
    return y, RoutingSums(routes.counts, routes.probability, dropped, routes.z)
