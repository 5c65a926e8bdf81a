"""One rank's part of a snapshot: the files of a checkpoint, one after another in a block of shared memory.

It has the rank's share, and its own replica of each small leaf, so that most restores need nothing from other ranks.
The first page says where the index is. The index lists each file with its place and checksum, and marks those that are
this rank's to store. Nothing here needs JAX, so a supervisor can store a snapshot when its worker is gone.
"""

import json
import mmap
import os
import struct
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

from grug.checkpoint.arrays import manifest
from grug.checkpoint.arrays.manifest import CHECKSUM_BYTES, Damaged, checksum
from grug.storage import Store
from grug.storage.base import PAGE_BYTES

HEADER_BYTES = PAGE_BYTES
# Mapping all pages at once is far quicker than a fault for each.
MAP_FLAGS = mmap.MAP_SHARED | getattr(mmap, "MAP_POPULATE", 0)

# The offset, the size and the checksum of the index.
_HEADER = struct.Struct("<QQI")
_WRITE_THREADS = 8


class Part(NamedTuple):
    offset: int
    size: int
    crc: int
    own: bool
    """In a checkpoint, this rank is the one that writes it."""


@dataclass(frozen=True)
class Index:
    name: str
    rank: int
    process: int
    """The number that stands for this rank in the manifest."""
    chunks: Mapping[str, Part]
    files: Mapping[str, Part]


def finish(
    descriptor: int, end: int, head: tuple[str, int, int], chunks: Mapping[str, Part], files: Mapping[str, bytes]
) -> int:
    """Put `files` and the index after the chunks, which reach to `end`. Returns the size of the whole.

    `head` is the name, the rank and the process.
    """
    rank, parts, offset = head[1], {}, end
    for name, data in files.items():
        parts[name] = Part(offset, len(data), checksum(data), own=rank == 0 or name == manifest.extra_file(rank))
        offset += len(data)
    index = json.dumps([*head, chunks, parts]).encode()
    write_at(descriptor, b"".join([*files.values(), index]), end)
    write_at(descriptor, _HEADER.pack(offset, len(index), checksum(index)), 0)
    return offset + len(index)


def write_at(descriptor: int, data: bytes, offset: int) -> None:
    written = 0
    while written < len(data):
        written += os.pwrite(descriptor, memoryview(data)[written:], offset + written)


class Snapshot:
    """Reads a snapshot. It raises Damaged for whatever is not as it was written."""

    def __init__(self, descriptor: int, name: str, rank: int) -> None:
        size = os.fstat(descriptor).st_size
        self._place = f"rank {rank}'s part of the snapshot"
        if size < HEADER_BYTES:
            raise Damaged(f"{self._place} is empty")
        self.memory = memoryview(mmap.mmap(descriptor, size, MAP_FLAGS, mmap.PROT_READ))
        offset, length, crc = _HEADER.unpack_from(self.memory)
        index = self.checked("its index", Part(offset, length, crc, own=False)).tobytes()
        found_name, found_rank, process, *tables = json.loads(index) if index else ("", -1, -1)
        if (found_name, found_rank) != (name, rank):
            raise Damaged(f"{self._place} has been overwritten")
        chunks, files = ({file: Part(*part) for file, part in table.items()} for table in tables)
        self.index = Index(name, rank, process, chunks, files)

    def checked(self, name: str, part: Part) -> memoryview:
        data = self.memory[part.offset : part.offset + part.size]
        if len(data) != part.size or checksum(data) != part.crc:
            raise Damaged(f"{self._place}: {name} fails its checksum")
        return data

    # As a store has them, for the readers of a manifest. The folder of the checkpoint is left out of account.

    def read(self, key: str) -> bytes | None:
        name = key.partition("/")[2]
        return self.checked(name, part).tobytes() if (part := self.index.files.get(name)) else None

    def path(self, key: str) -> str:
        return self._place

    def store(self, store: Store, key: str, *, verify: bool) -> int:
        """Write this rank's share of the checkpoint at `key`, durably. Returns how many bytes that is."""
        index, failures = self.index, list[Exception]()
        chunks = {name: part for name, part in index.chunks.items() if part.own}
        files = {name: part for name, part in index.files.items() if part.own}
        listing = manifest.checksums_file(index.process)
        sums = manifest.seal({name: part.crc for name, part in chunks.items()})

        def pieces_of(name: str) -> list[memoryview]:
            if name == listing:
                return [memoryview(sums)]
            part = chunks.get(name) or files[name]
            data = self.checked(name, part) if verify else self.memory[part.offset : part.offset + part.size]
            return [data, memoryview(part.crc.to_bytes(CHECKSUM_BYTES, "little"))] if name in chunks else [data]

        def write(name: str) -> int:
            # After one failure the rest is skipped, so an outage costs a single timeout.
            try:
                pieces = [] if failures else pieces_of(name)
                if pieces:
                    store.upload(f"{key}/{name}", sum(map(len, pieces)), lambda: pieces)
                return sum(map(len, pieces))
            except Exception as error:
                failures.append(error)
                return 0

        names = [*chunks, *files, listing]
        with ThreadPoolExecutor(_WRITE_THREADS, "grug-write") as pool:
            size = sum(pool.map(write, names))
        if failures:
            raise failures[0]
        store.settle([f"{key}/{name}" for name in names])
        return size
