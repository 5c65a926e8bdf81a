"""Reads every byte of a checkpoint and checks it, holding only a little at a time. No JAX here."""

import math
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

from grug.checkpoint.arrays.grid import Box
from grug.checkpoint.arrays.loading import Loader, dtype_of
from grug.checkpoint.arrays.manifest import (
    Damaged,
    Leaf,
    Manifest,
    checksums_file,
    read_manifest,
    read_own_extra,
    read_sealed,
)
from grug.storage import Store

# Each holds 1 MiB. Most files are small, so on object storage the time goes on waiting for answers.
_THREADS = 16
_MOST_QUEUED = 1024


def verify(store: Store, key: str, progress: Callable[[int, int], None]) -> list[str]:
    """A message for each damaged file. `progress` gets the bytes of arrays that are done, and those in all."""
    try:
        manifest = read_manifest(store, key)
    except Damaged as damage:
        return [str(damage)]
    total = sum(math.prod(leaf.shape) * dtype_of(leaf).itemsize for leaf in manifest.leaves)
    # Each chunk of a writer whose list is damaged reports that list.
    found: dict[str, None] = {}
    pending: deque[tuple[Future[object], int]] = deque()
    done = 0

    def finish_oldest() -> None:
        nonlocal done
        check, size = pending.popleft()
        try:
            check.result()
        except Damaged as damage:
            found[str(damage)] = None
        progress(done := done + size, total)

    pool = ThreadPoolExecutor(_THREADS, "grug-verify")
    try:
        for check, size in _checks(store, key, manifest):
            pending.append((pool.submit(check), size))
            if len(pending) >= _MOST_QUEUED:
                finish_oldest()
        while pending:
            finish_oldest()
    finally:
        pool.shutdown(cancel_futures=True)
    return list(found)


def _checks(store: Store, key: str, manifest: Manifest) -> Iterator[tuple[Callable[[], object], int]]:
    loader = Loader(store, key)

    def check_chunk(leaf: Leaf, chunk: Box) -> None:
        loader.read_chunk(leaf, chunk, {}, shared=True)
        # It may run beside training, whose memory the whole checkpoint must not take.
        store.uncache(f"{key}/{leaf.chunk_file(chunk)}")

    for name, crc in manifest.files.items():
        yield partial(loader.check_file, name, crc), 0
    for rank in range(manifest.world_size):
        yield partial(read_own_extra, store, key, rank), 0
        yield partial(read_sealed, store, key, checksums_file(rank)), 0
    for leaf in manifest.leaves:
        for chunk in Box.whole(leaf.shape).cells(leaf.chunk):
            yield partial(check_chunk, leaf, chunk), chunk.size * dtype_of(leaf).itemsize
