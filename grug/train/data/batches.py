"""The batch of each step, of which every process reads only the rows for its own devices."""

import hashlib
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Self

import jax
import numpy as np
from jax.sharding import Sharding

from grug.config.sections.data import DataConfig
from grug.model.transformer import Batch
from grug.train.data.corpus import READ_THREADS, Corpus
from grug.train.data.mixture import Mixture
from grug.train.data.sources import PATHS_KEY, source_key

# Four rounds of a Feistel network with a good hash give a permutation that looks random.
FEISTEL_ROUNDS = 4


ReadRow = Callable[[int, int], np.ndarray]
"""Gets a batch's number and a row, and gives up to sequence + 1 ids. Padding fills the rest."""


class Batches:
    """Gives each step its batch, and reads the next one while the step runs."""

    def __init__(self, read: ReadRow, shape: tuple[int, int], sharding: Sharding, *, is_remote: bool = False) -> None:
        self._read_row, self._shape, self._sharding = read, shape, sharding
        self._reader = ThreadPoolExecutor(1, thread_name_prefix="grug-batches")
        self._requests = ThreadPoolExecutor(READ_THREADS, thread_name_prefix="grug-rows") if is_remote else None
        self._prefetched: dict[int, Future[Batch]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._reader.shutdown(cancel_futures=True)
        if self._requests:
            self._requests.shutdown()

    def take(self, step: int) -> Batch:
        """The batch of `step`, counted from 1."""
        wanted = self._prefetched.get(step) or self._reader.submit(self._read, step)
        self._prefetched = {step + 1: self._reader.submit(self._read, step + 1)}
        return wanted.result()

    def _read(self, step: int) -> Batch:
        shape = self._shape
        own = {
            device: range(shape[0])[index[0]]
            for device, index in self._sharding.addressable_devices_indices_map(shape).items()
            if index is not None
        }

        def join(rows: np.ndarray) -> jax.Array:
            parts = jax.device_put(np.split(rows, len(own)), list(own))
            return jax.make_array_from_single_device_arrays(shape, self._sharding, parts)

        rows = [row for each in own.values() for row in each]
        ids, mask = np.zeros((len(rows), shape[1] + 1), np.int32), np.zeros((len(rows), shape[1]), bool)
        each_row = self._requests.map if self._requests else map
        for place, read in enumerate(each_row(partial(self._read_row, step), rows)):
            ids[place, : len(read)], mask[place, : max(len(read) - 1, 0)] = read, True
        return Batch(join(ids[:, :-1]), join(ids[:, 1:]), join(mask))


def training_batches(corpora: Mapping[str, Corpus], data: DataConfig, seed: int, sharding: Sharding) -> Batches:
    """A batch depends only on the corpora, the seed and the step. Masked rows follow it where the devices need them."""
    stages = {step: {source_key(n): weight for n, weight in each.items()} for step, each in data.stages().items()}
    mixture = Mixture(stages if data.sources else {1: {PATHS_KEY: 1}}, data.batch)

    def read(step: int, row: int) -> np.ndarray:
        if row >= data.batch:
            return np.zeros(0, np.int32)
        first = (step - 1) * data.batch
        # The sources take turns, which would give a device the same one in every step.
        position = first + (window_at(first + row, data.batch, seed) if mixture.is_mixed(first) else row)
        key, earlier = mixture.locate(position)
        # Neighbouring windows share one token: the last target of one is the first input of the next.
        windows = (corpora[key].tokens - 1) // data.sequence
        return corpora[key].read(window_at(earlier, windows, seed) * data.sequence, data.sequence + 1)

    is_remote = any(corpus.is_remote for corpus in corpora.values())
    return Batches(read, batch_shape(data, sharding), sharding, is_remote=is_remote)


def batch_shape(data: DataConfig, sharding: Sharding) -> tuple[int, int]:
    """With its padding.

    That comes last, and is not spread over the devices: an expert's capacity follows from a device's rows, so devices
    that are full drop about the share that they would drop without padding.
    """
    return data.batch + data.padding_rows(sharding.num_devices), data.sequence


def window_at(position: int, windows: int, seed: int) -> int:
    """Which of the corpus's windows is read `position`-th, from 0.

    Each epoch reads every window once, in a new order. The shuffle is computed, so it needs no table and no state.
    """
    epoch, index = divmod(position, windows)
    half = max(1, ((windows - 1).bit_length() + 1) // 2)
    mask = (1 << half) - 1
    # The network permutes up to four times as many numbers as there are windows. Applying it again until the result
    # is in range (cycle walking) is still a permutation.
    while True:
        left, right = index >> half, index & mask
        for turn in range(FEISTEL_ROUNDS):
            digest = hashlib.blake2b(f"{seed} {epoch} {turn} {right}".encode(), digest_size=8).digest()
            left, right = right, left ^ (int.from_bytes(digest, "little") & mask)
        index = left << half | right
        if index < windows:
            return index
