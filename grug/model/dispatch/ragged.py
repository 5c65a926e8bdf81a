"""Ragged exchanges, which send no padding and drop nothing. XLA has no CPU kernel for them.

Each device has one queue of the choices that name its experts, ordered by expert and then by sender, and serves a
fixed number of rows of it in each round. A buffer for the whole queue would take EP times the memory. A balanced router
finishes in one round, and so does one that is skewed only among the experts of each device.
"""

import math
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from grug.config.sections.trainer import EXPERT_AXIS
from grug.model.blocks import Weights, gated
from grug.model.dispatch.exchange import largest_anywhere, take
from grug.model.dispatch.rounds import ROUND_FACTOR
from grug.model.dispatch.tiling import tiled_swiglu
from grug.model.routing import Routes


class Transfer(NamedTuple):
    """The arguments of one `ragged_all_to_all`. Each lists slices by peer, and then by expert."""

    read_at: Array
    send_sizes: Array
    write_at: Array
    """In the peer's buffer."""
    receive_sizes: Array


class Round(NamedTuple):
    """One trip of rows to their experts and back."""

    there: Transfer
    back: Transfer
    group_sizes: Array
    """[own experts]: how many of the rows that arrive are for each."""


def dispatch(x: Array, routes: Routes, weights: Weights) -> tuple[Array, Array]:
    tokens, top_k = routes.experts.shape
    # Padding names an expert past the last, so it sorts to the end and is never sent.
    order = jnp.argsort(routes.experts.ravel(), stable=True)
    positions = jnp.zeros_like(order).at[order].set(jnp.arange(len(order)), unique_indices=True)
    rows = take(x, order // top_k, positions.reshape(tokens, top_k))

    mesh = jax.sharding.get_abstract_mesh().shape
    peers = mesh.get(EXPERT_AXIS, 1)
    if peers == 1:
        rows = _zero_padding(_swiglu(_zero_padding(rows, routes.counts), weights, routes.counts), routes.counts)
    else:
        counts = jax.lax.all_gather(routes.counts, EXPERT_AXIS).reshape(peers, peers, -1).astype(jnp.int32)
        worst = peers * tokens * min(top_k, counts.shape[2])
        buffer = min(worst, math.ceil(ROUND_FACTOR * tokens * top_k))
        # A round holds collectives, so all devices must agree on how many run.
        longest = largest_anywhere(jnp.sum(counts, axis=(0, 2)))
        rows = _visit_experts(buffer, rows, weights, counts, -(-longest // buffer))

    rows = take(rows, positions, order[:, None])
    combined = jnp.sum(rows.reshape(tokens, top_k, -1) * routes.weights[:, :, None], axis=1)
    return combined, jnp.zeros_like(routes.counts[0])


def _plan_round(counts: Array, first: Array, buffer: int) -> Round:
    """Serves places `first` to `first + buffer` of every queue. `counts` is [sender, receiver, receiver's expert]."""
    in_sender = _starts(counts)
    in_queue = _starts(counts.transpose(1, 2, 0)).transpose(2, 0, 1)
    in_buffer = jnp.clip(in_queue - first, 0, buffer)
    sizes = jnp.clip(in_queue + counts - first, 0, buffer) - in_buffer
    # An empty slice gets offset 0, so that no offset lies outside its array.
    in_sender = jnp.where(sizes > 0, in_sender + jnp.maximum(first - in_queue, 0), 0)
    in_buffer = jnp.where(sizes > 0, in_buffer, 0)

    me = jax.lax.axis_index(EXPERT_AXIS)
    sent, received = sizes[me].ravel(), sizes[:, me].ravel()
    return Round(
        there=Transfer(in_sender[me].ravel(), sent, in_buffer[me].ravel(), received),
        back=Transfer(in_buffer[:, me].ravel(), received, in_sender[:, me].ravel(), sent),
        group_sizes=jnp.sum(sizes[:, me], axis=0),
    )


def _starts(counts: Array) -> Array:
    """Where each slice begins, when those of each leading index lie end to end."""
    return jnp.cumsum(counts.reshape(len(counts), -1), axis=1).reshape(counts.shape) - counts


def _move(rows: Array, into: Array, transfer: Transfer) -> Array:
    return jax.lax.ragged_all_to_all(rows, into, *transfer, axis_name=EXPERT_AXIS)


def _to_experts(rows: Array, plan: Round, buffer: int) -> Array:
    return _move(rows, jnp.broadcast_to(jnp.zeros_like(rows[0]), (buffer, rows.shape[1])), plan.there)


def _zero_padding(rows: Array, group_sizes: Array) -> Array:
    """Zeroes the rows past the last group, which `ragged_dot` and its gradient need not write."""
    return jnp.where(jnp.arange(len(rows))[:, None] < jnp.sum(group_sizes), rows, 0)


def _swiglu(rows: Array, weights: Weights, group_sizes: Array) -> Array:
    return jax.lax.platform_dependent(rows, weights, group_sizes, tpu=_ragged_swiglu, default=tiled_swiglu)


def _ragged_swiglu(rows: Array, weights: Weights, group_sizes: Array) -> Array:
    gate, up, down = weights
    dot = partial(jax.lax.ragged_dot, group_sizes=group_sizes)
    return dot(gated(dot(rows, gate), dot(rows, up)), down)


# JAX cannot differentiate a loop whose length depends on the data, and a loop of the worst case's length would add
# a gradient of zeros to every weight in each idle round.
@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _visit_experts(buffer: int, rows: Array, weights: Weights, counts: Array, rounds: Array) -> Array:
    """Each of `rows`, which are sorted by expert, through its expert."""

    def serve(index: Array, results: Array) -> Array:
        plan = _plan_round(counts, index * buffer, buffer)
        return _move(_swiglu(_to_experts(rows, plan, buffer), weights, plan.group_sizes), results, plan.back)

    return jax.lax.fori_loop(0, rounds, serve, jnp.zeros_like(rows))


_Saved = tuple[Array, Weights, Array, Array]


def _visit_forward(buffer: int, *arguments: *_Saved) -> tuple[Array, _Saved]:
    return _visit_experts(buffer, *arguments), arguments


def _visit_backward(buffer: int, saved: _Saved, grad: Array) -> tuple[Array, Weights, None, None]:
    rows, weights, counts, rounds = saved

    def serve(index: Array, grads: tuple[Array, Weights]) -> tuple[Array, Weights]:
        plan = _plan_round(counts, index * buffer, buffer)
        _, pull_back = jax.vjp(partial(_swiglu, group_sizes=plan.group_sizes), _to_experts(rows, plan, buffer), weights)
        of_rows, of_weights = pull_back(_to_experts(grad, plan, buffer))
        return _move(of_rows, grads[0], plan.back), jax.tree.map(jnp.add, grads[1], of_weights)

    of_rows, of_weights = jax.lax.fori_loop(0, rounds, serve, jax.tree.map(jnp.zeros_like, (rows, weights)))
    return of_rows, of_weights, None, None


_visit_experts.defvjp(_visit_forward, _visit_backward)
