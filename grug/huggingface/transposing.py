"""Transposes a matrix several times as fast as numpy does by itself."""

import numpy as np

_STRIP_ROWS = 64
_STRIP_COLUMNS = 2048
_CACHE_LINE_BYTES = 64


def transpose_into(target: np.ndarray, source: np.ndarray) -> None:
    """`target[...] = source.T`, with the cast that this implies.

    A model's widths are powers of two, so the elements of a column all compete for one set of the processor's cache.
    Each strip is therefore first copied to rows that are one cache line longer.
    """
    rows, columns = source.shape
    strip = np.empty((_STRIP_ROWS, _STRIP_COLUMNS + _CACHE_LINE_BYTES // target.itemsize), target.dtype)
    for left in range(0, columns, _STRIP_COLUMNS):
        for top in range(0, rows, _STRIP_ROWS):
            part = source[top : top + _STRIP_ROWS, left : left + _STRIP_COLUMNS]
            padded = strip[: part.shape[0], : part.shape[1]]
            padded[...] = part
            target[left : left + _STRIP_COLUMNS, top : top + _STRIP_ROWS] = padded.T
