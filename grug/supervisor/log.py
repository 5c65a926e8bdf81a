"""Sends a worker's output on its way to storage, without ever holding up the worker.

Output goes to the launcher, which stores the whole gang's in one object. That path also carries the messages that
control the run, so a flood goes around it: the supervisor stores a bulk file itself, and sends only its number.
"""

import base64
import itertools
import threading
import time
from collections import deque
from collections.abc import Callable

from grug.errors import StorageError
from grug.protocol import Logged, RankInfo
from grug.rundir.output_format import Piece, compress

_MOST_HELD_BYTES = 32 << 20
# What Python needs to hold a piece, besides its bytes.
_BYTES_FOR_EACH_PIECE = 150
_MOST_SENT_BYTES = 1 << 20
_MOST_SENT_COMPRESSED = 64 << 10
_GANGS_MESSAGES_PER_SECOND = 256
_GANGS_BULK_FILES_PER_SECOND = 32
_LONGEST_PAUSE_SECONDS = 5.0
_LAST_WRITE_SECONDS = 2.0
_DROPPED = b"[grug: output came faster than storage took it]\n"


def send_every_seconds(info: RankInfo) -> float:
    """The ranks of a large gang send less often, because each message costs Ray's driver a call."""
    return min(max(1.0, info.world_size / _GANGS_MESSAGES_PER_SECOND), _LONGEST_PAUSE_SECONDS) if info.rank else 1.0


class Log:
    """Holds one rank's output, and passes it on from a thread of its own."""

    def __init__(
        self, info: RankInfo, send: Callable[[Logged], None], write_bulk: Callable[[int, bytes], None]
    ) -> None:
        self._rank = info.rank
        self._every_seconds = send_every_seconds(info)
        self._bulk_every_seconds = max(_LONGEST_PAUSE_SECONDS, info.world_size / _GANGS_BULK_FILES_PER_SECOND)
        self._send = send
        self._write_bulk = write_bulk
        self._held: deque[Piece] = deque()
        self._held_bytes = 0
        self._dropped: Piece | None = None
        self._holding = threading.Lock()
        # A block that is being stored as a bulk file.
        self._bulk = b""
        self._sending = threading.Lock()
        self._closed = False
        self._wanted = threading.Event()
        self._thread = threading.Thread(target=self._keep_sending, name="grug-log", daemon=True)
        self._thread.start()

    def add(self, data: bytes) -> None:
        with self._holding:
            self._held.append(Piece(self._rank, round(time.time(), 3), data))
            self._held_bytes += len(data) + _BYTES_FOR_EACH_PIECE
            while self._held_bytes > _MOST_HELD_BYTES:
                oldest = self._held.popleft()
                self._held_bytes -= len(oldest.data) + _BYTES_FOR_EACH_PIECE
                self._dropped = oldest._replace(data=_DROPPED)
            if self._held_bytes > _MOST_HELD_BYTES // 4:
                self._wanted.set()

    def close(self) -> None:
        """Return once all is sent. What storage does not take at once goes to the launcher, however large."""
        self._closed = True
        self._wanted.set()
        self._thread.join(_LAST_WRITE_SECONDS)
        with self._sending:
            block, self._bulk = self._bulk, b""
            if pieces := self._take():
                block += compress(pieces)
            if block:
                self._send_block(block)

    def _keep_sending(self) -> None:
        pause, numbers = self._every_seconds, itertools.count(1)
        while True:
            hurried = self._wanted.wait(pause)
            self._wanted.clear()
            # The pause after a bulk file gathers more. That alone must not make the next block a flood too.
            turns = 1.0 if hurried else pause / self._every_seconds
            closed, pause = self._closed, self._every_seconds
            with self._sending:
                if pieces := self._take():
                    block, size = compress(pieces), sum(len(piece.data) for piece in pieces)
                    if len(block) > turns * _MOST_SENT_COMPRESSED or size > turns * _MOST_SENT_BYTES:
                        self._bulk, pause = block, self._bulk_every_seconds
                    else:
                        self._send_block(block)
            if self._bulk:
                self._store_bulk(Piece(self._rank, pieces[-1].time, b"", next(numbers)))
            if closed or self._bulk:
                return

    def _store_bulk(self, reference: Piece) -> None:
        """Tries until storage takes it, or the log is closed."""
        assert reference.bulk is not None
        while block := self._bulk:
            try:
                self._write_bulk(reference.bulk, block)
            except StorageError:
                if self._closed:
                    return
                time.sleep(1)
                continue
            with self._sending:
                # `close` may have sent the block itself meanwhile.
                if self._bulk:
                    self._bulk = b""
                    self._send_block(compress([reference]))

    def _take(self) -> list[Piece]:
        with self._holding:
            pieces = [self._dropped, *self._held] if self._dropped else list(self._held)
            self._held, self._held_bytes, self._dropped = deque(), 0, None
        return pieces

    def _send_block(self, block: bytes) -> None:
        self._send(Logged(base64.b64encode(block).decode()))
