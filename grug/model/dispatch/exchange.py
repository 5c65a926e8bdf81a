"""One all-to-all to the experts and one back, with a fixed number of slots for each expert."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from grug.config.sections.trainer import EXPERT_AXIS
from grug.model.routing import Routes
from grug.shapes import wide_axes

Experts = Callable[[Array], Array]
"""Applies a device's own experts to [its experts, rows, width]."""


class Queues(NamedTuple):
    """A device's choices, lined up for each expert in token order, so that no token displaces an earlier one."""

    order: Array
    """[tokens * top_k]: flat indices of the choices, sorted by expert."""
    starts: Array
    """[experts]: where each expert's queue begins in `order`."""
    places: Array
    """[tokens, top_k]: each choice's place in its queue."""


def slots_per_expert(routes: Routes, factor: float) -> int:
    """`factor` times an even share. A token picks an expert once at most, so more slots than tokens stay empty."""
    tokens, top_k = routes.experts.shape
    return math.ceil(min(tokens, factor * tokens * top_k / len(routes.counts)))


def line_up(routes: Routes) -> Queues:
    order = jnp.argsort(routes.experts.ravel(), stable=True)
    positions = jnp.zeros_like(order).at[order].set(jnp.arange(len(order)), unique_indices=True)
    starts = jnp.cumsum(routes.counts) - routes.counts
    return Queues(order, starts, positions.reshape(routes.experts.shape) - starts.at[routes.experts].get(mode="clip"))


def exchange(x: Array, routes: Routes, queues: Queues, experts: Experts, first: Array | int, slots: int) -> Array:
    """Serves places `first` to `first + slots` of every queue. The other choices add nothing to the result."""
    (tokens, top_k), count = routes.experts.shape, len(routes.counts)

    # An index one past the end stands for an empty slot or an unserved choice, and reads as zeros.
    places = first + jnp.arange(slots)
    queued = queues.order.at[queues.starts[:, None] + places].get(mode="clip")
    choice_in_slot = jnp.where(places < routes.counts[:, None], queued, tokens * top_k).ravel()
    offsets = queues.places - first
    served = (routes.experts < count) & (offsets >= 0) & (offsets < slots)
    slot_of_choice = jnp.where(served, routes.experts * slots + offsets, count * slots)

    rows = take(x, choice_in_slot // top_k, slot_of_choice).reshape(count, slots, -1)
    rows = all_to_all(experts(all_to_all(rows, split=0, join=1)), split=1, join=0)
    rows = take(rows.reshape(count * slots, -1), slot_of_choice.ravel(), choice_in_slot[:, None])
    return jnp.sum(rows.reshape(tokens, top_k, -1) * routes.weights[:, :, None], axis=1)


def all_to_all(rows: Array, split: int, join: int) -> Array:
    if jax.sharding.get_abstract_mesh().shape.get(EXPERT_AXIS, 1) == 1:
        return rows
    return jax.lax.all_to_all(rows, EXPERT_AXIS, split, join, tiled=True)


@jax.custom_vjp
def take(rows: Array, index: Array, readers: Array) -> Array:
    """`rows[index]`, where `readers[i]` lists the places in `index` that name row i.

    Knowing the readers turns the gradient into another gather. JAX's own is a scatter-add, which is slower, and on
    GPUs adds in no fixed order.
    """
    return rows.at[index].get(mode="fill", fill_value=0)


def _take_forward(rows: Array, index: Array, readers: Array) -> tuple[Array, Array]:
    return take(rows, index, readers), readers


def _take_backward(readers: Array, grad: Array) -> tuple[Array, None, None]:
    return jnp.sum(grad.at[readers].get(mode="fill", fill_value=0), axis=1), None, None


take.defvjp(_take_forward, _take_backward)


def largest_anywhere(counts: Array) -> Array:
    """The maximum over every device's `counts`. JAX refuses a collective over no axes, as on one device."""
    axes = wide_axes(jax.sharding.get_abstract_mesh().shape)
    return jax.lax.pmax(jnp.max(counts), axes) if axes else jnp.max(counts)
