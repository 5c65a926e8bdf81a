"""Starts a state from a checkpoint that another library wrote. Each leaf becomes what `init_state` has there."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from grug.checkpoint.arrays import transfer
from grug.checkpoint.arrays.dotted import names_of
from grug.checkpoint.arrays.leaves import array_type, type_text
from grug.checkpoint.arrays.selection import Cast, Selection, Terms, is_floating, select
from grug.checkpoint.arrays.targets import on_single_devices, weakened
from grug.checkpoint.foreign.source import ForeignSource
from grug.config.schema import LaunchConfig
from grug.storage.retry import OnRetry
from grug.worker.fresh_state import FreshState


def open_source(kind: str, url: str, config: LaunchConfig, on_retry: OnRetry) -> ForeignSource:
    # Each needs packages that only its own extra installs.
    if kind == "huggingface":
        from grug.huggingface import source

        return source.open_source(url, config, on_retry)
    from grug.checkpoint.foreign import opening

    return opening.open_source(kind, url, config, on_retry)


def read_foreign(source: ForeignSource, fresh: FreshState, terms: Terms) -> tuple[dict[str, Any], Selection]:
    """The arrays that the source gives, by their paths in the state. `fresh` is left with the others."""
    stored, leaves = source.arrays(), {path: _describe(leaf) for path, leaf in fresh.arrays.items()}
    selection = select(
        source.place,
        names_of(leaves),
        {name: name for name in stored},
        lambda path, name: leaves[path].compare(stored[name]),
        replace(terms, subtrees=terms.subtrees or source.subtrees),
        fresh.aliases,
    )
    fresh.keep_only(selection.initialised)
    with on_single_devices():
        arrays = source.read({name: leaves[path].wanted(stored[name]) for path, name in selection.taken.items()})
        places = {name: path for path, name in selection.taken.items()}
        # One at a time, so that a host copy is freed as soon as a device has it.
        values = {name: leaves[path].convert(arrays.pop(name)) for name, path in places.items()}
    return {path: values[name] for path, name in selection.taken.items()}, selection


@dataclass(frozen=True)
class _Leaf:
    """A leaf as plain data, and how to turn such data into the kind of value that `init_state` gave."""

    data: jax.ShapeDtypeStruct
    convert: Callable[[Any], Any]
    # A Python number has no width, so any stored type of its kind will do.
    number_kind: Any = None
    # For a PRNG key, which may be stored as one.
    key: jax.ShapeDtypeStruct | None = None

    def wanted(self, stored: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        if self.key is not None and _is_key(stored):
            return self.key
        return jax.ShapeDtypeStruct((), stored.dtype) if self.number_kind else self.data

    def compare(self, stored: jax.ShapeDtypeStruct) -> str | Cast | None:
        leaf = self.data if self.number_kind else self.wanted(stored)
        if stored.shape == leaf.shape:
            if stored.dtype == leaf.dtype or (self.number_kind and jnp.issubdtype(stored.dtype, self.number_kind)):
                return None
            # Without 64-bit types, JAX narrows an integer that was saved from Python or numpy.
            if (is_floating(stored) and is_floating(leaf)) or array_type(stored) == array_type(leaf):
                return Cast(str(stored.dtype), str(leaf.dtype))
        return f"saved as {type_text(stored.dtype, stored.shape)}, now {type_text(leaf.dtype, leaf.shape)}"


def _describe(leaf: Any) -> _Leaf:
    if isinstance(leaf, np.ndarray | np.generic):
        convert = np.asarray if isinstance(leaf, np.ndarray) else lambda array: np.asarray(array)[()]
        return _Leaf(jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), convert)
    if not isinstance(leaf, jax.Array):
        dtype = np.asarray(leaf).dtype
        kind = {"b": jnp.bool_, "f": jnp.floating, "c": jnp.complexfloating}.get(dtype.kind, jnp.integer)
        return _Leaf(jax.ShapeDtypeStruct((), dtype), lambda array: np.asarray(array).item(), kind)
    sharding = leaf.sharding if leaf.committed else None
    described = jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)
    if not _is_key(leaf):
        return _Leaf(described, partial(_as_array, weak=leaf.weak_type))
    # A key's own axes come last and are never sharded, so the key's sharding also fits its data.
    data = jax.eval_shape(jax.random.key_data, leaf)
    as_key = partial(_as_key, impl=jax.random.key_impl(leaf))
    return _Leaf(jax.ShapeDtypeStruct(data.shape, data.dtype, sharding=sharding), as_key, key=described)


def _is_key(value: Any) -> bool:
    return jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)


def _as_array(array: Any, weak: bool = False) -> jax.Array:
    if not isinstance(array, jax.Array):
        np.copyto(buffer := transfer.restore_buffer(array.shape, array.dtype), array)
        array = jax.device_put(buffer).block_until_ready()
    return weakened(array) if weak else array


def _as_key(array: Any, impl: Any) -> jax.Array:
    return array if _is_key(array) else jax.random.wrap_key_data(_as_array(array), impl=impl)
