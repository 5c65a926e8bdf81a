"""Updates state in host memory, in place, with only a piece of it on the device at a time.

Moving the whole state in and out raises the device's peak, and a `scan` stacks its results in a second host copy.
A loop that writes each piece back into the donated array does neither.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeVar

import jax
from jax import Array
from jax.extend.core import Jaxpr, jaxprs_in_params
from jax.sharding import NamedSharding, PartitionSpec
from jax.tree_util import KeyPath, keystr

from grug.errors import GrugError
from grug.offload.memory import fetch, is_on_host, to_memory_of

# Large enough to run the host link at full speed, and small beside any device's memory.
PIECE_ELEMENTS = 2**22
# A TPU lays out an array's last two axes in tiles, and copies whole tiles to and from the host.
TILES = {1: (1024,), 2: (8, 128)}
REDUCTIONS = ("reduce_sum", "reduce_max", "reduce_min", "reduce_prod", "reduce_and", "reduce_or", "dot_general")

State = TypeVar("State")
Leaves = dict[KeyPath, Array]


def update_in_pieces(update: Callable[[State, Any], State], state: State, grads: Any, shardings: Any) -> State:
    """Under `jax.jit`, gives `update(state, grads)`, and leaves each array of `state` in the memory that it is in.

    `state` holds scalars and trees like `grads`, as `(params, optax_state)` does; donate it. `shardings` has the
    `NamedSharding` of each gradient. `update` must be elementwise: it gets a slice of one weight at a time, with None
    for the other weights. So clip by the global norm first.
    """
    held, structure = jax.tree.flatten_with_path(state)
    leaves: Leaves = dict(held)
    if not any(map(is_on_host, leaves.values())):
        return update(state, grads)
    gradients: Leaves = dict(jax.tree.leaves_with_path(grads))
    placed = dict(jax.tree.leaves_with_path(shardings))
    groups = _group_by_weight(leaves, gradients)
    scalars = {path: fetch(leaves[path]) for path in groups.pop(None, [])}

    def apply(weight: KeyPath | None, scalars: Leaves, pieces: Leaves, grad: Array | None) -> Leaves:
        given = scalars | pieces
        try:
            result = update(
                jax.tree.unflatten(structure, [given.get(path) for path in leaves]),
                jax.tree.map_with_path(lambda path, _: grad if path == weight else None, grads),
            )
        except (TypeError, ValueError) as error:
            error.add_note(
                "grug.update_in_pieces calls update with None for all weights but one. Use jax.tree.map, which skips "
                "them, and give optax its masks and labels as a tree, not as a function."
            )
            raise
        return _require_same_types(given, dict(jax.tree.leaves_with_path(result)))

    updated: Leaves = {}
    for weight, paths in groups.items():
        assert weight is not None
        if not isinstance(sharding := placed.get(weight), NamedSharding):
            raise GrugError(
                f"grug.update_in_pieces: shardings{keystr(weight)} is not a NamedSharding. "
                "Pass a tree like grads that has one for each gradient."
            )
        one_weight = partial(_update_shard, partial(apply, weight), list(scalars), paths)
        # Each device slices its own shard. A slice of the global array would be gathered from the others.
        results = jax.shard_map(
            one_weight,
            mesh=sharding.mesh,
            in_specs=(PartitionSpec(), sharding.spec, sharding.spec),
            out_specs=sharding.spec,
            check_vma=False,
        )(list(scalars.values()), [leaves[path] for path in paths], gradients[weight])
        updated.update(zip(paths, results, strict=True))
    updated |= {path: to_memory_of(value, leaves[path]) for path, value in apply(None, scalars, {}, None).items()}
    return jax.tree.unflatten(structure, [updated[path] for path in leaves])


def cut(shape: tuple[int, ...]) -> tuple[int, int] | None:
    """The axis along which to slice a shard and the length of each slice, or None to take it whole."""
    size = math.prod(shape)
    if size <= PIECE_ELEMENTS:
        return None
    tiles = (1,) * (len(shape) - 2) + TILES[min(len(shape), 2)]
    for axis, (length, tile) in enumerate(zip(shape, tiles, strict=True)):
        if even := [rows for rows in range(tile, length // 2 + 1, tile) if length % rows == 0]:
            return axis, max((rows for rows in even if size // length * rows <= PIECE_ELEMENTS), default=even[0])
    return None


def _update_shard(
    apply: Callable[[Leaves, Leaves, Array], Leaves],
    scalar_paths: list[KeyPath],
    paths: list[KeyPath],
    scalars: list[Array],
    shards: list[Array],
    grad: Array,
) -> list[Array]:
    def on_device(pieces: list[Array], grad: Array) -> list[Array]:
        result = apply(dict(zip(scalar_paths, scalars, strict=True)), dict(zip(paths, pieces, strict=True)), grad)
        return [result[path] for path in paths]

    def round_trip(pieces: list[Array], grad: Array) -> list[Array]:
        arguments = [fetch(piece) for piece in pieces], fetch(grad)
        _check_elementwise(jax.make_jaxpr(on_device)(*arguments).jaxpr)
        return [to_memory_of(new, old) for new, old in zip(on_device(*arguments), pieces, strict=True)]

    if (slicing := cut(grad.shape)) is None:
        return round_trip(shards, grad)
    axis, rows = slicing

    def one_piece(index: Array, shards: list[Array]) -> list[Array]:
        where: dict[str, Any] = {"start_index": index * rows, "axis": axis, "allow_negative_indices": False}
        *pieces, its_grad = (jax.lax.dynamic_slice_in_dim(each, slice_size=rows, **where) for each in (*shards, grad))
        pieces = round_trip(pieces, its_grad)
        return [jax.lax.dynamic_update_slice_in_dim(*pair, **where) for pair in zip(shards, pieces, strict=True)]

    return jax.lax.fori_loop(0, grad.shape[axis] // rows, one_piece, shards)


def _group_by_weight(leaves: Leaves, gradients: Leaves) -> dict[KeyPath | None, list[KeyPath]]:
    """Groups the state's paths by the weight whose path they end with. Other scalars are grouped under None."""
    groups: dict[KeyPath | None, list[KeyPath]] = {}
    for path, leaf in leaves.items():
        endings = (path[start:] for start in range(len(path) + 1))
        weight = next((end for end in endings if end in gradients and gradients[end].shape == leaf.shape), None)
        if weight is None and leaf.ndim:
            raise GrugError(
                f"grug.update_in_pieces: state{keystr(path)} has shape {leaf.shape}, and no gradient has its name and "
                "shape. The state may hold only scalars and trees like grads. Update anything else separately."
            )
        groups.setdefault(weight, []).append(path)
    return groups


def _require_same_types(given: Leaves, result: Leaves) -> Leaves:
    for path, old in given.items():
        new = result.get(path)
        if new is None or (new.shape, new.dtype) != (old.shape, old.dtype):
            raise GrugError(
                f"grug.update_in_pieces: update turns a piece of state{keystr(path)} from {jax.typeof(old)} into "
                f"{'nothing' if new is None else jax.typeof(new)}. Return the state's own tree, shapes and types."
            )
    return {path: result[path] for path in given}


def _check_elementwise(jaxpr: Jaxpr) -> None:
    """Refuses reductions, because a norm taken over one piece would silently give a wrong update."""
    if name := next(_reductions(jaxpr), None):
        raise GrugError(
            f"grug.update_in_pieces: update uses {name}, but it sees only a piece of a weight at a time. Apply what is "
            "not elementwise, such as optax.clip_by_global_norm, to the gradients first."
        )


def _reductions(jaxpr: Jaxpr) -> Iterator[str]:
    for equation in jaxpr.eqns:
        if equation.primitive.name in REDUCTIONS and any(getattr(v.aval, "ndim", 0) for v in equation.invars):
            yield equation.primitive.name
        for inner in jaxprs_in_params(equation.params):
            yield from _reductions(inner)
