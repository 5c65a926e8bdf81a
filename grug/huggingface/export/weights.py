"""Streams a checkpoint's weights as safetensors shards.

A chunk has to be read whole for its checksum, and a matrix has to be whole to be transposed. So the unit is a *band*:
the matrices that share their chunks. Threads fill the next bands while one is written.
"""

import math
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import ml_dtypes  # noqa: F401 - it gives numpy the name bfloat16
import numpy as np

from grug.checkpoint.arrays.grid import Box
from grug.checkpoint.arrays.loading import Loader
from grug.checkpoint.arrays.manifest import Leaf
from grug.checkpoint.arrays.staging import staging_buffer
from grug.errors import ConfigError
from grug.huggingface import names
from grug.huggingface.safetensors import encode_header
from grug.huggingface.transposing import transpose_into
from grug.pretrained.base import WEIGHTS
from grug.shapes import Weight

# A shard is one request to an object store, which takes at most 5 GiB and starts again after a fault.
SHARD_BYTES = 2 * 10**9
# Only a weight that was split over very many devices has larger bands. Its chunks are then read more than once.
_BAND_BYTES = SHARD_BYTES // 4
_READ_AHEAD_BYTES = 64 << 20
_THREADS = 4


@dataclass(frozen=True)
class Band:
    """Whole matrices or vectors of one weight, which follow one another in a shard."""

    leaf: Leaf
    box: Box
    is_transposed: bool
    tensors: dict[str, tuple[int, ...]]
    """Their names and shapes in the shard."""


def plan_shards(
    described: Mapping[str, Weight], leaves: Mapping[str, Leaf], model_type: str, dtype: str, limit: int = SHARD_BYTES
) -> dict[str, list[Band]]:
    """The bands of each file. Only a single tensor can make one larger than `limit` bytes."""
    templates, itemsize = names.published_templates(model_type), np.dtype(dtype).itemsize
    shards: list[list[Band]] = []
    room = 0
    # Vectors come last, so that the matrices start on page boundaries.
    for name, weight in sorted(described.items(), key=lambda item: -len(item[1].inner)):
        for band in _bands(name, weight, leaves[name], templates[name], min(limit, _BAND_BYTES) // itemsize):
            if (size := band.box.size * itemsize) > room:
                shards.append([])
                room = limit
            shards[-1].append(band)
            room -= size
    if len(shards) == 1:
        return {WEIGHTS: shards[0]}
    return {f"model-{number:05d}-of-{len(shards):05d}.safetensors": bands for number, bands in enumerate(shards, 1)}


def _bands(name: str, weight: Weight, leaf: Leaf, template: str, most: int) -> Iterator[Band]:
    inner, leading = weight.inner, len(weight.shape) - len(weight.inner)
    is_transposed = names.is_transposed(name, inner)
    for cell in Box.whole(leaf.shape).cells((*leaf.chunk[:leading], *inner)):
        for box in cell.runs(max(most, math.prod(inner))):
            indices = (np.add(box.start[:leading], offset).tolist() for offset in np.ndindex(box.shape[:leading]))
            shape = inner[::-1] if is_transposed else inner
            yield Band(leaf, box, is_transposed, {names.tensor_name(template, index): shape for index in indices})


class ShardWriter:
    """Gives the content of shards, from one checkpoint."""

    def __init__(self, loader: Loader, dtype: str) -> None:
        self._loader = loader
        self._dtype = np.dtype(dtype)
        self._pool = ThreadPoolExecutor(_THREADS, "grug-export")

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)

    def size(self, bands: Sequence[Band]) -> int:
        return len(self._header(bands)) + sum(map(self._nbytes, bands))

    def pieces(self, bands: Sequence[Band]) -> Iterator[memoryview]:
        """Each is valid until the next is asked for."""
        yield memoryview(self._header(bands))
        # The bands take turns in one buffer. Two of the usual size fit, so one is filled while the other is written.
        sizes = sorted(map(self._nbytes, bands))
        ring = staging_buffer(max(_READ_AHEAD_BYTES, sizes[-1], 2 * sizes[len(sizes) // 2]))
        started: deque[tuple[slice, list[Future[None]]]] = deque()

        def oldest() -> memoryview:
            span, fills = started.popleft()
            for fill in fills:
                fill.result()
            return ring[span].data

        end = 0
        for band in bands:
            start = end if end + self._nbytes(band) <= len(ring) else 0
            end = start + self._nbytes(band)
            while any(span.start < end and start < span.stop for span, _ in started):
                yield oldest()
            chunks = band.box.cells(band.leaf.chunk)
            fills = [self._pool.submit(self._fill, band, chunk, ring[start:end]) for chunk in chunks]
            started.append((slice(start, end), fills))
        while started:
            yield oldest()

    def _header(self, bands: Sequence[Band]) -> bytes:
        return encode_header({name: shape for band in bands for name, shape in band.tensors.items()}, self._dtype.name)

    def _nbytes(self, band: Band) -> int:
        return band.box.size * self._dtype.itemsize

    def _fill(self, band: Band, chunk: Box, buffer: np.ndarray) -> None:
        shape, target = band.box.shape, buffer.view(self._dtype)
        if band.is_transposed:
            target = target.reshape(*shape[:-2], shape[-1], shape[-2]).swapaxes(-1, -2)
        else:
            target = target.reshape(shape)

        def place(run: Box, data: np.ndarray) -> None:
            if (part := run.overlap(band.box)) is None:
                return
            into, source = target[part.within(band.box).index], data[part.within(run).index]
            if band.is_transposed:
                for index in np.ndindex(part.shape[:-2]):
                    transpose_into(into[index].T, source[index])
            else:
                into[...] = source

        # Damage may look like an overflow, so the checksum has its say first.
        overflows: list[str] = []
        with np.errstate(all="ignore", over="call", call=lambda kind, flag: overflows.append(kind)):
            self._loader.read_chunk(band.leaf, chunk, {}, shared=True, on_run=place)
        if overflows:
            raise ConfigError(
                f"--dtype {self._dtype.name}: {band.leaf.folder} has values that are too large for it. Use bfloat16."
            )
