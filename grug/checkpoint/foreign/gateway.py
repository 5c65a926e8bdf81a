"""Lets TensorStore read a bucket through grug's own `Store`.

Orbax takes s3:// for a relative path. TensorStore has clients for S3 and GCS, but they look for credentials and
endpoints by rules of their own, ask metadata services unbidden, and retry for minutes in silence. It cannot call a
client in Python either. So it reads over HTTP from this process, which serves one folder, read-only, on loopback and
under a secret path. A source then works wherever a run directory does, and fails with the same messages.
"""

import contextlib
import os
import re
import secrets
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from typing import Any
from urllib.parse import unquote

from grug.storage import Store

REQUESTS_AT_ONCE = 16
# One connection to a bucket is slow, and a chunk may have hundreds of MiB. So a long range is fetched in parts.
_PART_BYTES = 8 << 20
_HOST = "127.0.0.1"


@dataclass(frozen=True)
class _Answer:
    status: HTTPStatus
    parts: Sequence[bytes] = ()
    content_range: str = ""


class Gateway(ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 4 * REQUESTS_AT_ONCE

    def __init__(self, store: Store) -> None:
        self._store = store
        self._requests = ThreadPoolExecutor(REQUESTS_AT_ONCE, "grug-read")
        super().__init__((_HOST, 0), _Handler)
        self.secret = secrets.token_hex(16)
        self.url = f"http://{_HOST}:{self.server_address[1]}/{self.secret}"
        # What the store raised. TensorStore learns only that its request was refused.
        self.failure: Exception | None = None

    def server_close(self) -> None:
        super().server_close()
        self._requests.shutdown(cancel_futures=True)

    def handle_error(self, request: Any, client_address: Any) -> None:
        """TensorStore drops its connections when one read has failed."""

    def answer(self, path: str, span: str) -> _Answer:
        secret, _, key = path.removeprefix("/").partition("/")
        if not secrets.compare_digest(secret.encode(), self.secret.encode()) or {"", ".", ".."} & {*key.split("/")}:
            return _Answer(HTTPStatus.FORBIDDEN)
        if self.failure:
            return _Answer(HTTPStatus.FORBIDDEN)
        try:
            if ends := re.fullmatch(r"bytes=([0-9]*)-([0-9]*)", span):
                return self._read_span(key, *ends.groups()) or _Answer(HTTPStatus.NOT_FOUND)
            data = self._requests.submit(self._store.read, key).result()
            return _Answer(HTTPStatus.NOT_FOUND) if data is None else _Answer(HTTPStatus.OK, [data])
        except Exception as error:
            self.failure = self.failure or error
            # The store has retried already, and TensorStore does not retry this status.
            return _Answer(HTTPStatus.FORBIDDEN)

    def _read_span(self, key: str, first: str, last: str) -> _Answer | None:
        size = None
        if first and last:
            start, end = int(first), int(last) + 1
        elif (size := self._requests.submit(self._store.download, key, lambda _, size: size).result()) is None:
            return None
        else:
            start, end = int(first) if first else size - int(last), size
        starts = range(start, end, _PART_BYTES) if start >= 0 else ()
        parts = [*self._requests.map(lambda at: self._store.read_range(key, at, min(end, at + _PART_BYTES)), starts)]
        if None in parts:
            return None
        if sum(len(part) for part in parts if part) != end - start:
            return _Answer(HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE)
        return _Answer(HTTPStatus.PARTIAL_CONTENT, [*filter(None, parts)], f"bytes {start}-{end - 1}/{size or '*'}")


@contextlib.contextmanager
def serving(store: Store) -> Iterator[Gateway]:
    with Gateway(store) as gateway, _without_proxy():
        threading.Thread(target=gateway.serve_forever, args=(0.01,), name="grug-gateway", daemon=True).start()
        try:
            yield gateway
        finally:
            gateway.shutdown()


@contextlib.contextmanager
def _without_proxy() -> Iterator[None]:
    """TensorStore's curl would send even these requests to `http_proxy`. `putenv` leaves `os.environ` as it is."""
    others = os.environ.get("no_proxy") or os.environ.get("NO_PROXY", "")
    os.putenv("no_proxy", others if others == "*" else f"{_HOST},{others}")
    try:
        yield
    finally:
        if "no_proxy" in os.environ:
            os.putenv("no_proxy", os.environ["no_proxy"])
        else:
            os.unsetenv("no_proxy")


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: Gateway

    def do_GET(self) -> None:
        answer = self.server.answer(unquote(self.path), self.headers.get("Range", ""))
        self.send_response(answer.status)
        self.send_header("Content-Length", str(sum(map(len, answer.parts))))
        # TensorStore compares this between two reads of one file, and a finished checkpoint does not change.
        self.send_header("ETag", '"finished"')
        if answer.content_range:
            self.send_header("Content-Range", answer.content_range)
        self.end_headers()
        self.wfile.writelines(answer.parts)

    def log_message(self, format: str, *arguments: Any) -> None:
        pass
