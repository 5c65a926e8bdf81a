"""Reads a Hugging Face model onto a mesh, as the built-in trainer's `params`.

A few threads each read some rows of the stored matrices, transpose them, and paste them into the shards on the devices.
So the host holds only a few buffers, whatever the size of the model.
"""

import itertools
import math
import os
import sys
import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, Sharding, SingleDeviceSharding

from grug.checkpoint.arrays import transfer
from grug.checkpoint.arrays.grid import Box
from grug.checkpoint.arrays.manifest import Damaged
from grug.checkpoint.arrays.staging import as_bytes, staging_buffer
from grug.checkpoint.arrays.targets import on_single_devices
from grug.config.schema import LaunchConfig
from grug.config.sections.data import BYTE_TOKENIZER, BYTE_VOCAB
from grug.errors import ConfigError
from grug.huggingface.locating import checked_weights
from grug.huggingface.stored import StoredWeight
from grug.huggingface.transposing import transpose_into
from grug.pretrained.base import CONFIG, Folder
from grug.pretrained.folders import open_folder
from grug.storage.retry import OnRetry

_PREFIX = "params."
# A disk is kept busy by fewer threads than a network, whose requests spend their time waiting.
_DISK_THREADS, _NETWORK_THREADS = 4, 16
_PIECE_BYTES = 4 << 20
# Up to this size, a process's part of an array is put together on the host. Pasting takes compiles, for each device.
_ON_HOST_BYTES = 64 << 20


def open_source(url: str, config: LaunchConfig, on_retry: OnRetry | None = None) -> "HuggingFaceSource":
    folder = open_folder(url, os.environ, config.faults.start_timeout, on_retry)
    weights = checked_weights(folder, config)
    if weights is None:
        raise ConfigError(
            f"run.init_from: {folder.path(CONFIG)} does not exist on this node. Put the model where every node sees it."
        )
    if config.run.command is None and jax.process_index() == 0:
        for warning in _warnings(config):
            print(f"warning: {warning}", file=sys.stderr, flush=True)
    return HuggingFaceSource(folder, weights)


def _warnings(config: LaunchConfig) -> Iterator[str]:
    model = config.trainer.model
    if model.capacity_factor is not None:
        yield (
            f"trainer.model.capacity_factor={model.capacity_factor} can drop tokens, which the imported model never "
            "does. Set it to null to compute the same."
        )
    if config.trainer.data.tokenizer == BYTE_TOKENIZER and model.vocab > BYTE_VOCAB:
        yield (
            f"trainer.data.tokenizer={BYTE_TOKENIZER}, but the imported model has {model.vocab:,} tokens. "
            "Set it to the tokenizer that the model was trained with."
        )


class HuggingFaceSource:
    """A `ForeignSource`."""

    subtrees: tuple[str, ...] = ("params",)

    def __init__(self, folder: Folder, weights: Mapping[str, StoredWeight]) -> None:
        self.place = folder.url
        self._folder = folder
        self._weights = {_PREFIX + name: weight for name, weight in weights.items()}

    def arrays(self) -> dict[str, jax.ShapeDtypeStruct]:
        return {
            name: jax.ShapeDtypeStruct(weight.shape, jnp.result_type(*{part.dtype for part in weight.parts.values()}))
            for name, weight in self._weights.items()
        }

    def read(self, wanted: Mapping[str, jax.ShapeDtypeStruct]) -> dict[str, Any]:
        reader = _Reader(self._folder)
        try:
            # In one order on every rank, since an array may take a collective.
            with on_single_devices():
                return {name: reader.array(self._weights[name], wanted[name]) for name in sorted(wanted)}
        finally:
            reader.pool.shutdown(cancel_futures=True)


class _Reader:
    def __init__(self, folder: Folder) -> None:
        self.pool = ThreadPoolExecutor(_NETWORK_THREADS if "://" in folder.url else _DISK_THREADS, "grug-read")
        self._folder = folder
        self._buffers = threading.local()

    def array(self, weight: StoredWeight, like: jax.ShapeDtypeStruct) -> Any:
        if like.sharding is None:
            whole = np.empty(weight.shape, like.dtype)
            self._fill(weight, {Box.whole(weight.shape): whole})
            return whole
        is_offloaded = transfer.is_host_memory(like.sharding)
        on_devices = like.sharding.with_memory_kind("device") if is_offloaded else like.sharding
        as_read = _by_stored_rows(weight, on_devices)
        array = self._on_devices(weight, np.dtype(like.dtype), as_read)
        if as_read is not on_devices:
            array = jax.jit(_same, out_shardings=on_devices)(array)
        if is_offloaded:
            array = jax.jit(_same, out_shardings=like.sharding)(array)
        return array.block_until_ready()

    def _on_devices(self, weight: StoredWeight, dtype: np.dtype, sharding: Sharding) -> jax.Array:
        shards = [
            _Shard(Box.of(index or (), weight.shape), device)
            for device, index in sharding.addressable_devices_indices_map(weight.shape).items()
        ]

        def place(box: Box, data: np.ndarray) -> None:
            for shard in shards:
                if common := shard.box.overlap(box):
                    shard.place(data[common.within(box).index], common)

        def paste(piece: Box) -> None:
            self._read(weight, piece, data := self._buffer("piece", piece.shape, dtype))
            place(piece, data)

        # Shards that differ only in their stored columns are read together.
        rows = list(dict.fromkeys(_whole_rows(weight, shard.box) for shard in shards))
        if len(rows) * rows[0].size * dtype.itemsize <= _ON_HOST_BYTES:
            buffers = dict(zip(rows, self._buffer("shards", (len(rows), *rows[0].shape), dtype), strict=True))
            self._fill(weight, buffers)
            list(self.pool.map(place, rows, buffers.values()))
        else:
            in_turn = zip(*(_pieces(weight, box, dtype.itemsize) for box in rows), strict=True)
            list(self.pool.map(paste, itertools.chain.from_iterable(in_turn)))
        return jax.make_array_from_single_device_arrays(weight.shape, sharding, [shard.array for shard in shards])

    def _fill(self, weight: StoredWeight, buffers: Mapping[Box, np.ndarray]) -> None:
        reads = [
            self.pool.submit(self._read, weight, piece, buffer[piece.within(box).index])
            for box, buffer in buffers.items()
            for piece in _pieces(weight, box, buffer.itemsize)
        ]
        for read in reads:
            read.result()

    def _read(self, weight: StoredWeight, piece: Box, target: np.ndarray) -> None:
        """Fill `target` with a piece of the trainer's array, which spans whole rows of the stored matrices."""
        leading = len(next(iter(weight.parts)))
        axis = -1 if weight.is_transposed else leading
        for offset in np.ndindex(piece.shape[:leading]):
            part = weight.parts[tuple(a + b for a, b in zip(piece.start, offset, strict=False))]
            rows = self._buffer("rows", (piece.shape[axis], *part.shape[1:]), jnp.dtype(part.dtype))
            start = part.start + piece.start[axis] * (part.nbytes // part.shape[0])
            found = self._folder.read_into(part.file, start, as_bytes(rows))
            if found != rows.nbytes:
                fault = "is missing" if found is None else "ends early"
                raise Damaged(f"{self._folder.path(part.file)} {fault}. Get that file again.")
            if weight.is_transposed:
                transpose_into(target[offset], rows)
            else:
                target[offset] = rows

    def _buffer(self, purpose: str, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        """This thread's own. Using it again saves the page faults of a fresh one."""
        size, held = math.prod(shape) * dtype.itemsize, vars(self._buffers)
        if purpose not in held or len(held[purpose]) < size:
            held[purpose] = staging_buffer(max(size, _PIECE_BYTES))
        return held[purpose][:size].view(dtype).reshape(shape)


class _Shard:
    """One device's part of an array, put together from pieces."""

    def __init__(self, box: Box, device: Any) -> None:
        self.box = box
        self.array: Any = None
        self._device = device
        self._lock = threading.Lock()

    def place(self, data: np.ndarray, part: Box) -> None:
        """Nothing refers to `data` afterwards."""
        with self._lock, on_single_devices():
            if part == self.box:
                self.array = transfer.copy_in(data, SingleDeviceSharding(self._device))
                return
            if self.array is None:
                self.array = transfer.zeros_on(self.box.shape, data.dtype, self._device)
            self.array = transfer.paste(self.array, data, part.within(self.box).start)


def _column_axis(weight: StoredWeight) -> int:
    """The axis of the trainer's array along which a file's bytes are consecutive."""
    return len(weight.shape) - (2 if weight.is_transposed else 1)


def _is_vector(weight: StoredWeight) -> bool:
    return len(next(iter(weight.parts.values())).shape) == 1


def _whole_rows(weight: StoredWeight, box: Box) -> Box:
    axis = _column_axis(weight)
    start, shape = list(box.start), list(box.shape)
    start[axis], shape[axis] = 0, weight.shape[axis]
    return Box(tuple(start), tuple(shape))


def _pieces(weight: StoredWeight, box: Box, itemsize: int) -> Iterator[Box]:
    """Cuts a box of whole stored rows into smaller ones."""
    swap = partial(_swapped, weight)
    limit = max(_PIECE_BYTES // itemsize, weight.shape[_column_axis(weight)])
    for run in Box(swap(box.start), swap(box.shape)).runs(limit):
        yield Box(swap(run.start), swap(run.shape))


def _swapped(weight: StoredWeight, axes: tuple[int, ...]) -> tuple[int, ...]:
    return (*axes[:-2], axes[-1], axes[-2]) if weight.is_transposed else axes


def _by_stored_rows(weight: StoredWeight, sharding: Sharding) -> Sharding:
    """A sharding in which each process reads only its share of the file.

    One that splits the stored columns would take a request for every row, or else every process would read every row.
    So the same devices split the rows instead, where those divide, and then trade parts.
    """
    if sharding.is_fully_addressable or not isinstance(sharding, NamedSharding) or _is_vector(weight):
        return sharding
    rank, column = len(weight.shape), _column_axis(weight)
    row = rank - 1 if weight.is_transposed else rank - 2
    spec = [(axes,) if isinstance(axes, str) else tuple(axes or ()) for axes in sharding.spec]
    spec += [()] * (rank - len(spec))
    ways = math.prod(sharding.mesh.shape[axis] for axis in spec[row] + spec[column])
    if not spec[column] or weight.shape[row] % ways:
        return sharding
    spec[row], spec[column] = spec[row] + spec[column], ()
    return sharding.update(spec=PartitionSpec(*(axes or None for axes in spec)))


def _same(array: jax.Array) -> jax.Array:
    return array
