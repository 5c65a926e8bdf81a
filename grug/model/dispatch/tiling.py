"""Runs experts on rows that are sorted by expert, with ordinary products of one tile by one expert's weights.

On GPUs, XLA computes `ragged_dot` by multiplying every row with every expert, and holds all those products at once.
The loop here has a fixed length, since one that depends on the data would make the host wait for the device.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from grug.model.blocks import Weights, swiglu

# The loop does 1 + 1 / this times the work of the rows alone. More would make each product too small for a GPU.
TILES_PER_EXPERT = 4


class Tile(NamedTuple):
    expert: Array
    start: Array
    """Its first row. The last tiles are moved back, so that they lie within the rows."""
    is_own: Array
    """[tile, 1]: the rows that are the expert's, and in no earlier tile."""


def _tiles(length: int, group_sizes: Array) -> Tile:
    """All of them, along a leading axis. Those beyond the last expert's own no row."""
    experts = len(group_sizes)
    size = -(-length // (experts * TILES_PER_EXPERT))
    counts, ends = -(-group_sizes // size), jnp.cumsum(group_sizes)
    index = jnp.arange(length // size + experts)
    expert = jnp.minimum(jnp.sum(index[:, None] >= jnp.cumsum(counts), axis=1), experts - 1)
    first = (ends - group_sizes)[expert] + size * (index - (jnp.cumsum(counts) - counts)[expert])
    start = jnp.minimum(first, length - size)
    rows = start[:, None] + jnp.arange(size)
    return Tile(expert, start, ((rows >= first[:, None]) & (rows < ends[expert, None]))[:, :, None])


def _read(rows: Array, tile: Tile) -> Array:
    return jnp.where(tile.is_own, jax.lax.dynamic_slice_in_dim(rows, tile.start, len(tile.is_own)), 0)


def _write(rows: Array, tile: Tile, values: Array) -> Array:
    others = jax.lax.dynamic_slice_in_dim(rows, tile.start, len(tile.is_own))
    return jax.lax.dynamic_update_slice_in_dim(rows, jnp.where(tile.is_own, values, others), tile.start, axis=0)


# JAX's own gradient would keep a copy of an expert's weights for each tile.
@jax.custom_vjp
def tiled_swiglu(rows: Array, weights: Weights, group_sizes: Array) -> Array:
    """`rows` is [rows, width]. Those past the last group give zeros."""

    def visit(results: Array, tile: Tile) -> tuple[Array, None]:
        return _write(results, tile, swiglu(_read(rows, tile), *(each[tile.expert] for each in weights))), None

    return jax.lax.scan(visit, jnp.zeros_like(rows), _tiles(len(rows), group_sizes))[0]


_Saved = tuple[Array, Weights, Array]


def _forward(*arguments: *_Saved) -> tuple[Array, _Saved]:
    return tiled_swiglu(*arguments), arguments


def _backward(saved: _Saved, grad: Array) -> tuple[Array, Weights, None]:
    rows, weights, group_sizes = saved

    def visit(grads: tuple[Array, Weights], tile: Tile) -> tuple[tuple[Array, Weights], None]:
        _, pull_back = jax.vjp(swiglu, _read(rows, tile), *(each[tile.expert] for each in weights))
        of_rows, *of_weights = pull_back(_read(grad, tile))
        summed = jax.tree.map(partial(_add_at, tile.expert), grads[1], tuple(of_weights))
        return (_write(grads[0], tile, of_rows), summed), None

    zeros = jax.tree.map(jnp.zeros_like, (rows, weights))
    (of_rows, of_weights), _ = jax.lax.scan(visit, zeros, _tiles(len(rows), group_sizes))
    return of_rows, of_weights, None


def _add_at(expert: Array, total: Array, part: Array) -> Array:
    return jax.lax.dynamic_update_index_in_dim(total, total[expert] + part, expert, axis=0)


tiled_swiglu.defvjp(_forward, _backward)
