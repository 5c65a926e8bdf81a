"""One exchange of a fixed size. Choices beyond an expert's capacity are dropped."""

import jax.numpy as jnp
from jax import Array

from grug.model.dispatch.exchange import Experts, exchange, line_up, slots_per_expert
from grug.model.routing import Routes


def dispatch(x: Array, routes: Routes, experts: Experts, capacity_factor: float) -> tuple[Array, Array]:
    slots = slots_per_expert(routes, capacity_factor)
    dropped = jnp.sum(jnp.maximum(routes.counts - slots, 0))
    return exchange(x, routes, line_up(routes), experts, 0, slots), dropped
