"""Turns a worker's output into lines with no secrets in them, and into log segments."""

import re
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import IO

from grug.errors import StorageError

_LAST_LINES = 30
_FLUSH_SECONDS = 10
_LONGEST_LINE = 1 << 20
_MOST_UNWRITTEN = 32 << 20
# Hiding a value such as "1" would garble the log, and protect nothing.
_SHORTEST_SECRET = 4
# On CPUs every thread of every collective prints this, in pieces. It goes to the stored log alone.
_GLOO_GREETING = re.compile(r"^\[Gloo\] Rank|Expected number of connected peer ranks")


class Redactor:
    def __init__(self, secrets: Iterable[str]) -> None:
        # Output is read by line, so each line of a secret is hidden by itself.
        parts = {line.strip() for secret in secrets for line in secret.splitlines()}
        self._parts = sorted((part for part in parts if len(part) >= _SHORTEST_SECRET), key=len, reverse=True)
        self.longest = len(self._parts[0].encode(errors="surrogateescape")) if self._parts else 0

    def text(self, text: str) -> str:
        for part in self._parts:
            text = text.replace(part, "***")
        return text

    def bytes(self, data: bytes) -> bytes:
        if not self._parts:
            return data
        return self.text(data.decode(errors="surrogateescape")).encode(errors="surrogateescape")


def whole_lines(stream: IO[bytes], redactor: Redactor) -> Iterator[bytes]:
    """Redacted pieces of `stream` that end where a line does, or where a progress bar redraws."""
    rest = b""
    while chunk := stream.read(1 << 16):
        rest += chunk
        end = max(rest.rfind(b"\n"), rest.rfind(b"\r")) + 1
        if not end and len(rest) > _LONGEST_LINE:
            rest = redactor.bytes(rest)
            end = max(len(rest) - redactor.longest, 0)
        if end:
            yield redactor.bytes(rest[:end])
            rest = rest[end:]
    if rest:
        yield redactor.bytes(rest)


class Log:
    """Keeps the last lines, and stores everything in numbered segments. Storage never holds up the worker."""

    def __init__(self, write_segment: Callable[[int, bytes], None], every_seconds: float) -> None:
        self.last_lines: deque[str] = deque(maxlen=_LAST_LINES)
        self._write_segment = write_segment
        self._every_seconds = every_seconds
        self._unwritten = bytearray()
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._writer = threading.Thread(target=self._keep_writing, name="grug-log", daemon=True)
        self._writer.start()

    def add(self, data: bytes) -> list[str]:
        """Take the worker's own output, and return it as lines."""
        self.store(data)
        lines = re.split(r"\r\n|[\r\n]", data.decode(errors="replace").removesuffix("\n").removesuffix("\r"))
        lines = [line for line in lines if line.strip() and not _GLOO_GREETING.search(line)]
        self.last_lines.extend(line[:1000] for line in lines[-_LAST_LINES:])
        return lines

    def store(self, data: bytes) -> None:
        with self._lock:
            self._unwritten += data
            if len(self._unwritten) > _MOST_UNWRITTEN:
                self._unwritten[: _MOST_UNWRITTEN // 2] = b"[grug: output came faster than storage took it]\n"

    def close(self) -> None:
        self._closed.set()
        # The news of an exit does not wait out a storage outage.
        self._writer.join(_FLUSH_SECONDS)

    def _keep_writing(self) -> None:
        number, segment = 1, b""
        while True:
            closed = self._closed.wait(self._every_seconds)
            try:
                # A segment that failed is tried again as it was: the first try may have reached storage.
                for _ in range(2 if segment else 1):
                    if segment := segment or self._take():
                        self._write_segment(number, segment)
                        number, segment = number + 1, b""
            except StorageError:
                pass
            if closed:
                return

    def _take(self) -> bytes:
        with self._lock:
            data, self._unwritten = self._unwritten, bytearray()
        return bytes(data)
