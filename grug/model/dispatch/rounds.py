"""As many exchanges of a fixed size as the longest queue needs, so that nothing is dropped.

One exchange sized for the worst case would cost experts / top_k times the memory and work on every step. Here memory
is that of one round, and work follows the router's real skew.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from grug.model.blocks import Weights, swiglu
from grug.model.dispatch.exchange import Queues, exchange, largest_anywhere, line_up, slots_per_expert
from grug.model.routing import Routes

# Enough headroom for a balanced router to finish in one round.
ROUND_FACTOR = 1.25


def dispatch(x: Array, routes: Routes, weights: Weights) -> tuple[Array, Array]:
    slots = slots_per_expert(routes, ROUND_FACTOR)
    # A round holds collectives, so all devices must agree on how many run.
    rounds = -(-largest_anywhere(routes.counts) // slots)
    # Only the weights of the routes have a gradient.
    choices = routes._replace(weights=None, probability=None, z=None)  # type: ignore[arg-type]
    total = _in_rounds(slots, (x, routes.weights, weights), choices, line_up(routes), rounds)
    return total, jnp.zeros_like(routes.counts[0])


_Inputs = tuple[Array, Array, Weights]
"""The tokens, the weights of their choices, and the experts' weights."""


def _serve(slots: int, index: Array, choices: Routes, queues: Queues, inputs: _Inputs) -> Array:
    x, shares, weights = inputs
    return exchange(
        x, choices._replace(weights=shares), queues, lambda rows: swiglu(rows, *weights), index * slots, slots
    )


# JAX cannot differentiate a loop whose length depends on the data, and a loop of the worst case's length would add
# a gradient of zeros to every weight in each idle round.
@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _in_rounds(slots: int, inputs: _Inputs, choices: Routes, queues: Queues, rounds: Array) -> Array:
    def add(index: Array, total: Array) -> Array:
        return total + _serve(slots, index, choices, queues, inputs)

    return jax.lax.fori_loop(0, rounds, add, jnp.zeros_like(inputs[0], jnp.float32))


_Saved = tuple[_Inputs, Routes, Queues, Array]


def _forward(slots: int, *arguments: *_Saved) -> tuple[Array, _Saved]:
    return _in_rounds(slots, *arguments), arguments


def _backward(slots: int, saved: _Saved, grad: Array) -> tuple[_Inputs, None, None, None]:
    inputs, choices, queues, rounds = saved

    def add(done: Array, grads: _Inputs) -> _Inputs:
        _, pull_back = jax.vjp(partial(_serve, slots, rounds - 1 - done, choices, queues), inputs)
        return jax.tree.map(jnp.add, grads, *pull_back(grad))

    return jax.lax.fori_loop(0, rounds, add, jax.tree.map(jnp.zeros_like, inputs)), None, None, None


_in_rounds.defvjp(_forward, _backward)
