"""A corpus as one long run of token ids, which lie in many segments and are read by offset."""

import zlib
from bisect import bisect_right
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate

import numpy as np

READ_THREADS = 8
# Do not change these. Checkpoints store the fingerprint, so every resumed run would warn that its corpus has changed.
_SAMPLES, _SAMPLE_BYTES = 128, 1 << 16

ReadSegment = Callable[[int, int, int], np.ndarray]
"""Gets the number of a segment, the first of its ids to read, and how many."""


class Corpus:
    """Nothing is mapped into memory, because such pages would count as the worker's own, and grow with the corpus."""

    def __init__(self, lengths: Sequence[int], read: ReadSegment, *, is_remote: bool = False) -> None:
        self._starts, self._read = [0, *accumulate(lengths)], read
        self.tokens = self._starts[-1]
        self.is_remote = is_remote

    def read(self, start: int, count: int) -> np.ndarray:
        """Fewer at the end of the corpus."""
        parts, end = [np.zeros(0, np.int32)], min(start + count, self.tokens)
        while start < end:
            segment = bisect_right(self._starts, start) - 1
            length = min(end, self._starts[segment + 1]) - start
            parts.append(self._read(segment, start - self._starts[segment], length).astype(np.int32))
            start += length
        return np.concatenate(parts)

    def fingerprint(self, dtype: str) -> str:
        """The size, and a checksum of evenly spaced samples as `dtype`. Reading the whole corpus could take hours."""
        width = np.dtype(dtype).itemsize

        def sample(start: int) -> bytes:
            ids = self.read(start // width, _SAMPLE_BYTES // width + 1)
            return ids.astype(dtype).tobytes()[start % width :][:_SAMPLE_BYTES]

        size, crc = self.tokens * width, 0
        with ThreadPoolExecutor(READ_THREADS if self.is_remote else 1) as pool:
            for data in pool.map(sample, range(0, size, max(size // _SAMPLES, _SAMPLE_BYTES))):
                crc = zlib.crc32(data, crc)
        return f"{self.tokens:,} tokens with the checksum {crc:08x}"
