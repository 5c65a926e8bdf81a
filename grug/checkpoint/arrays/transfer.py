"""Moving parts of arrays between devices and host buffers, without leaving copies behind."""

import functools
import math
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import compute_on
from jax.sharding import Sharding, SingleDeviceSharding

from grug.checkpoint.arrays.grid import Box, Shape
from grug.checkpoint.arrays.staging import aligned, staging_buffer

Array = jax.Array | np.ndarray

# JAX 0.11.2 removed the old `compute_on`, and gave its name to `compute_on2`.
_compute_on: Any = getattr(compute_on, "compute_on2", compute_on.compute_on)

# A few threads fill the memory bus.
COPY_THREADS = min(8, os.cpu_count() or 1)

_SCAN_BYTES = 2 << 20
# The bits of positive infinity. Any larger magnitude is a NaN.
_INFINITY = {np.dtype(jnp.bfloat16): 0x7F80, np.dtype(np.float16): 0x7C00}


def own_shards(array: jax.Array) -> Sequence[jax.Shard]:
    """`array.addressable_shards`, also where that raises.

    With one device in each process, `jax.device_put` of a local array onto all of them gives its one shard the
    sharding of the whole. A copy is well formed.
    """
    try:
        return array.addressable_shards
    except ValueError:
        return jnp.copy(array).addressable_shards


def blocks(array: np.ndarray) -> Iterator[np.ndarray]:
    """Parts of a contiguous array that stay in the processor's cache from one pass over them to the next."""
    flat, step = array.reshape(-1), _SCAN_BYTES // array.itemsize
    return (flat[start : start + step] for start in range(0, flat.size, step))


def is_finite(block: np.ndarray) -> bool:
    if infinity := _INFINITY.get(block.dtype):
        # numpy vectorises integer maxima, and not isfinite of 16-bit floats. The signed view checks positive
        # values, and the unsigned view negative ones.
        return bool(block.view(np.int16).max() < infinity and block.view(np.uint16).max() < infinity + 0x8000)
    # A sum is finite only if every term is, and takes half the time. One that overflows proves nothing.
    if block.dtype == np.float32 and math.isfinite(np.einsum("i->", block)):
        return True
    return not jnp.issubdtype(block.dtype, jnp.inexact) or bool(np.isfinite(block).all())


def is_host_memory(sharding: Sharding) -> bool:
    return sharding.memory_kind in ("pinned_host", "unpinned_host")


def copies_made(source: Array) -> int:
    """How many host copies of a part exist at once while a save copies it out."""
    if is_in_place(source) or arrives_in_own_buffer(source):
        return 1
    # A slice in host memory, numpy's copy of that, and the result.
    return 3 if isinstance(source, jax.Array) and is_host_memory(source.sharding) else 2


def arrives_in_own_buffer(source: Array) -> bool:
    """Whether JAX allocates the host copy of a part. It cannot fill a given buffer, so a save keeps that one."""
    return isinstance(source, jax.Array) and _platform(source) == "gpu" and not is_host_memory(source.sharding)


def copy_out(source: Array, box: Box, allocate: Callable[[int], np.ndarray] | None = None) -> np.ndarray:
    """A contiguous copy of part of a single-device array, to read. It shares nothing with the source.

    With `allocate`, it is in the buffer that this gives.
    """
    if is_in_place(source) or box.shape == source.shape:
        part = view(source)[box.index]
    else:
        with jax.transfer_guard("allow"):
            handle = _handle(cast(jax.Array, source))
            start = jax.device_put(np.array(box.start, np.uint32), handle.sharding)
            part = np.asarray(_slicer(handle.sharding, box.shape)(handle, start))
    if allocate is None and arrives_in_own_buffer(source):
        # A copy only if the device keeps the array in another order.
        return np.asarray(part, order="C")
    copy = (allocate or staging_buffer)(box.size * part.itemsize).view(part.dtype.newbyteorder("=")).reshape(box.shape)
    np.copyto(copy, part)
    return copy


def view(source: Array) -> np.ndarray:
    """A single-device array for numpy, which is a copy unless it `is_in_place`. The source caches nothing."""
    if isinstance(source, np.ndarray):
        return source
    if source.dtype == np.float32 and is_viewable(source) and not is_host_memory(source.sharding):
        # The commonest case on CPUs, and cheaper than the handle below. A DLPack view would keep the source alive.
        return np.asarray(memoryview(cast(Any, source)))
    with jax.transfer_guard("allow"):
        return np.asarray(_handle(source))


def copy_in(data: np.ndarray, home: Sharding) -> jax.Array:
    """An array on one device that shares nothing with `data`."""
    placed = jax.device_put(data, home)
    if next(iter(placed.devices())).platform == "cpu":
        # JAX adopts a well-aligned numpy array whatever `may_alias` says, and heeds that only for one of its own.
        placed = jax.device_put(placed, home, may_alias=False)
    return placed.block_until_ready()


def restore_buffer(shape: Shape, dtype: np.dtype) -> np.ndarray:
    """A host buffer that device_put copies.

    On CPU, JAX adopts a well-aligned buffer instead. It cannot donate what it has adopted, so the
    first step after a restore would hold the state twice.
    """
    return aligned(math.prod(shape) * dtype.itemsize, 64, min(dtype.itemsize, 8)).view(dtype).reshape(shape)


def zeros_on(shape: Shape, dtype: np.dtype, device: Any) -> jax.Array:
    return jax.jit(_zeros, static_argnums=(0, 1), out_shardings=SingleDeviceSharding(device))(shape, dtype)


def paste(target: jax.Array, part: np.ndarray, start: Shape) -> jax.Array:
    """Overwrite part of a single-device array in place. The target is donated."""
    return _paste(target, *jax.device_put((part, np.array(start, np.uint32)), target.sharding)).block_until_ready()


def is_viewable(source: Array) -> bool:
    """Whether numpy can read the array where it is, without a copy."""
    if isinstance(source, np.ndarray):
        return True
    return _platform(source) == "cpu" and not _is_packed(source)


def is_in_place(source: Array) -> bool:
    """As `is_viewable`, and also for a GPU's array in host memory, if this JAX gives numpy a view of those."""
    if isinstance(source, np.ndarray) or is_viewable(source):
        return True
    if _platform(source) != "gpu" or not is_host_memory(source.sharding) or _is_packed(source):
        return False
    return _gives_views(SingleDeviceSharding(*source.devices(), memory_kind=source.sharding.memory_kind))


@functools.cache
def _gives_views(home: Sharding) -> bool:
    """Without views, taking each part of a shard from `view` would copy the whole shard."""
    with jax.transfer_guard("allow"), jax.set_mesh(None):
        probe = jax.device_put(np.zeros(1024, np.int32), home).block_until_ready()
        first, second = view(probe), view(probe)
    return bool(np.shares_memory(first, second))


def _platform(source: jax.Array) -> str:
    return next(iter(source.devices())).platform


def _is_packed(source: jax.Array) -> bool:
    return jax.dtypes.itemsize_bits(source.dtype) < 8 and source.dtype != np.bool_


def _handle(source: jax.Array) -> jax.Array:
    """np.asarray caches its host copy on the array. Converting a temporary handle lets that copy be freed."""
    # On a mesh of one device, a shard keeps the whole array's sharding, which does not suit a slice's start.
    sharding = SingleDeviceSharding(*source.devices(), memory_kind=source.sharding.memory_kind)
    return jax.make_array_from_single_device_arrays(source.shape, sharding, [source])


@functools.lru_cache(maxsize=1024)
def _slicer(sharding: Sharding, shape: Shape) -> Callable[[jax.Array, jax.Array], jax.Array]:
    def cut(array: jax.Array, start: jax.Array) -> jax.Array:
        return jax.lax.dynamic_slice(array, list(start), shape)

    if not is_host_memory(sharding):
        return jax.jit(cut, out_shardings=sharding)
    # Offloaded state is cut by the host's own processor, so it never visits the device.
    on_host = _compute_on(cut, compute_type="device_host", out_memory_spaces=jax.memory.Space.Host)
    return jax.jit(on_host, out_shardings=sharding)


def _zeros(shape: Shape, dtype: np.dtype) -> jax.Array:
    return jnp.zeros(shape, dtype)


@functools.partial(jax.jit, donate_argnums=0)
def _paste(target: jax.Array, part: jax.Array, start: jax.Array) -> jax.Array:
    return jax.lax.dynamic_update_slice(target, part, list(start))
