"""Writing to a terminal or a pipe that may never take the text."""

import contextlib
import io
import os
import select
import threading
from collections import deque
from typing import TextIO

from grug.text import printable

# With no progress for this long, the reader is taken to have gone away.
_STALLED_SECONDS = 5.0
_PIECE_BYTES = 4096


class BackgroundWriter:
    """Writes texts in order, in a thread of its own. The caller decides by `backlog` what to drop."""

    def __init__(self) -> None:
        self.backlog = 0
        """How many characters are still to be written."""
        self._texts: deque[tuple[TextIO, str]] = deque()
        self._pieces_written = 0
        self._closed = False
        self._changed = threading.Condition()
        self._thread = threading.Thread(target=self._keep_writing, name="grug-console", daemon=True)
        self._thread.start()

    def write(self, stream: TextIO, text: str) -> None:
        with self._changed:
            self._texts.append((stream, text))
            self.backlog += len(text)
            self._changed.notify()

    def close(self) -> int:
        """Wait for as long as the reader takes anything. Returns how many lines it has left."""
        with self._changed:
            self._closed = True
            self._changed.notify()
        written = None
        while self._thread.is_alive() and written != self._pieces_written:
            written = self._pieces_written
            self._thread.join(_STALLED_SECONDS)
        with self._changed:
            left, self._texts = self._texts, deque()
            return sum(text.count("\n") for _, text in left)

    def _keep_writing(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._texts or self._closed)
                if not self._texts:
                    return
                texts = self._texts
                stream, text = texts[0]
            # A closed terminal or pipe is no reason to end a run.
            with contextlib.suppress(OSError, ValueError):
                self._write(stream, text)
            with self._changed:
                texts.popleft()
                self.backlog -= len(text)
                self._pieces_written += 1

    def _write(self, stream: TextIO, text: str) -> None:
        encoding = stream.encoding or "utf-8"
        data = text.encode(encoding, "replace")
        if (descriptor := descriptor_of(stream)) is None:
            stream.write(data.decode(encoding))
            stream.flush()
            return
        # A thread that blocks inside Python's own buffer holds its lock, and then the process cannot exit.
        rest = memoryview(data)
        while rest:
            try:
                rest = rest[os.write(descriptor, rest[:_PIECE_BYTES]) :]
                self._pieces_written += 1
            except BlockingIOError:
                select.select([], [descriptor], [])


def descriptor_of(stream: TextIO) -> int | None:
    """None for a stream that is not just a file, such as a notebook's."""
    with contextlib.suppress(OSError, ValueError):
        if isinstance(stream, io.TextIOWrapper):
            return stream.fileno()
    return None


def is_same_file(first: TextIO, second: TextIO) -> bool:
    one, other = descriptor_of(first), descriptor_of(second)
    return first is second if one is None or other is None else os.path.sameopenfile(one, other)


def print_unless_stalled(text: str, stream: TextIO) -> None:
    writer = BackgroundWriter()
    writer.write(stream, f"{printable(text)}\n")
    writer.close()
