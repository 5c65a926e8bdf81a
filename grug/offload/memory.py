"""Which memory an array is in, and how it gets to the other."""

from typing import Any, TypeVar

import jax
from jax import Array
from jax.sharding import Sharding

from grug.errors import GrugError

HOST = "pinned_host"

Tree = TypeVar("Tree")


def on_host(tree: Tree) -> Tree:
    """The same tree in pinned host memory, split over the devices as it was. Arrays are copied there.

    Leaves may also be shardings or `jax.ShapeDtypeStruct`s. To create state that does not fit on the device, give
    `jax.jit` the host shardings as its `out_shardings`.
    """

    def move(path: Any, leaf: Any) -> Any:
        if isinstance(leaf, Sharding):
            return leaf.with_memory_kind(HOST)
        if isinstance(leaf, jax.core.Tracer):
            return jax.device_put(leaf, jax.memory.Space.Host)
        if not isinstance(sharding := getattr(leaf, "sharding", None), Sharding):
            raise GrugError(
                f"grug.on_host: tree{jax.tree_util.keystr(path)} ({type(leaf).__name__}) has no sharding. "
                "Pass JAX arrays, shardings, or ShapeDtypeStructs that have a sharding."
            )
        home = sharding.with_memory_kind(HOST)
        return leaf.update(sharding=home) if isinstance(leaf, jax.ShapeDtypeStruct) else jax.device_put(leaf, home)

    return jax.tree.map_with_path(move, tree)


def is_on_host(array: Array) -> bool:
    return jax.typeof(array).memory_space == jax.memory.Space.Host


def fetch(array: Array) -> Array:
    """Under `jit`, the array on the device."""
    return jax.device_put(array, jax.memory.Space.Device) if is_on_host(array) else array


def to_memory_of(array: Array, other: Array) -> Array:
    """Under `jit`, moves a device array to the host if `other` is there."""
    return jax.device_put(array, jax.memory.Space.Host) if is_on_host(other) else array
