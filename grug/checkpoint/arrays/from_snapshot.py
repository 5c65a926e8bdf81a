"""Restores a pytree from this process's part of a snapshot, split as it was when the snapshot was taken."""

import math
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import pairwise
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from grug.checkpoint.arrays import replicas, transfer
from grug.checkpoint.arrays.grid import Box
from grug.checkpoint.arrays.leaves import FlatTree
from grug.checkpoint.arrays.manifest import Damaged, Leaf, Manifest, read_extra, read_manifest
from grug.checkpoint.arrays.matching import require_fit
from grug.checkpoint.arrays.targets import Target, assemble, on_single_devices, plan_targets, values_of
from grug.checkpoint.snapshot import Snapshot


class SnapshotReader:
    """Making one checks every byte, and raises Damaged. Ranks go on to `restore` only if each of them has one."""

    def __init__(self, snapshot: Snapshot, like: FlatTree, mesh: Mesh | None, part: Manifest | None = None) -> None:
        """`part` has the arrays to restore, if not all."""
        self._snapshot, self._like, index = snapshot, like, snapshot.index
        self.manifest = part or read_manifest(snapshot, index.name)
        self.extra = read_extra(snapshot, index.name, index.rank)
        if part is None:
            require_fit("in memory", self.manifest, like)
        self._targets = plan_targets(self.manifest, like, mesh, keep_layout=True)
        for target in self._targets:
            if not self._has_all_of(target):
                raise Damaged(f"{snapshot.path('')} has {target.leaf.path} split otherwise than it is now needed")
        with ThreadPoolExecutor(transfer.COPY_THREADS, "grug-read") as pool:
            list(pool.map(snapshot.checked, index.chunks, index.chunks.values()))

    def restore(self) -> Any:
        """It may run collectives, so all ranks call it together."""
        return assemble(self._like, self.read(), self.manifest.resume)

    def read(self) -> dict[str, Any]:
        """As `restore`, with each array by its path."""
        whole = [target for target in self._targets if not target.leaf.is_dealt]
        # Most of the time goes on page faults in the new arrays, which threads take side by side.
        with ThreadPoolExecutor(transfer.COPY_THREADS, "grug-read") as pool:
            list(pool.map(self._fill, sorted(whole, key=lambda target: -target.own_bytes)))
        with on_single_devices():
            for target in self._targets:
                if target.leaf.is_dealt and target.shards:
                    self._gather(target)
        return values_of(self._targets)

    def _has_all_of(self, target: Target) -> bool:
        leaf, needed = target.leaf, target.chunks(target.shards)
        if leaf.is_dealt:
            if target.sharding is None or not replicas.can_gather(leaf, target.sharding):
                return False
            needed = [chunk for chunk in needed if leaf.writer(chunk) == jax.process_index()]
        return all(leaf.chunk_file(chunk) in self._snapshot.index.chunks for chunk in needed)

    def _fill(self, target: Target) -> None:
        with on_single_devices():
            for shard in target.shards:
                target.place_borrowed(self._view(target.leaf, shard), shard)

    def _gather(self, target: Target) -> None:
        assert target.sharding is not None
        buffers = {} if target.is_pasted_together else {shard: target.buffer(shard) for shard in target.shards}
        for chunk, shard, data in replicas.gather(target.leaf, target.sharding, partial(self._bytes, target.leaf)):
            if buffers:
                buffers[shard][chunk.within(shard).index] = data
            else:
                target.place(data, chunk, shard)
        for shard, buffer in buffers.items():
            target.place(buffer, shard, shard)

    def _bytes(self, leaf: Leaf, chunk: Box) -> memoryview:
        part = self._snapshot.index.chunks[leaf.chunk_file(chunk)]
        return self._snapshot.memory[part.offset : part.offset + part.size]

    def _view(self, leaf: Leaf, box: Box) -> np.ndarray:
        """Where the box lies in one piece, this is the snapshot's own memory and not a copy."""
        dtype, chunks = jnp.dtype(leaf.dtype), list(box.cells(leaf.chunk))
        parts = [self._snapshot.index.chunks[leaf.chunk_file(chunk)] for chunk in chunks]
        in_order = chunks and chunks == list(box.runs(math.prod(leaf.chunk)))
        if in_order and all(one.offset + one.size == after.offset for one, after in pairwise(parts)):
            return np.frombuffer(self._snapshot.memory, dtype, box.size, parts[0].offset).reshape(box.shape)
        joined = np.empty(box.shape, dtype)
        for chunk in chunks:
            if common := box.overlap(chunk):
                data = np.frombuffer(self._bytes(leaf, chunk), dtype).reshape(chunk.shape)
                joined[common.within(box).index] = data[common.within(chunk).index]
        return joined
