"""How workers' output is stored: as lines of JSON, compressed rank by rank, behind an index.

The index is a frame that zstd skips, so `zstd -dc` reads a whole object, while grug can fetch one rank's block alone.
"""

import io
import json
import struct
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import zstandard

from grug.storage import Store

DAMAGE = (zstandard.ZstdError, struct.error, ValueError, LookupError, TypeError)
"""What the readers here raise for bytes that grug did not write."""

_SKIPPABLE_FRAME = 0x184D2A50
_FRAME_HEADER = struct.Struct("<II")
# One request for this much gets the index, and with a small gang the blocks too.
_FIRST_READ_BYTES = 64 << 10


class Piece(NamedTuple):
    """What a rank wrote at one moment: whole lines, unless a line is very long or its process ended."""

    rank: int
    time: float | None
    """By its node's clock. Format 1 stored none."""
    data: bytes
    bulk: int | None = None
    """If set, this piece only stands for those in the rank's bulk file of that number."""


class Blocks(NamedTuple):
    """The content of a segment or a pack."""

    by_rank: Mapping[int, bytes]
    earlier: Mapping[int, int]
    """For each rank that has no block here, the last segment in which it has one."""


def compress(pieces: Iterable[Piece]) -> bytes:
    """A block. Blocks of one rank that are joined end to end are a block too."""
    lines = []
    for piece in pieces:
        content = {"bulk": piece.bulk} if piece.bulk else {"text": piece.data.decode(errors="surrogateescape")}
        lines.append(json.dumps({"rank": piece.rank, "time": piece.time, **content}))
    return _compressor().compress("\n".join([*lines, ""]).encode())


def decompress(block: bytes) -> Iterator[Piece]:
    for line in io.BufferedReader(_reader(block)):
        record = json.loads(line)
        data = record.get("text", "").encode(errors="surrogateescape")
        yield Piece(record["rank"], record["time"], data, record.get("bulk"))


def recompress(block: bytes) -> bytes:
    """Many small blocks repeat each other, and take far less room as one."""
    whole = io.BytesIO()
    _compressor().copy_stream(_reader(block), whole)
    return whole.getvalue()


def encode_blocks(blocks: Blocks) -> bytes:
    ranks = sorted(blocks.by_rank)
    sizes = [(rank, len(blocks.by_rank[rank])) for rank in ranks]
    index = _compressor().compress(json.dumps({"sizes": sizes, "earlier": sorted(blocks.earlier.items())}).encode())
    return b"".join([_FRAME_HEADER.pack(_SKIPPABLE_FRAME, len(index)), index, *map(blocks.by_rank.__getitem__, ranks)])


def read_blocks(store: Store, key: str, rank: int | None) -> Blocks:
    """The block of one rank, or with None of all."""
    head = (store.read(key) if rank is None else store.read_range(key, 0, _FIRST_READ_BYTES)) or b""

    def span(start: int, size: int) -> bytes:
        end = start + size
        data = head[start:end] if end <= len(head) else store.read_range(key, start, end)
        if data is None or len(data) < size:
            raise ValueError(f"{key} is cut short")
        return data

    index_size = _FRAME_HEADER.unpack_from(head)[1]
    index = json.loads(zstandard.decompress(span(_FRAME_HEADER.size, index_size)))
    by_rank, start = {}, _FRAME_HEADER.size + index_size
    for each, size in index["sizes"]:
        if rank in (None, each):
            by_rank[each] = span(start, size)
        start += size
    return Blocks(by_rank, dict(index["earlier"]))


def verify(blocks: Blocks) -> None:
    """Raise unless every block passes its checksum."""
    reader = _reader(b"".join(blocks.by_rank.values()))
    while reader.read(1 << 20):
        pass


def _compressor() -> zstandard.ZstdCompressor:
    return zstandard.ZstdCompressor(write_checksum=True)


def _reader(block: bytes) -> zstandard.ZstdDecompressionReader:
    return zstandard.ZstdDecompressor().stream_reader(block, read_across_frames=True)
