"""Lines of JSON over a socket."""

import contextlib
import json
import socket
import threading
from collections.abc import Iterator
from typing import Any


class Channel:
    """One end of a connection. Any thread may send, and one reads by iterating until the other end closes."""

    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        self._lines = connection.makefile("rb")
        self._sending = threading.Lock()

    def send(self, data: Any) -> None:
        """If the other end has gone, `data` is dropped. The reader finds that out when its iteration ends."""
        line = json.dumps(data).encode() + b"\n"
        with self._sending:
            try:
                self._socket.sendall(line)
            except OSError:
                return

    def send_descriptor(self, data: Any, descriptor: int) -> None:
        """The other end must read this with `socket.recv_fds`."""
        with self._sending, contextlib.suppress(OSError):
            socket.send_fds(self._socket, [json.dumps(data).encode() + b"\n"], [descriptor])

    def send_bytes(self, data: bytes | memoryview) -> None:
        with self._sending, contextlib.suppress(OSError):
            self._socket.sendall(data)

    def read_bytes(self, size: int) -> bytes | None:
        """The bytes that follow the last line, or None if the other end has gone before sending them all."""
        with contextlib.suppress(OSError):
            if len(data := self._lines.read(size)) == size:
                return data
        return None

    def __iter__(self) -> Iterator[Any]:
        try:
            while (line := self._lines.readline()).endswith(b"\n"):
                yield json.loads(line)
        except OSError:
            return

    def close(self) -> None:
        with self._sending:
            self._lines.close()
            self._socket.close()
