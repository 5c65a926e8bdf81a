"""Tests the run's storage in a folder that no run reads, and estimates the time of a save from the write rate."""

import mmap
import os
import random
import time
from collections import Counter
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from grug import shapes
from grug.config.resolved import Resolved
from grug.config.units import size
from grug.doctor.findings import Finding
from grug.errors import GrugError, StorageError
from grug.rundir.stored_config import open_directory
from grug.storage import Store, open_store
from grug.storage.base import DIRECT_BYTES, Source
from grug.text import clock

# A worker's save writes this many files at once.
_FILES = 8
_LARGEST_FILE = 16 << 20


@dataclass(frozen=True)
class Probe:
    """One node's part of the storage check.

    The methods run on the node, in the order below. Every node finishes one before any begins the next.
    """

    resolved: Resolved
    folder: str
    node: str
    number: int

    def claim(self) -> bool | Finding:
        """All nodes race to create one file."""
        try:
            return self._store().create(f"{self.folder}/claim", self.node.encode())
        except GrugError as error:
            return _failed(error)

    def read_claim(self) -> str | Finding:
        """The node that won, as seen from here."""
        try:
            store, key = self._store(), f"{self.folder}/claim"
            winner = store.read(key)
            if not winner:
                raise StorageError(f"{store.url} lost a file that was just written. Choose another run.dir.")
            if store.create(key, winner):
                return _NOT_EXCLUSIVE
            return winner.decode(errors="replace")
        except GrugError as error:
            return _failed(error)

    def measure(self) -> float | Finding:
        """Write as a save does, and read it back. Returns the bytes written in a second."""
        share = (checkpoint_bytes(self.resolved) or _FILES * _LARGEST_FILE) // self.resolved.config.cluster.nodes
        length = min(max(share // _FILES, DIRECT_BYTES), _LARGEST_FILE)
        # A mapping starts on a page boundary, as a save's buffers do.
        content = mmap.mmap(-1, length)
        content.write(random.Random().randbytes(length))
        keys = [f"{self.folder}/{self.number}/{index}" for index in range(_FILES)]

        def is_intact(source: Source, stored: int) -> bool:
            piece, offset = memoryview(bytearray(1 << 20)), 0
            while got := source.readinto(piece):
                if bytes(piece[:got]) != content[offset : offset + got]:
                    return False
                offset += got
            return offset == stored == length

        try:
            store = self._store()
            with ThreadPoolExecutor(_FILES) as pool:
                began = time.perf_counter()
                list(pool.map(lambda key: store.upload(key, length, lambda: [memoryview(content)]), keys))
                store.settle(keys)
                seconds = time.perf_counter() - began
                if not all(pool.map(lambda key: store.download(key, is_intact), keys)):
                    raise StorageError(f"{store.url} gave back other bytes than were written. Choose another run.dir.")
        except GrugError as error:
            return _failed(error)
        return _FILES * length / seconds

    def remove(self) -> Finding | None:
        try:
            store = self._store()
            # Each node deletes its own files first, so that hundreds of nodes do not all try to delete every file.
            store.delete(f"{self.folder}/{self.number}")
            store.delete(self.folder)
        except GrugError as error:
            return Finding("storage", "failed", f"{error} Then delete {self.folder}, if it is there.")
        return None

    def _store(self) -> Store:
        """The run's store or, if run.dir does not exist yet, the nearest folder above it that does.

        A run.dir created here could not be removed safely, because a run might have begun to use it.
        """
        store = open_directory(self.resolved).store
        if "://" in store.url:
            return store
        path = store.url
        while not os.path.lexists(path):
            path = os.path.dirname(path)
        return open_store(path)


_NOT_EXCLUSIVE = Finding(
    "storage",
    "failed",
    "one file was created twice, so two launchers could own the run. "
    "Put run.dir on storage with exclusive create: a POSIX filesystem, GCS, or S3 with conditional writes.",
)


def _failed(error: GrugError) -> Finding:
    return Finding("storage", "failed", str(error))


def judge_sharing(url: str, won: Mapping[str, bool], winners: Mapping[str, str]) -> dict[str, Finding]:
    """The failures. Nodes that share storage see one winner, and the largest such group counts as the right one."""
    groups = Counter(winners.values()).most_common(2)
    # With no largest group, nothing tells which side is wrong.
    majority = groups[0][0] if len(groups) == 1 or (groups and groups[0][1] > groups[1][1]) else None
    unshared = Finding(
        "storage",
        "failed",
        f"{url} is not the storage that other nodes see there. "
        "Mount one filesystem at that path on every node, or set run.dir to s3:// or gs://.",
    )
    failures = {node: unshared for node, winner in winners.items() if winner != majority}
    return failures | {node: _NOT_EXCLUSIVE for node, winner in winners.items() if won[node] and winner != node}


def checkpoint_bytes(resolved: Resolved) -> int | None:
    config = resolved.config
    return config.memory.checkpoint if config.run.command else shapes.state_bytes(config, resolved.mesh).checkpoint


def estimate_save(resolved: Resolved, rates: Mapping[str, float]) -> tuple[Finding, dict[str, Any] | None]:
    """Each node writes an even share, and the save ends when the slowest has."""
    if not rates:
        return Finding("save", "skipped", "no node could measure the storage."), None
    config, total = resolved.config, checkpoint_bytes(resolved)
    slowest = min(rates, key=rates.__getitem__)
    rate = f"{size(rates[slowest])}/s"
    if len(rates) > 1:
        rate += f" on the slowest node, {slowest}"
    seconds = None if total is None else total / config.cluster.nodes / rates[slowest]
    figures = {"checkpoint_bytes": total, "seconds": seconds, "bytes_per_second": dict(rates)}
    if total is None or seconds is None:
        return Finding("save", "skipped", f"writes go at {rate}. Set memory.checkpoint for a save's time."), figures
    detail = f"about {f'{seconds:.2f} s' if seconds < 10 else clock(seconds)} for {size(total)}, at {rate}"
    if (every := config.checkpoint.every_time) and seconds > every:
        advice = "Save less often, or put run.dir on faster storage."
        return Finding("save", "failed", f"{detail}: over checkpoint.every_time={every.text()}. {advice}"), figures
    return Finding("save", "ok", detail), figures
