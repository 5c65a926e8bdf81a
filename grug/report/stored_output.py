"""Reads one attempt's stored output: all of it, its end, or what is new."""

import heapq
import tempfile
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import chain, groupby

from grug.rundir.concurrent_reads import concurrently
from grug.rundir.directory import RunDirectory
from grug.rundir.output_format import DAMAGE, Blocks, Piece, compress, decompress, read_blocks, verify
from grug.rundir.segments import Part

_SPOOLED_IN_MEMORY_BYTES = 64 << 20
_BULK_FILES_AT_ONCE = 8


class StoredOutput:
    """The output of `rank`, or with None of every rank. `new` goes on after `whole` or `backward`."""

    def __init__(self, directory: RunDirectory, attempt: int, rank: int | None) -> None:
        self._directory = directory
        self._attempt = attempt
        self._rank = rank
        self._segments = directory.output(attempt)
        self._end = 0

    def whole(self) -> Iterator[Piece]:
        """Rank after rank. Each object is fetched once, so the later ranks' blocks wait in a temporary file."""
        first_rank = self._rank or 0
        places = defaultdict(list)
        with tempfile.SpooledTemporaryFile(_SPOOLED_IN_MEMORY_BYTES) as spool:
            for blocks in concurrently(self._read, self._taken(self._segments.fewest_parts())):
                for rank, block in blocks.by_rank.items():
                    if rank == first_rank:
                        yield from self._with_bulk(_pieces(rank, block))
                    else:
                        places[rank].append((spool.tell(), spool.write(block)))
            for rank in sorted(places):
                for start, size in places[rank]:
                    spool.seek(start)
                    yield from self._with_bulk(_pieces(rank, spool.read(size)))

    def backward(self) -> Iterator[Piece]:
        """Newest first. Little more is fetched than the caller takes."""
        if self._rank is None:
            # Every segment has something to show, so a pack would mostly be fetched for nothing.
            self._end = self._segments.last()
            newest_first = concurrently(self._read, map(self._segments.segment, range(self._end, 0, -1)), at_first=2)
        else:
            newest_first = self._backward_for(self._rank, self._taken(self._segments.fewest_parts()))
        return self._reversed(newest_first)

    def new(self) -> Iterator[Piece]:
        """What has been stored since the last call, in the order of its times."""
        for blocks in concurrently(self._read, self._taken(self._segments.after(self._end))):
            yield from self._with_bulk(_by_time(blocks))

    def _taken(self, parts: list[Part]) -> list[Part]:
        self._end = parts[-1].last if parts else self._end
        return parts

    def _reversed(self, newest_first: Iterable[Blocks]) -> Iterator[Piece]:
        for blocks in newest_first:
            for piece in reversed(list(_by_time(blocks))):
                yield from reversed(list(self._with_bulk([piece]))) if piece.bulk else [piece]

    def _backward_for(self, rank: int, parts: list[Part]) -> Iterator[Blocks]:
        firsts = [part.first for part in parts]
        wanted = self._end

        def candidates() -> Iterator[Part]:
            index = len(firsts)
            while (index := min(index, bisect_right(firsts, wanted)) - 1) >= 0:
                yield parts[index]

        for blocks in concurrently(self._read, candidates(), at_first=2):
            if rank in blocks.by_rank:
                yield blocks
            else:
                # A rank may have been silent for weeks. The index says where it was last heard.
                wanted = blocks.earlier.get(rank, 0)

    def _read(self, part: Part) -> Blocks:
        try:
            blocks = read_blocks(self._segments.store, part.key, self._rank)
            if part.is_pack:
                verify(blocks)
            return blocks
        except DAMAGE:
            if not part.is_pack:
                rank = self._rank or 0
                return Blocks({rank: compress([_damage_note(rank, part.key)])}, {})
        segments = list(concurrently(self._read, self._segments.between(part.first, part.last)))
        by_rank: dict[int, bytes] = defaultdict(bytes)
        for rank, block in chain.from_iterable(each.by_rank.items() for each in segments):
            by_rank[rank] += block
        return Blocks(by_rank, segments[0].earlier)

    def _with_bulk(self, pieces: Iterable[Piece]) -> Iterator[Piece]:
        def read(reference: Piece) -> Iterable[Piece]:
            block = self._directory.bulk_output(self._attempt, reference.rank, reference.bulk or 0)
            return _pieces(reference.rank, block) if block else [_damage_note(reference.rank, "a bulk file")]

        for are_references, run in groupby(pieces, lambda piece: piece.bulk is not None):
            if are_references:
                yield from chain.from_iterable(concurrently(read, run, at_most=_BULK_FILES_AT_ONCE))
            else:
                yield from run


def merged_by_time(ranks: Iterable[Iterable[Piece]]) -> Iterator[Piece]:
    """Unlike a sort, this keeps each rank's own order even if its clock is set back."""
    return iter(heapq.merge(*ranks, key=lambda piece: piece.time or 0))


def _by_time(blocks: Blocks) -> Iterator[Piece]:
    return merged_by_time(_pieces(*pair) for pair in blocks.by_rank.items())


def _pieces(rank: int, block: bytes) -> Iterator[Piece]:
    try:
        yield from decompress(block)
    except DAMAGE:
        yield _damage_note(rank, "a block")


def _damage_note(rank: int, what: str) -> Piece:
    return Piece(rank, None, f"[grug: {what} is missing or damaged, so some output is left out here]\n".encode())
