"""Host buffers for a save's copies, with their pages in place before training has to wait for them.

Most of the time of a copy into fresh memory goes on page faults. An allocator's decay avoids those only between saves
that are seconds apart, so the buffers of a save that is about to come due are touched in the background.
"""

import threading
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from grug.storage.base import DIRECT_BYTES, PAGE_BYTES

_THREADS = 2
_HUGE_PAGE_BYTES = 2 << 20
# From this size on, numpy asks the kernel for huge pages, which only the aligned part of a buffer can have.
_HUGE_BYTES = 4 << 20


def as_bytes(array: np.ndarray) -> memoryview:
    """The memory of a contiguous array."""
    return array.reshape(-1).view(np.uint8).data


def aligned(nbytes: int, alignment: int, offset: int = 0) -> np.ndarray:
    raw = np.empty(nbytes + alignment - 1, np.uint8)
    start = (offset - raw.__array_interface__["data"][0]) % alignment
    return raw[start : start + nbytes]


def staging_buffer(nbytes: int) -> np.ndarray:
    return aligned(nbytes, _HUGE_PAGE_BYTES if nbytes >= _HUGE_BYTES else PAGE_BYTES if nbytes >= DIRECT_BYTES else 1)


class BufferPool:
    """Allocates buffers of the given sizes in the background, and hands each out once."""

    def __init__(self, sizes: Sequence[int] = ()) -> None:
        self._ready: defaultdict[int, list[np.ndarray]] = defaultdict(list)
        self._stopped = threading.Event()
        self._threads = [
            threading.Thread(target=self._prefault, args=(sizes[n::_THREADS],), name="grug-buffer-pool", daemon=True)
            for n in range(min(_THREADS, len(sizes)))
        ]
        for thread in self._threads:
            thread.start()

    def stop(self, wanted: Sequence[int] = ()) -> None:
        """Stop allocating, and free every buffer but one for each entry of `wanted`."""
        self._stopped.set()
        for thread in self._threads:
            thread.join()
        made, self._ready = self._ready, defaultdict(list)
        for size in wanted:
            if made[size]:
                self._ready[size].append(made[size].pop())

    def take(self, nbytes: int) -> np.ndarray:
        try:
            return self._ready[nbytes].pop()
        except IndexError:
            return staging_buffer(nbytes)

    def _prefault(self, sizes: Sequence[int]) -> None:
        for size in sizes:
            if self._stopped.is_set():
                return
            try:
                buffer = staging_buffer(size)
            except MemoryError:
                # If memory is still short when the save allocates, the save reports it.
                return
            buffer[::PAGE_BYTES] = 0
            self._ready[size].append(buffer)
