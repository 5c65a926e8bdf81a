"""What each leaf is restored into: its sharding, and the shards of it that this process has to fill."""

import contextlib
import math
from collections.abc import Collection, Iterator, Mapping
from enum import Enum
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding, SingleDeviceSharding

from grug.checkpoint.arrays import transfer
from grug.checkpoint.arrays.aliases import tie
from grug.checkpoint.arrays.grid import Box
from grug.checkpoint.arrays.leaves import FlatTree, Wanted, array_type, canonical, from_text
from grug.checkpoint.arrays.loading import as_saved_kind
from grug.checkpoint.arrays.manifest import Leaf, Manifest, ResumeInfo
from grug.checkpoint.arrays.matching import logical_type


@contextlib.contextmanager
def on_single_devices() -> Iterator[None]:
    # Under a caller's ambient mesh, jit refuses to work on one device.
    with jax.transfer_guard("allow"), jax.set_mesh(None):
        yield


def plan_targets(
    manifest: Manifest, like: FlatTree, mesh: Mesh | None, keep_layout: bool = False, cast: Collection[str] = ()
) -> list["Target"]:
    """One for each array of the manifest. Those in `cast` get the dtypes of `like`.

    With `keep_layout`, a leaf that the steps have split otherwise than `like` says comes back as they left it.
    """
    wanted, saved = like.arrays, {leaf.path: leaf for leaf in manifest.leaves}
    given = {name: getattr(value, "sharding", None) for name, value in wanted.items()}
    if mesh is not None:
        # A trainer that builds a mesh of its own has used it for the leaves that it did shard.
        mesh = next((s.mesh for s in given.values() if isinstance(s, NamedSharding) and isinstance(s.mesh, Mesh)), mesh)
    targets = []
    for name, value in wanted.items():
        if name not in saved:
            continue
        # A sharding is stated for a shape, which the steps may have changed.
        stated = given[name] if array_type(value)[1] == logical_type(saved[name])[0] else None
        sharding = stated or _as_saved(saved[name], mesh)
        if keep_layout and isinstance(stated, NamedSharding) and (saved_as := _as_saved(saved[name], stated.mesh)):
            saved_as = saved_as.with_memory_kind(stated.memory_kind) if stated.memory_kind else saved_as
            sharding = stated if saved_as.is_equivalent_to(stated, len(value.shape)) else saved_as
        if isinstance(value, Wanted) and value.in_host_memory:
            sharding = (sharding or SingleDeviceSharding(jax.local_devices()[0])).with_memory_kind("pinned_host")
        dtype = getattr(value, "dtype", array_type(value)[0]) if name in cast else None
        targets.append(Target(saved[name], sharding, dtype))
    return targets


def values_of(targets: list["Target"]) -> dict[str, Any]:
    with on_single_devices():
        return {each.leaf.path: each.value() for each in targets}


def assemble(like: FlatTree, arrays: Mapping[str, Any], resume: ResumeInfo | None) -> Any:
    """The tree of `like`, with these arrays, and with the text and the shared objects that `resume` records."""
    texts, aliases = (resume.others, resume.aliases) if resume else ({}, ())
    values = (
        _as_member(arrays[name], leaf) if name in arrays else from_text(texts.get(name), leaf)
        for name, leaf in like.leaves
    )
    return tie(like.structure.unflatten(values), aliases)


def _as_member(value: Any, like: Any) -> Any:
    """A member of an IntEnum is stored as its number."""
    return type(like)(value) if isinstance(like, Enum) and isinstance(value, int | float) else value


def _as_saved(leaf: Leaf, mesh: Any) -> Sharding | None:
    """A dimension whose axes this mesh lacks, or that they no longer divide, is left whole."""
    if mesh is None or leaf.axes is None:
        return None
    kept = [tuple(axis for axis in axes if axis in mesh.shape) for axes in leaf.axes]
    spec = [
        None if not axes or size % math.prod(mesh.shape[axis] for axis in axes) else axes if axes[1:] else axes[0]
        for axes, size in zip(kept, leaf.shape, strict=False)
    ]
    return NamedSharding(mesh, PartitionSpec(*spec))


class Target:
    """Assembles one restored leaf from the parts that are read for it."""

    def __init__(self, leaf: Leaf, sharding: Sharding | None, cast: Any = None) -> None:
        self.leaf = leaf
        self.dtype = jnp.dtype(leaf.dtype)
        self._final_dtype = self.dtype if cast is None else jnp.dtype(cast)
        self.sharding = sharding
        self._shards: dict[Any, Any] = {}
        self._devices: dict[Box, list[Any]] = {}
        if sharding is None:
            self._devices[Box.whole(leaf.shape)] = []
            return
        shape = logical_type(leaf)[0]
        for device, index in sharding.addressable_devices_indices_map(shape).items():
            box = Box.of((*(index or ()), *[slice(None)] * (len(leaf.shape) - len(shape))), leaf.shape)
            self._devices.setdefault(box, []).append(device)

    @property
    def shards(self) -> list[Box]:
        return list(self._devices)

    @property
    def shard_bytes(self) -> int:
        return max((box.size for box in self._devices), default=0) * self.dtype.itemsize

    @property
    def own_bytes(self) -> int:
        return self.shard_bytes * len(self._devices)

    @property
    def buffer_growth(self) -> int:
        """How many times the size of what is read a cast holds at once."""
        return 1 if self._final_dtype == self.dtype else 1 + math.ceil(self._final_dtype.itemsize / self.dtype.itemsize)

    @property
    def is_replicated(self) -> bool:
        """Whether other processes may read the same chunks."""
        if self.sharding is None or self.sharding.is_fully_addressable:
            return jax.process_count() > 1
        return self.shard_bytes * self.sharding.num_devices > math.prod(self.leaf.shape) * self.dtype.itemsize

    @property
    def is_pasted_together(self) -> bool:
        """Whether a shard can be placed a part at a time."""
        return self.sharding is not None and not transfer.is_host_memory(self.sharding)

    def batches(self, window: int) -> Iterator[dict[Box, Box]]:
        """Boxes to read together, each with the shard that it is part of."""
        shards = self.shards
        if self.shard_bytes > window and self.is_pasted_together:
            for chunk in self.chunks(shards):
                yield {part: shard for shard in shards if (part := shard.overlap(chunk))}
            return
        count = max(1, window // max(1, self.shard_bytes))
        for first in range(0, len(shards), count):
            yield {shard: shard for shard in shards[first : first + count]}

    def chunks(self, boxes: list[Box]) -> list[Box]:
        return list(dict.fromkeys(chunk for box in boxes for chunk in box.cells(self.leaf.chunk)))

    def buffer(self, box: Box) -> np.ndarray:
        return self._allocate(box, self.dtype)

    def _allocate(self, box: Box, dtype: np.dtype) -> np.ndarray:
        if self.sharding is None and self.leaf.kind != "jax":
            return np.empty(box.shape, dtype)
        return transfer.restore_buffer(box.shape, dtype)

    def place(self, data: np.ndarray, part: Box, shard: Box) -> None:
        if data.dtype != self._final_dtype:
            stored, data = data, self._allocate(part, self._final_dtype)
            np.copyto(data, stored, casting="unsafe")
        if self.sharding is None:
            self._shards[None] = jax.device_put(data).block_until_ready() if self.leaf.kind == "jax" else data
            return
        for device in self._devices[shard]:
            if part == shard:
                home = SingleDeviceSharding(device, memory_kind=self.sharding.memory_kind)
                self._shards[device] = jax.device_put(data, home)
                continue
            if device not in self._shards:
                self._shards[device] = transfer.zeros_on(shard.shape, canonical(data.dtype), device)
            self._shards[device] = transfer.paste(self._shards[device], data, part.within(shard).start)
        # The host buffer is free only when the transfers have ended.
        jax.block_until_ready(list(self._shards.values()))

    def place_borrowed(self, data: np.ndarray, shard: Box) -> None:
        """Place a whole shard from memory that will be overwritten, so nothing may go on referring to it."""
        if self.sharding is None:
            np.copyto(own := self.buffer(shard), data)
            self.place(own, shard, shard)
            return
        for device in self._devices[shard]:
            home = SingleDeviceSharding(device, memory_kind=self.sharding.memory_kind)
            self._shards[device] = transfer.copy_in(data, home)

    def value(self) -> Any:
        leaf, sharding = self.leaf, self.sharding
        shards, self._shards = self._shards, {}
        if sharding is None:
            array = shards[None]
            if leaf.kind != "jax":
                return as_saved_kind(leaf, array)
        else:
            # A key's own axes come last and are never sharded, so the key's sharding also fits its data.
            arrays = [shards[device] for device in sharding.addressable_devices_indices_map(logical_type(leaf)[0])]
            dtype = canonical(self._final_dtype)
            array = jax.make_array_from_single_device_arrays(leaf.shape, sharding, arrays, dtype=dtype)
        if leaf.key_impl:
            return jax.random.wrap_key_data(array, impl=leaf.key_impl)
        return weakened(array) if leaf.weak or (leaf.kind == "python" and leaf.dtype != "bool") else array


def weakened(array: Any) -> jax.Array:
    """The same buffers with a weak type. JAX has no function for this, so it calls the array's constructor."""
    shards = [shard.data for shard in array.addressable_shards]
    return type(array)(jax.typeof(array).update(weak_type=True), array.sharding, shards, committed=array.committed)
