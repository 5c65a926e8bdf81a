"""An HTTP proxy in front of one loopback port, which records requests and causes faults.

Each control takes two regular expressions: `method` must match the whole method, and `path` is searched for in the
decoded path and query. A fault lasts until its `stop()`, the end of its `with` block, or `times` requests:

    with s3.proxy.answer(503, "PUT", "/checkpoints/") as throttled:
        throttled.wait(3)
"""

import contextlib
import re
import socket
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import BinaryIO
from urllib.parse import unquote

_PATIENCE = 150
_CODES = {400: "InvalidRequest", 403: "AccessDenied", 429: "SlowDown", 500: "InternalError", 503: "SlowDown"}


@dataclass(frozen=True)
class Request:
    method: str
    path: str
    # With names in lower case.
    headers: dict[str, str]

    def matches(self, method: str, path: str) -> bool:
        return bool(re.fullmatch(method, self.method) and re.search(path, self.path))


@dataclass
class Fault:
    """What happens to the requests that match. `hits` counts them."""

    changed: threading.Condition
    method: str
    path: str
    times: int | None
    status: int | None = None
    body: bytes = b""
    kind: str = ""
    stalls: bool = False
    # The answer is passed on up to this many bytes. Then the connection is cut, or it goes on at `rate`.
    answer_bytes: int | None = None
    rate: float | None = None
    hits: int = 0
    stopped: bool = False

    def wait(self, hits: int = 1) -> None:
        with self.changed:
            assert self.changed.wait_for(lambda: self.hits >= hits, _PATIENCE), f"too few requests met {self}"

    def stop(self) -> None:
        self.stopped = True

    def __enter__(self) -> "Fault":
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()


@dataclass
class _Exchange:
    """The request that a connection is serving."""

    fault: Fault | None = None
    answered: int = 0
    ended: threading.Event = field(default_factory=threading.Event)


class Proxy:
    def __init__(self, target_port: int) -> None:
        self._target = ("127.0.0.1", target_port)
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=512)
        self.port = self._listener.getsockname()[1]
        self._open: set[socket.socket] = set()
        self._outage: str | None = None
        self._faults: list[Fault] = []
        self._changed = threading.Condition()
        # Every request since the last `reset`, in order of arrival.
        self.requests: list[Request] = []
        # Seconds that are added to each request.
        self.latency = 0.0
        threading.Thread(target=self._accept, daemon=True).start()

    def answer(
        self,
        status: int,
        method: str = ".*",
        path: str = "",
        *,
        times: int | None = None,
        code: str = "",
        body: str = "",
        kind: str = "",
    ) -> Fault:
        """Answer in the server's place: with `body` of the content type `kind`, or else with an error in S3's form."""
        code = code or _CODES.get(status, "Error")
        body = body or f"<Error><Code>{code}</Code><Message>{code} from the test's proxy</Message></Error>"
        kind = kind or ("application/json" if body.startswith("{") else "text/xml")
        return self._add(Fault(self._changed, method, path, times, status=status, body=body.encode(), kind=kind))

    def stall(self, method: str = ".*", path: str = "", *, times: int | None = 1) -> Fault:
        """Neither pass a request on nor answer it."""
        return self._add(Fault(self._changed, method, path, times, stalls=True))

    def lose_answer(self, method: str = ".*", path: str = "", *, times: int | None = 1, after: int = 0) -> Fault:
        """Pass a request on, and cut the connection after so many bytes of its answer."""
        return self._add(Fault(self._changed, method, path, times, answer_bytes=after))

    def slow_answer(
        self, rate: float, method: str = ".*", path: str = "", *, times: int | None = 1, after: int = 0
    ) -> Fault:
        """After so many bytes, pass an answer on at `rate` bytes a second, which may be 0."""
        return self._add(Fault(self._changed, method, path, times, answer_bytes=after, rate=rate))

    def count(self, method: str = ".*", path: str = "") -> int:
        return sum(request.matches(method, path) for request in self.requests.copy())

    def wait_for(self, method: str = ".*", path: str = "", *, count: int = 1) -> None:
        with self._changed:
            seen = self._changed.wait_for(lambda: self.count(method, path) >= count, _PATIENCE)
        assert seen, f"fewer than {count} requests matched {method} {path}"

    def begin_outage(self, *, silent: bool = False) -> None:
        """Cut all connections. New ones are closed at once, or, if silent, accepted and never answered."""
        self._outage = "silent" if silent else "closed"
        self._cut(*self._open)

    def end_outage(self) -> None:
        if self._outage:
            self._cut(*self._open)
            self._outage = None

    def reset(self) -> None:
        """End every fault, and forget the requests."""
        self.end_outage()
        with self._changed:
            self._faults, self.requests, self.latency = [], [], 0.0

    def close(self) -> None:
        self._cut(self._listener, *self._open)
        self._listener.close()

    def _add(self, fault: Fault) -> Fault:
        with self._changed:
            self._faults.append(fault)
        return fault

    def _record(self, request: Request) -> Fault | None:
        with self._changed:
            self.requests.append(request)
            self._changed.notify_all()
            for fault in self._faults:
                if not fault.stopped and fault.hits != fault.times and request.matches(fault.method, fault.path):
                    fault.hits += 1
                    return fault
        return None

    def _cut(self, *ends: socket.socket) -> None:
        for end in ends:
            self._open.discard(end)
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self._serve, args=(self._listener.accept()[0],), daemon=True).start()

    def _serve(self, client: socket.socket) -> None:
        with contextlib.suppress(OSError), client, socket.create_connection(self._target) as server:
            self._open.add(client)
            for end in (client, server):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            exchange = _Exchange()
            answers = threading.Thread(target=self._pass_answers, args=(server, client, exchange), daemon=True)
            answers.start()
            with contextlib.suppress(OSError), client.makefile("rb") as stream:
                while self._pass_request(stream, client, server, exchange):
                    pass
            exchange.ended.set()
            self._cut(client, server)
            answers.join()

    def _pass_request(
        self, stream: BinaryIO, client: socket.socket, server: socket.socket, exchange: _Exchange
    ) -> bool:
        """Returns whether the connection goes on."""
        lines = []
        while (line := stream.readline()).strip():
            lines.append(line)
        if not line or self._outage == "closed":
            return False
        method, path, _ = lines[0].decode().split(" ")
        headers = {name.lower(): value.strip() for name, _, value in (h.decode().partition(":") for h in lines[1:])}
        fault = self._record(Request(method, unquote(path), headers))
        exchange.fault, exchange.answered = fault, 0
        if self._outage or (fault and fault.stalls):
            while stream.read(1 << 16):
                pass
            return False
        if self.latency:
            time.sleep(self.latency)
        if fault and fault.status:
            if "expect" in headers:
                client.sendall(b"HTTP/1.1 100 Continue\r\n\r\n")
            for _ in _body(stream, headers):
                pass
            head = f"HTTP/1.1 {fault.status} Fault\r\nContent-Type: {fault.kind}\r\n"
            head += f"Content-Length: {len(fault.body)}\r\n\r\n"
            client.sendall(head.encode() + (b"" if method == "HEAD" else fault.body))
            return True
        server.sendall(b"".join(lines) + b"\r\n")
        for data in _body(stream, headers):
            server.sendall(data)
        return True

    def _pass_answers(self, server: socket.socket, client: socket.socket, exchange: _Exchange) -> None:
        with contextlib.suppress(OSError):
            while data := server.recv(1 << 18):
                fault = exchange.fault
                if fault is None or fault.answer_bytes is None or data.startswith(b"HTTP/1.1 100"):
                    client.sendall(data)
                    continue
                free = max(0, fault.answer_bytes - exchange.answered)
                exchange.answered += len(data)
                client.sendall(data[:free])
                if (rest := data[free:]) and not fault.rate:
                    if fault.rate == 0:
                        exchange.ended.wait()
                    break
                step = max(1, int((fault.rate or 0) / 20))
                for first in range(0, len(rest), step):
                    time.sleep(len(rest[first : first + step]) / fault.rate)
                    client.sendall(rest[first : first + step])
        self._cut(server, client)


def _body(stream: BinaryIO, headers: dict[str, str]) -> Iterator[bytes]:
    """The body of a request, as it was sent."""
    if headers.get("transfer-encoding") == "chunked":
        size = None
        while size != 0 and (line := stream.readline()):
            size = int(line.split(b";")[0], 16)
            yield line + stream.read(size + 2)
        return
    left = int(headers.get("content-length", 0))
    while left and (data := stream.read1(min(left, 1 << 18))):
        left -= len(data)
        yield data
