"""Boxes within arrays, and how an array is cut into chunks."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from grug.shapes import SMALLEST_SHARE_BYTES

Shape = tuple[int, ...]

# Large enough to hide the cost of a file or a request, small enough to keep several in flight.
CHUNK_BYTES = 32 << 20


@dataclass(frozen=True)
class Box:
    """A rectangular region of an array."""

    start: Shape
    shape: Shape

    @staticmethod
    def whole(shape: Shape) -> "Box":
        return Box((0,) * len(shape), shape)

    @staticmethod
    def of(index: tuple[slice, ...], shape: Shape) -> "Box":
        spans = [range(*part.indices(length)) for part, length in zip(index, shape, strict=True)]
        return Box(tuple(span.start for span in spans), tuple(len(span) for span in spans))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def within(self, outer: "Box") -> "Box":
        """The same box, counted from the corner of another."""
        return Box(tuple(a - b for a, b in zip(self.start, outer.start, strict=True)), self.shape)

    @property
    def index(self) -> tuple:
        """The numpy index of the box. The ellipsis keeps a 0-d array a view."""
        return (*(slice(start, start + length) for start, length in zip(self.start, self.shape, strict=True)), ...)

    def overlap(self, other: "Box") -> "Box | None":
        spans = [
            range(max(a, b), min(a + m, b + n))
            for a, m, b, n in zip(self.start, self.shape, other.start, other.shape, strict=True)
        ]
        return Box(tuple(span.start for span in spans), tuple(len(span) for span in spans)) if all(spans) else None

    def cells(self, cell: Shape) -> Iterator["Box"]:
        """The cells of a regular grid from the origin that touch this box, in row-major order."""
        if self.size:
            starts = (range(a - a % n, a + m, n) for a, m, n in zip(self.start, self.shape, cell, strict=True))
            for start in itertools.product(*starts):
                yield Box(start, cell)

    def runs(self, limit: int) -> Iterator["Box"]:
        """Boxes of at most `limit` elements whose elements, one after another, are this box's in row-major order."""
        step: list[int] = []
        for length in reversed(self.shape):
            step.insert(0, max(1, min(length, limit)))
            limit //= length
        for offset in itertools.product(*(range(0, m, n) for m, n in zip(self.shape, step, strict=True))):
            start = tuple(a + b for a, b in zip(self.start, offset, strict=True))
            yield Box(start, tuple(min(n, m - b) for m, n, b in zip(self.shape, step, offset, strict=True)))


def cell_number(point: Shape, cell: Shape, shape: Shape) -> int:
    """The row-major position of the cell that holds a point, in a grid of cells that tiles `shape`."""
    number = 0
    for at, step, length in zip(point, cell, shape, strict=True):
        number = number * (length // step) + at // step
    return number


def chunk_shape(shard: Shape, itemsize: int, replicas: int) -> Shape:
    """A shape that tiles a shard exactly, so that no chunk needs data from two processes.

    Leading axes are cut first, which keeps a chunk contiguous in memory. An axis whose length has no
    useful divisor stays long, so a chunk can exceed CHUNK_BYTES.
    """
    chunk = [max(1, length) for length in shard]
    share = -(-math.prod(chunk) * itemsize // replicas)
    target = min(CHUNK_BYTES, max(SMALLEST_SHARE_BYTES, share))
    for axis, length in enumerate(chunk):
        wanted = -(-math.prod(chunk) * itemsize // target)
        if wanted == 1:
            break
        divisors = [d for n in range(1, math.isqrt(length) + 1) if length % n == 0 for d in (n, length // n)]
        chunk[axis] //= min(
            (d for d in divisors if wanted <= d <= 8 * wanted), default=max(d for d in divisors if d <= wanted)
        )
    return tuple(chunk)
