"""Stores the output of a whole gang, which the supervisors send to the launcher, as one segment at a time."""

import threading
import time
from collections import defaultdict, deque
from collections.abc import Iterable
from typing import NamedTuple

from grug.rundir.directory import RunDirectory
from grug.rundir.output_format import Blocks, Piece, compress, encode_blocks, recompress
from grug.rundir.segments import Packer, Segments

MOST_UNWRITTEN_BYTES = 256 << 20
_BYTES_IN_A_SEGMENT = 32 << 20
# What Python needs to hold a block, besides its bytes.
_BYTES_FOR_EACH_BLOCK = 150
_DROPPED = b"[grug: storage was out of reach, and output from before this line is lost]\n"


class _Received(NamedTuple):
    attempt: int
    rank: int
    block: bytes

    @property
    def size(self) -> int:
        return len(self.block) + _BYTES_FOR_EACH_BLOCK


class OutputWriter:
    """`add` never waits for storage. Beyond `most_bytes`, the oldest output gives way, and the log says so."""

    def __init__(self, directory: RunDirectory, most_bytes: int = MOST_UNWRITTEN_BYTES) -> None:
        self._directory = directory
        self._most_bytes = most_bytes
        self._queue: deque[_Received] = deque()
        self._queued_bytes = 0
        self._dropped_at: dict[tuple[int, int], float] = {}
        self._queue_lock = threading.Lock()
        self._attempts: dict[int, _AttemptWriter] = {}
        self._writing = threading.Lock()

    def add(self, attempt: int, rank: int, block: bytes) -> None:
        with self._queue_lock:
            self._queue.append(received := _Received(attempt, rank, block))
            self._queued_bytes += received.size
            while self._queued_bytes > self._most_bytes:
                oldest = self._pop()
                self._dropped_at[oldest.attempt, oldest.rank] = round(time.time(), 3)

    def flush(self, *, last: bool = False) -> None:
        """Store all that has been added. After a StorageError, the next call goes on where this one stopped."""
        with self._writing:
            is_full = True
            self._write_sealed()
            while is_full:
                is_full = self._seal()
                self._write_sealed()
            for number, attempt in self._attempts.items():
                attempt.packer.write_if_due(ended=last or number < max(self._attempts))

    def unwritten(self) -> list[bytes]:
        """The blocks that storage is not known to have. This answers even while a write hangs."""
        with self._queue_lock:
            sealed = [block for number in sorted(self._attempts) for block in self._attempts[number].sealed.values()]
            return sealed + [received.block for received in self._queue]

    def _pop(self) -> _Received:
        self._queued_bytes -= self._queue[0].size
        return self._queue.popleft()

    def _seal(self) -> bool:
        """Make a segment of the oldest output, for each attempt that it is from. Returns whether more is waiting."""
        taken, size = [], 0
        with self._queue_lock:
            dropped_at, self._dropped_at = self._dropped_at, {}
            while self._queue and size < _BYTES_IN_A_SEGMENT:
                taken.append(self._pop())
                size += taken[-1].size
        notes = [
            _Received(number, rank, compress([Piece(rank, at, _DROPPED)])) for (number, rank), at in dropped_at.items()
        ]
        by_attempt = defaultdict(list)
        for received in notes + taken:
            by_attempt[received.attempt].append((received.rank, received.block))
        for number, blocks in by_attempt.items():
            if number not in self._attempts:
                self._attempts[number] = _AttemptWriter(self._directory.output(number))
            self._attempts[number].sealed = _join_by_rank(blocks)
        return size >= _BYTES_IN_A_SEGMENT

    def _write_sealed(self) -> None:
        # In order, since a follower leaves an attempt once the next has output.
        for number in sorted(self._attempts):
            self._attempts[number].write_sealed()


class _AttemptWriter:
    def __init__(self, segments: Segments) -> None:
        self.sealed: dict[int, bytes] = {}
        """The next segment. It stays as it is until it is written, since a failed try may have reached storage."""
        self.packer: Packer[dict[int, bytes]] = Packer(segments, self._encode_pack)
        self._segments = segments
        self._written = 0
        self._last_segment_of: dict[int, int] = {}

    def write_sealed(self) -> None:
        if not self.sealed:
            return
        data = self._encode(self.sealed)
        self._segments.store.create(self._segments.segment(self._written + 1).key, data)
        self._written += 1
        self._last_segment_of |= dict.fromkeys(self.sealed, self._written)
        self.packer.add(self._written, self.sealed, len(data))
        self.sealed = {}
        self.packer.write_if_due(ended=False)

    def _encode(self, by_rank: dict[int, bytes]) -> bytes:
        earlier = {rank: number for rank, number in self._last_segment_of.items() if rank not in by_rank}
        return encode_blocks(Blocks(by_rank, earlier))

    def _encode_pack(self, segments: list[dict[int, bytes]]) -> bytes:
        joined = _join_by_rank(pair for segment in segments for pair in segment.items())
        return self._encode({rank: recompress(block) for rank, block in joined.items()})


def _join_by_rank(blocks: Iterable[tuple[int, bytes]]) -> dict[int, bytes]:
    by_rank = defaultdict(list)
    for rank, block in blocks:
        by_rank[rank].append(block)
    return {rank: b"".join(own) for rank, own in by_rank.items()}
