"""As many exchanges of a fixed size as the longest queue needs, so that nothing is dropped.

One exchange sized for the worst case would cost experts / top_k times the memory and work on every step. Here memory
is that of one round, and work follows the router's real skew.
"""

import math

import jax
import jax.numpy as jnp
from jax import Array

from grug.model.blocks import Weights, swiglu
from grug.model.dispatch.exchange import exchange, largest_anywhere, line_up, slots_per_expert
from grug.model.routing import Routes

# Enough headroom for a balanced router to finish in one round.
ROUND_FACTOR = 1.25


def dispatch(x: Array, routes: Routes, weights: Weights) -> tuple[Array, Array]:
    slots = slots_per_expert(routes, ROUND_FACTOR)
    queues = line_up(routes)
    # A round holds collectives, so all devices must agree on whether it runs.
    longest = largest_anywhere(routes.counts)
    nothing = jnp.zeros_like(x, jnp.float32)

    def experts(rows: Array) -> Array:
        return swiglu(rows, *weights)

    @jax.checkpoint
    def serve(first: Array) -> Array:
        return jax.lax.cond(
            first < longest,
            lambda: exchange(x, routes, queues, experts, first, slots),
            lambda: nothing,
        )

    firsts = slots * jnp.arange(math.ceil(len(x) / slots))
    total, _ = jax.lax.scan(lambda total, first: (total + serve(first), None), nothing, firsts)
    return total, jnp.zeros_like(routes.counts[0])
