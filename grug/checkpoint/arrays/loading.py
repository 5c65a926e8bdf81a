"""Read boxes of stored arrays into host buffers, checking every byte. No JAX here."""

import threading
from collections.abc import Callable, Mapping
from typing import Any

import ml_dtypes
import numpy as np

from grug.checkpoint.arrays import manifest
from grug.checkpoint.arrays.grid import Box
from grug.checkpoint.arrays.manifest import CHECKSUM_BYTES, Leaf, checksum, damaged
from grug.checkpoint.arrays.staging import as_bytes
from grug.storage import Store
from grug.storage.base import Source, fill

# A chunk is read in runs of this size, which are still in the processor's cache for their checksum.
_RUN_BYTES = 1 << 20
READ_THREADS = 8


def dtype_of(leaf: Leaf) -> np.dtype:
    return np.dtype(getattr(ml_dtypes, leaf.dtype, leaf.dtype))


def as_saved_kind(leaf: Leaf, array: np.ndarray) -> Any:
    """A value that was saved as a Python number or a numpy scalar, as one again."""
    return array.item() if leaf.kind == "python" else array[()] if leaf.kind == "numpy_scalar" else array


class Loader:
    """Reads from one checkpoint. Safe to share between threads."""

    def __init__(self, store: Store, key: str) -> None:
        self._store = store
        self._key = key
        self._lock = threading.Lock()
        self._locks: dict[int, threading.Lock] = {}
        self._checksums: dict[int, Any] = {}

    def check_file(self, name: str, expected: int) -> bytes:
        if checksum(data := manifest.read_required(self._store, self._key, name)) != expected:
            raise damaged(self._store, self._key, name, "fails its checksum")
        return data

    def read_chunk(
        self,
        leaf: Leaf,
        chunk: Box,
        buffers: Mapping[Box, np.ndarray],
        shared: bool,
        on_run: Callable[[Box, np.ndarray], None] | None = None,
    ) -> None:
        """Fill the part of each buffer that the chunk covers. Other processes read a `shared` chunk too.

        `on_run` sees each part as it is read, before the chunk's checksum is known, and again after a retry.
        """
        name, dtype = leaf.chunk_file(chunk), dtype_of(leaf)
        expected_size = chunk.size * dtype.itemsize + CHECKSUM_BYTES
        touched = {box: buffer for box, buffer in buffers.items() if box.overlap(chunk)}

        def read_exactly(source: Source, buffer: memoryview) -> None:
            if fill(source, buffer) < len(buffer):
                raise damaged(self._store, self._key, name, "ends early")

        def consume(source: Source, size: int) -> int:
            if size != expected_size:
                raise damaged(self._store, self._key, name, f"has {size} bytes instead of {expected_size}")
            crc = 0
            for run in chunk.runs(_RUN_BYTES // dtype.itemsize):
                in_place = _contiguous_view(run, touched)
                data = np.empty(run.shape, dtype) if in_place is None else in_place
                read_exactly(source, as_bytes(data))
                crc = checksum(as_bytes(data), crc)
                if in_place is None:
                    _scatter(data, run, touched)
                if on_run is not None:
                    on_run(run, data)
            trailer = bytearray(CHECKSUM_BYTES)
            read_exactly(source, memoryview(trailer))
            if int.from_bytes(trailer, "little") != crc:
                raise damaged(self._store, self._key, name, "fails its checksum")
            return crc

        crc = self._store.download(f"{self._key}/{name}", consume)
        if crc is None:
            raise damaged(self._store, self._key, name, "is missing")
        if not shared and sum(part.size for box in touched if (part := box.overlap(chunk))) == chunk.size:
            self._store.uncache(f"{self._key}/{name}")
        # A chunk copied from another place or step passes its own checksum, so compare with the writer's list too.
        process = leaf.writer(chunk)
        if crc != self._recorded(process).get(name):
            raise damaged(
                self._store, self._key, name, f"is not the file that {manifest.checksums_file(process)} lists"
            )

    def _recorded(self, process: int) -> Any:
        with self._lock:
            lock = self._locks.setdefault(process, threading.Lock())
        with lock:
            if process not in self._checksums:
                self._checksums[process] = manifest.read_sealed(
                    self._store, self._key, manifest.checksums_file(process)
                )
            return self._checksums[process]


def _contiguous_view(run: Box, buffers: Mapping[Box, np.ndarray]) -> np.ndarray | None:
    for box, buffer in buffers.items():
        if box.overlap(run) == run:
            view = buffer[run.within(box).index]
            return view if view.flags.c_contiguous else None
    return None


def _scatter(data: np.ndarray, run: Box, buffers: Mapping[Box, np.ndarray]) -> None:
    for box, buffer in buffers.items():
        if common := box.overlap(run):
            buffer[common.within(box).index] = data[common.within(run).index]
