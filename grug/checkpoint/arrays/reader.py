"""Restore a pytree onto any mesh. Each process reads what its own devices hold, and nothing is communicated."""

import math
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding, SingleDeviceSharding

from grug.checkpoint.arrays import transfer
from grug.checkpoint.arrays.grid import Box, Shape
from grug.checkpoint.arrays.loading import Loader
from grug.checkpoint.arrays.manifest import Leaf, read_extra, read_manifest
from grug.checkpoint.arrays.names import exact_name
from grug.errors import ConfigError
from grug.storage import Store

__all__ = ["Wanted", "read_extra", "restore"]

_READ_THREADS = 8
# The window is how much may be read ahead into host buffers. This much keeps every thread busy.
_MAX_WINDOW_BYTES = 256 << 20
# A small state gets a window of an eighth of its size, since faulting in more pages would cost more than it saves.
_WINDOW_SHARE = 8
_PROBLEMS_SHOWN = 20


@dataclass(frozen=True)
class Wanted:
    """A leaf of `like`. Unlike a jax.ShapeDtypeStruct, it can ask for host memory and leave the sharding open."""

    shape: Shape
    dtype: Any
    sharding: Sharding | None
    in_host_memory: bool


def restore(store: Store, key: str, like: Any, *, staging_bytes: int, mesh: Mesh | None = None) -> Any:
    """The tree saved at `key`, in the structure and shardings of `like`.

    A leaf without a sharding comes back as the kind of value that was saved and, given a `mesh`, split
    over the same axes. Damage raises Damaged only in the processes that read the damaged file.
    """
    manifest = read_manifest(store, key)
    nodes, structure = jax.tree_util.tree_flatten_with_path(like)
    wanted = {exact_name(path): value if hasattr(value, "dtype") else np.asarray(value) for path, value in nodes}
    saved = {leaf.path: leaf for leaf in manifest.leaves}
    _require_same_tree(store.path(key), saved, wanted)

    loader = Loader(store, key)
    given = {name: getattr(value, "sharding", None) for name, value in wanted.items()}
    if mesh is not None:
        # A trainer that builds a mesh of its own has used it for the leaves that it did shard.
        mesh = next((s.mesh for s in given.values() if isinstance(s, NamedSharding) and isinstance(s.mesh, Mesh)), mesh)
    targets = []
    for name, value in wanted.items():
        sharding = given[name] or _as_saved(saved[name], mesh)
        if isinstance(value, Wanted) and value.in_host_memory:
            sharding = (sharding or SingleDeviceSharding(jax.local_devices()[0])).with_memory_kind("pinned_host")
        targets.append(_Target(saved[name], sharding))
    pool = ThreadPoolExecutor(_READ_THREADS, "grug-read")
    try:
        files = list(manifest.files.items())[jax.process_index() :: jax.process_count()]
        checks = [pool.submit(loader.check_file, name, crc) for name, crc in files]
        # Under a caller's ambient mesh, jit refuses to work on one device.
        with jax.transfer_guard("allow"), jax.set_mesh(None):
            _load(targets, loader, pool, min(staging_bytes, _window(targets)))
            for check in checks:
                check.result()
            return jax.tree.unflatten(structure, [target.value() for target in targets])
    finally:
        pool.shutdown(cancel_futures=True)


def _as_saved(leaf: Leaf, mesh: Mesh | None) -> Sharding | None:
    """A dimension whose axes this mesh lacks, or that they no longer divide, is left whole."""
    if mesh is None or leaf.axes is None:
        return None
    kept = [tuple(axis for axis in axes if axis in mesh.shape) for axes in leaf.axes]
    spec = [
        None if not axes or size % math.prod(mesh.shape[axis] for axis in axes) else axes if axes[1:] else axes[0]
        for axes, size in zip(kept, leaf.shape, strict=False)
    ]
    return NamedSharding(mesh, PartitionSpec(*spec))


class _Target:
    """Assembles one restored leaf from the parts that are read for it."""

    def __init__(self, leaf: Leaf, sharding: Sharding | None) -> None:
        self.leaf = leaf
        self.dtype = jnp.dtype(leaf.dtype)
        self._sharding = sharding
        self._shards: dict[Any, Any] = {}
        self._devices: dict[Box, list[Any]] = {}
        if sharding is None:
            self._devices[Box.whole(leaf.shape)] = []
            return
        shape = _logical(leaf)[0]
        for device, index in sharding.addressable_devices_indices_map(shape).items():
            box = Box.of((*(index or ()), *[slice(None)] * (len(leaf.shape) - len(shape))), leaf.shape)
            self._devices.setdefault(box, []).append(device)

    @property
    def shard_bytes(self) -> int:
        return max((box.size for box in self._devices), default=0) * self.dtype.itemsize

    @property
    def own_bytes(self) -> int:
        return self.shard_bytes * len(self._devices)

    @property
    def is_replicated(self) -> bool:
        """Whether other processes may read the same chunks."""
        if self._sharding is None or self._sharding.is_fully_addressable:
            return jax.process_count() > 1
        return self.shard_bytes * self._sharding.num_devices > math.prod(self.leaf.shape) * self.dtype.itemsize

    def batches(self, window: int) -> Iterator[dict[Box, Box]]:
        """Boxes to read together, each with the shard that it is part of."""
        shards = list(self._devices)
        if self.shard_bytes > window and self._sharding is not None and not transfer.is_host_memory(self._sharding):
            for chunk in self.chunks(shards):
                yield {part: shard for shard in shards if (part := shard.overlap(chunk))}
            return
        count = max(1, window // max(1, self.shard_bytes))
        for first in range(0, len(shards), count):
            yield {shard: shard for shard in shards[first : first + count]}

    def chunks(self, boxes: list[Box]) -> list[Box]:
        return list(dict.fromkeys(chunk for box in boxes for chunk in box.cells(self.leaf.chunk)))

    def buffer(self, box: Box) -> np.ndarray:
        if self._sharding is None and self.leaf.kind != "jax":
            return np.empty(box.shape, self.dtype)
        return transfer.restore_buffer(box.shape, self.dtype)

    def place(self, data: np.ndarray, part: Box, shard: Box) -> None:
        if self._sharding is None:
            self._shards[None] = jax.device_put(data).block_until_ready() if self.leaf.kind == "jax" else data
            return
        for device in self._devices[shard]:
            if part == shard:
                home = SingleDeviceSharding(device, memory_kind=self._sharding.memory_kind)
                self._shards[device] = jax.device_put(data, home)
                continue
            if device not in self._shards:
                self._shards[device] = transfer.zeros_on(shard.shape, _canonical(self.dtype), device)
            self._shards[device] = transfer.paste(self._shards[device], data, part.within(shard).start)
        # The host buffer is free only when the transfers have ended.
        jax.block_until_ready(list(self._shards.values()))

    def value(self) -> Any:
        leaf, sharding = self.leaf, self._sharding
        shards, self._shards = self._shards, {}
        if sharding is None:
            array = shards[None]
            if leaf.kind != "jax":
                return array if leaf.kind == "numpy" else array[()] if leaf.kind == "numpy_scalar" else array.item()
        else:
            # A key's own axes come last and are never sharded, so the key's sharding also fits its data.
            arrays = [shards[device] for device in sharding.addressable_devices_indices_map(_logical(leaf)[0])]
            array = jax.make_array_from_single_device_arrays(leaf.shape, sharding, arrays, dtype=_canonical(self.dtype))
        if leaf.key_impl:
            return jax.random.wrap_key_data(array, impl=leaf.key_impl)
        return _weakened(array) if leaf.weak or (leaf.kind == "python" and leaf.dtype != "bool") else array


@dataclass(frozen=True)
class _Reading:
    """Reads in flight for one batch of a target's boxes."""

    target: _Target
    shards: dict[Box, Box]
    buffers: dict[Box, np.ndarray]
    reads: list[Future[None]]


def _window(targets: list[_Target]) -> int:
    """Room for two whole leaves lets one be read while the other is placed."""
    sizes = [target.own_bytes for target in targets]
    return min(_MAX_WINDOW_BYTES, max(sum(sizes) // _WINDOW_SHARE, 2 * max(sizes, default=0)))


def _load(targets: list[_Target], loader: Loader, pool: ThreadPoolExecutor, window: int) -> None:
    pending: deque[_Reading] = deque()
    held = 0

    def place_oldest() -> int:
        reading = pending.popleft()
        for read in reading.reads:
            read.result()
        size = sum(buffer.nbytes for buffer in reading.buffers.values())
        for part, shard in reading.shards.items():
            reading.target.place(reading.buffers.pop(part), part, shard)
        return size

    # Largest first, to lower the peak: their buffers are then freed before most of the state is in memory.
    for target in sorted(targets, key=lambda target: -target.shard_bytes):
        for shards in target.batches(window):
            size = sum(part.size for part in shards) * target.dtype.itemsize
            while pending and held + size > window:
                held -= place_oldest()
            buffers = {part: target.buffer(part) for part in shards}
            read = partial(loader.read_chunk, target.leaf, buffers=buffers, shared=target.is_replicated)
            reads = [pool.submit(read, chunk) for chunk in target.chunks(list(shards))]
            pending.append(_Reading(target, shards, buffers, reads))
            held += size
    while pending:
        place_oldest()


def _weakened(array: Any) -> jax.Array:
    """The same buffers with a weak type. JAX has no function for this, so it calls the array's constructor."""
    shards = [shard.data for shard in array.addressable_shards]
    return type(array)(jax.typeof(array).update(weak_type=True), array.sharding, shards, committed=array.committed)


def _canonical(dtype: np.dtype) -> np.dtype:
    return np.dtype(jax.dtypes.canonicalize_dtype(dtype))


def _logical(leaf: Leaf) -> tuple[Shape, Any]:
    """The shape and dtype of a leaf as its user sees them."""
    if leaf.key_impl is None:
        return leaf.shape, jnp.dtype(leaf.dtype)
    data = jax.ShapeDtypeStruct(leaf.shape, leaf.dtype)
    keys = jax.eval_shape(lambda data: jax.random.wrap_key_data(data, impl=leaf.key_impl), data)
    return keys.shape, keys.dtype


def _difference(leaf: Leaf, wanted: Any) -> str | None:
    shape, dtype = _logical(leaf)
    accepted = {str(dtype)}
    if leaf.kind != "jax":
        # Tracing narrows 64-bit host values, so that is how they appear in `like`.
        accepted.add(str(_canonical(dtype)))
    if tuple(wanted.shape) != shape or str(getattr(wanted.dtype, "name", wanted.dtype)) not in accepted:
        return f"saved as {dtype}{list(shape)}, now {wanted.dtype}{list(wanted.shape)}"
    if leaf.kind == "jax" and leaf.key_impl is None and _canonical(dtype) != dtype:
        return f"saved as {dtype}, which needs JAX_ENABLE_X64=1"
    sharding = getattr(wanted, "sharding", None)
    if isinstance(sharding, NamedSharding):
        try:
            sharding.shard_shape(shape)
        except ValueError:
            return f"{list(shape)} does not divide as {sharding.spec} over the mesh {dict(sharding.mesh.shape)}"
    return None


def _require_same_tree(place: str, saved: dict[str, Leaf], wanted: dict[str, Any]) -> None:
    problems = [f"{name}: not in the checkpoint" for name in wanted if name not in saved]
    problems += [f"{name}: only in the checkpoint" for name in saved if name not in wanted]
    problems += [
        f"{name}: {difference}"
        for name, leaf in saved.items()
        if name in wanted and (difference := _difference(leaf, wanted[name]))
    ]
    if len(problems) > _PROBLEMS_SHOWN:
        problems[_PROBLEMS_SHOWN:] = [f"and {len(problems) - _PROBLEMS_SHOWN} more"]
    if problems:
        raise ConfigError(
            f"The checkpoint {place} does not fit this state. Undo the change to the model, or use a new run.dir.",
            *(f"  {problem}" for problem in problems),
        )
