"""Runs experts on the rows of a fixed exchange without computing most of its empty slots.

Each expert's real rows move to the front. An even share of rows is one product for all experts, and the rest is cut
into tiles, of which only those that hold a real row are computed.
"""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from grug.model.blocks import Weights, swiglu
from grug.model.dispatch.exchange import take

TILES = 4
# A smaller tile saves less than the moving of rows costs.
SMALLEST_TILE = 48

Carry = TypeVar("Carry")


def tile_rows(rows: int, capacity_factor: float) -> int | None:
    """None where packing would not pay."""
    tile = int(rows - rows / capacity_factor) // TILES
    return tile if tile >= SMALLEST_TILE else None


def packed_swiglu(rows: Array, sizes: Array, weights: Weights, tile: int) -> Array:
    """`rows` is [experts, senders * slots, width], and the first `sizes[expert, sender]` of those slots are real."""
    (experts, length, width), senders = rows.shape, sizes.shape[1]
    slots, nowhere = length // senders, experts * length
    real = jnp.arange(slots) < sizes[:, :, None]
    starts = length * jnp.arange(experts)[:, None] + jnp.cumsum(sizes, axis=1) - sizes
    place_of_slot = jnp.where(real, starts[:, :, None] + jnp.arange(slots), nowhere).ravel()
    slot_in_place = jnp.full(nowhere, nowhere).at[place_of_slot].set(jnp.arange(nowhere), mode="drop")

    packed = take(rows.reshape(-1, width), slot_in_place, place_of_slot[:, None]).reshape(rows.shape)
    share, rest = jnp.split(packed, [length - TILES * tile], axis=1)
    tiles = -(-jnp.maximum(jnp.sum(sizes, axis=1) - share.shape[1], 0) // tile)
    packed = jnp.concatenate([swiglu(share, *weights), _through_tiles(tile, rest, weights, tiles)], axis=1)
    return take(packed.reshape(-1, width), place_of_slot, slot_in_place[:, None]).reshape(rows.shape)


def _each_tile(tile: int, tiles: Array, visit: Callable[[Array, Array, Carry], Carry], start: Carry) -> Carry:
    """Visits the first `tiles[expert]` tiles of each expert, with that expert and the tile's first row."""
    ends = jnp.cumsum(tiles)

    def one(index: Array, carry: Carry) -> Carry:
        expert = jnp.sum(index >= ends)
        return visit(expert, tile * (index - (ends - tiles)[expert]), carry)

    return jax.lax.fori_loop(0, ends[-1], one, start)


def _read(rows: Array, expert: Array, first: Array, tile: int) -> Array:
    return jax.lax.dynamic_slice_in_dim(rows[expert], first, tile)


def _write(rows: Array, expert: Array, first: Array, values: Array) -> Array:
    return jax.lax.dynamic_update_slice(rows, values[None], (expert, first, 0))


# JAX cannot differentiate a loop whose length depends on the data.
@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _through_tiles(tile: int, rows: Array, weights: Weights, tiles: Array) -> Array:
    def visit(expert: Array, first: Array, results: Array) -> Array:
        own = (each[expert] for each in weights)
        return _write(results, expert, first, swiglu(_read(rows, expert, first, tile), *own))

    return _each_tile(tile, tiles, visit, jnp.zeros_like(rows))


_Saved = tuple[Array, Weights, Array]


def _tiles_forward(tile: int, *arguments: *_Saved) -> tuple[Array, _Saved]:
    return _through_tiles(tile, *arguments), arguments


def _tiles_backward(tile: int, saved: _Saved, grad: Array) -> tuple[Array, Weights, None]:
    rows, weights, tiles = saved

    def visit(expert: Array, first: Array, grads: tuple[Array, Weights]) -> tuple[Array, Weights]:
        _, pull_back = jax.vjp(swiglu, _read(rows, expert, first, tile), *(each[expert] for each in weights))
        of_rows, *of_weights = pull_back(_read(grad, expert, first, tile))
        summed = jax.tree.map(lambda total, part: total.at[expert].add(part), grads[1], tuple(of_weights))
        return _write(grads[0], expert, first, of_rows), summed

    of_rows, of_weights = _each_tile(tile, tiles, visit, jax.tree.map(jnp.zeros_like, (rows, weights)))
    return of_rows, of_weights, None


_through_tiles.defvjp(_tiles_forward, _tiles_backward)
