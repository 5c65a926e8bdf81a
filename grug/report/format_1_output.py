"""Reads the output of an attempt that was stored in format 1, where each rank wrote segments of its own."""

from collections.abc import Iterator

from grug.rundir.concurrent_reads import concurrently
from grug.rundir.directory import RunDirectory
from grug.rundir.output_format import Piece
from grug.rundir.segments import PAGE, Part


class Format1Output:
    """Like `StoredOutput`, but no times were stored, so `backward` too goes rank by rank."""

    def __init__(self, directory: RunDirectory, attempt: int, rank: int | None) -> None:
        self._directory = directory
        self._attempt = attempt
        self._rank = rank
        self._ends: dict[int, int] = {}

    def whole(self) -> Iterator[Piece]:
        return self.new()

    def backward(self) -> Iterator[Piece]:
        def newest_first() -> Iterator[tuple[int, Part]]:
            for rank, end in concurrently(self._end_of, reversed(self._ranks()), at_first=1):
                segments = self._directory.format_1_output(self._attempt, rank)
                yield from ((rank, segments.segment(number)) for number in range(end, 0, -1))

        return concurrently(self._read, newest_first(), at_first=2)

    def skip_to_end(self) -> None:
        """Have `new` go on from here, and `backward` go back from here."""
        self._ends = dict(concurrently(self._end_of, self._ranks()))

    def new(self) -> Iterator[Piece]:
        def unread(rank: int) -> list[tuple[int, Part]]:
            parts = self._directory.format_1_output(self._attempt, rank).after(self._ends.get(rank, 0))
            if parts:
                self._ends[rank] = parts[-1].last
            return [(rank, part) for part in parts]

        return concurrently(self._read, (each for found in concurrently(unread, self._ranks()) for each in found))

    def _ranks(self) -> list[int]:
        return self._directory.format_1_ranks(self._attempt) if self._rank is None else [self._rank]

    def _end_of(self, rank: int) -> tuple[int, int]:
        """The rank and its last segment. Rank 0 wrote 600,000 a week, so it is found by bisection, not by listing."""
        if rank in self._ends:
            return rank, self._ends[rank]
        segments = self._directory.format_1_output(self._attempt, rank)

        def exists(number: int) -> bool:
            return segments.store.read_range(segments.segment(number).key, 0, 1) is not None

        low, high = 0, PAGE
        while exists(high):
            low, high = high, 4 * high
        while high - low > PAGE:
            middle = (low + high) // 2
            low, high = (middle, high) if exists(middle) else (low, middle)
        return rank, max((part.last for part in segments.after(low)), default=low)

    def _read(self, wanted: tuple[int, Part]) -> Piece:
        rank, part = wanted
        return Piece(rank, None, self._directory.store.read(part.key) or b"")
