"""Keeps compiled programs in storage that every node reaches. No fault of that storage fails or holds up a worker.

An entry is `programs/KEY`, with its checksum in front. Since a store tells neither sizes nor times, each has an empty
file `index/TIME-SIZE-MILLISECONDS-KEY` beside it, from which the cache is pruned.
"""

import contextlib
import functools
import hashlib
import math
import platform
import queue
import re
import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from grug.checkpoint.arrays.manifest import CHECKSUM_BYTES, checksum
from grug.errors import StorageError
from grug.storage import Store

DEFAULT_LIMIT = 8 << 30

# An entry counts as at least this large, which bounds their number too.
_SMALLEST_WEIGHT = 512 << 10
_QUICK_MILLISECONDS = 1000
_INDEX_NAME = re.compile(r"(\d+)-(\d+)-(\d+)-([0-9a-f]{64})")
_READ_SECONDS = 5.0
_PAUSE_SECONDS = 30.0
_CLOSE_SECONDS = 5.0
_MOST_UNWRITTEN_BYTES = 2 << 30
# A low estimate of the speed of an upload.
_BYTES_PER_SECOND = 20 << 20


@dataclass(frozen=True)
class _Entry:
    key: str
    data: bytes
    seconds: float
    replaces: bool


class CompileCache:
    """One rank's view of the cache, for a whole launch. Any thread may use it. Writes happen in the background."""

    def __init__(self, store: Store, limit: int, rank: int, world_size: int, warn: Callable[[str], None]) -> None:
        self._store, self._limit, self._rank, self._world_size, self._warn = store, limit, rank, world_size, warn
        self._unwritten: dict[str, _Entry] = {}
        self._found: set[str] = set()
        self._paused_until = -math.inf
        self._has_warned = False
        # Rank 0 prunes after its first write, and every rank once it has added its part of a quarter of the limit.
        self._added = limit if rank == 0 else 0
        self._writes: queue.SimpleQueue[_Entry | None] = queue.SimpleQueue()
        self._writer = threading.Thread(target=self._keep_writing, name="grug-compile-cache", daemon=True)
        self._writer.start()

    def load(self, program: str) -> bytes | None:
        key = _key(program)
        if (entry := self._unwritten.get(key)) is not None:
            return entry.data
        if time.monotonic() < self._paused_until:
            return None
        try:
            stored = self._store.within(_READ_SECONDS).read(f"programs/{key}")
        except StorageError as error:
            self._failed(error)
            # It may be this entry alone that cannot be read.
            self._found.add(key)
            return None
        if stored is None:
            return None
        self._found.add(key)
        data = stored[CHECKSUM_BYTES:]
        return data if stored[:CHECKSUM_BYTES] == _seal(key, data) else None

    def store(self, program: str, data: bytes, seconds: float) -> None:
        key, backlog = _key(program), sum(len(entry.data) for entry in list(self._unwritten.values()))
        if _weight(len(data)) <= self._limit and backlog < _MOST_UNWRITTEN_BYTES:
            # A program that was found, and compiled all the same, was torn or could not be loaded.
            entry = self._unwritten[key] = _Entry(key, data, seconds, replaces=key in self._found)
            self._writes.put(entry)

    def close(self) -> None:
        self._writes.put(None)
        self._writer.join(_CLOSE_SECONDS)

    def _keep_writing(self) -> None:
        while (entry := self._writes.get()) is not None:
            try:
                self._write(entry)
            except StorageError as error:
                self._failed(error)
            self._unwritten.pop(entry.key, None)

    def _write(self, entry: _Entry) -> None:
        name, size = f"programs/{entry.key}", len(entry.data)
        # On accelerators all ranks have the same entry. Higher ranks wait longer, and then find it there.
        time.sleep(math.log2(self._rank + 1) * size / _BYTES_PER_SECOND)
        if not entry.replaces and self._store.exists(name):
            return
        # The index comes first, so that no entry escapes pruning.
        self._store.write(f"index/{time.time_ns() // 1000}-{size}-{round(1000 * entry.seconds)}-{entry.key}", b"")
        self._store.write(name, _seal(entry.key, entry.data) + entry.data)
        self._added += _weight(size)
        if 4 * self._world_size * self._added >= self._limit:
            self._added = 0
            for key, index_names in _to_evict(self._store.list("index"), self._limit).items():
                for each in (f"programs/{key}", *(f"index/{index_name}" for index_name in index_names)):
                    self._store.delete(each)

    def _failed(self, error: StorageError) -> None:
        if error.passing:
            # Otherwise each of a start's many small programs would wait for the outage in turn.
            self._paused_until = time.monotonic() + _PAUSE_SECONDS
        if not self._has_warned:
            self._has_warned = True
            self._warn(f"recovery.compile_cache cannot be used, so a restart may compile again: {error}")


def _to_evict(index: Iterable[str], limit: int) -> dict[str, list[str]]:
    """The keys that do not fit, each with its names in the index. Quick compiles go first, and then the oldest."""
    names: dict[str, list[str]] = {}
    entries: dict[str, tuple[bool, int, int]] = {}
    for match in filter(None, map(_INDEX_NAME.fullmatch, sorted(index))):
        written, size, milliseconds = map(int, match.groups()[:3])
        names.setdefault(match[4], []).append(match[0])
        entries[match[4]] = milliseconds >= _QUICK_MILLISECONDS, written, _weight(size)
    excess, evicted = sum(weight for *_, weight in entries.values()) - limit, {}
    for key in sorted(entries, key=entries.__getitem__):
        if excess > 0:
            excess, evicted[key] = excess - entries[key][-1], names[key]
    return evicted


def _weight(size: int) -> int:
    return max(size, _SMALLEST_WEIGHT)


def _seal(key: str, data: bytes) -> bytes:
    """It covers the key, so that an entry under another's name fails too."""
    return checksum(data, checksum(key.encode())).to_bytes(CHECKSUM_BYTES, "little")


def _key(program: str) -> str:
    return hashlib.sha256(f"{program} {_processor()}".encode(errors="surrogatepass")).hexdigest()


@functools.cache
def _processor() -> str:
    """A program may hold code for the host, which another kind of processor could not run."""
    features = None
    with contextlib.suppress(OSError):
        features = re.search(r"^(?:flags|Features)\s*:(.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return " ".join([platform.machine(), *sorted(features[1].split() if features else ())])
