"""Restore a pytree onto any mesh. Each process reads what its own devices hold, and nothing is communicated."""

from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from grug.checkpoint.arrays.grid import Box
from grug.checkpoint.arrays.leaves import FlatTree
from grug.checkpoint.arrays.loading import READ_THREADS, Loader
from grug.checkpoint.arrays.manifest import Manifest, read_extra, read_manifest
from grug.checkpoint.arrays.matching import require_fit
from grug.checkpoint.arrays.targets import Target, assemble, on_single_devices, plan_targets, values_of
from grug.storage import Store

__all__ = ["read", "read_extra", "restore"]

# The window is how much may be read ahead into host buffers. This much keeps every thread busy.
_MAX_WINDOW_BYTES = 256 << 20
# A small state gets a window of an eighth of its size, since faulting in more pages would cost more than it saves.
_WINDOW_SHARE = 8


def restore(store: Store, key: str, like: Any, *, staging_bytes: int, mesh: Mesh | None = None) -> Any:
    """The tree saved at `key`, in the structure and shardings of `like`, which may be a FlatTree.

    Arrays have their saved types. A leaf that no checkpoint holds, such as a function, is taken from `like`.
    A leaf without a sharding comes back as the kind of value that was saved and, given a `mesh`, split
    over the same axes. Damage raises Damaged only in the processes that read the damaged file.
    """
    manifest = read_manifest(store, key)
    like = like if isinstance(like, FlatTree) else FlatTree.of(like)
    require_fit(store.path(key), manifest, like)
    return assemble(
        like, read(store, key, manifest, plan_targets(manifest, like, mesh), staging_bytes), manifest.resume
    )


def read(
    store: Store, key: str, manifest: Manifest, targets: list[Target], staging_bytes: int = _MAX_WINDOW_BYTES
) -> dict[str, Any]:
    """The value of each target, by its path."""
    loader, pool = Loader(store, key), ThreadPoolExecutor(READ_THREADS, "grug-read")
    try:
        files = list(manifest.files.items())[jax.process_index() :: jax.process_count()]
        checks = [pool.submit(loader.check_file, name, crc) for name, crc in files]
        room = min(staging_bytes, _MAX_WINDOW_BYTES) // max((each.buffer_growth for each in targets), default=1)
        with on_single_devices():
            _load(targets, loader, pool, min(room, _window(targets)))
            for check in checks:
                check.result()
        return values_of(targets)
    finally:
        pool.shutdown(cancel_futures=True)


@dataclass(frozen=True)
class _Reading:
    """Reads in flight for one batch of a target's boxes."""

    target: Target
    shards: dict[Box, Box]
    buffers: dict[Box, np.ndarray]
    reads: list[Future[None]]


def _window(targets: list[Target]) -> int:
    """Room for two whole leaves lets one be read while the other is placed."""
    sizes = [target.own_bytes for target in targets]
    return max(sum(sizes) // _WINDOW_SHARE, 2 * max(sizes, default=0))


def _load(targets: list[Target], loader: Loader, pool: ThreadPoolExecutor, window: int) -> None:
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
