"""A folder served as a read-only S3 bucket on loopback, with a delay for each request.

A real server would need the long runs uploaded first, and would take much of the two cores from what is measured.
"""

import os
import threading
import time
from bisect import bisect_right
from functools import lru_cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, unquote, urlsplit


class SlowBucket(ThreadingHTTPServer):
    request_queue_size = 512

    def __init__(self, folder: Path, delay: float) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder, self.delay = folder, delay
        self.requests: list[str] = []
        self.env = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")} | {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.server_port}",
            "AWS_ACCESS_KEY_ID": "unused",
            "AWS_SECRET_ACCESS_KEY": "unused",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "no_proxy": "127.0.0.1",
        }
        threading.Thread(target=self.serve_forever, daemon=True).start()


class _Handler(BaseHTTPRequestHandler):
    server: SlowBucket
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self) -> None:
        try:
            super().handle()
        except ConnectionError:  # A follower is killed when it has been measured.
            return

    def do_GET(self) -> None:
        due, url = time.monotonic() + self.server.delay, urlsplit(self.path)
        self.server.requests.append(self.path)
        key = unquote(url.path).removeprefix("/").partition("/")[2]
        status, body = self._object(key) if key else (200, self._listing(dict(parse_qsl(url.query))))
        time.sleep(max(due - time.monotonic(), 0))
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_: object) -> None:
        pass

    def _object(self, key: str) -> tuple[int, bytes]:
        if not (path := self.server.folder / key).is_file():
            return 404, b"<Error><Code>NoSuchKey</Code></Error>"
        if span := self.headers["Range"]:
            first, last = map(int, span.removeprefix("bytes=").split("-"))
            return 206, path.read_bytes()[first : last + 1]
        return 200, path.read_bytes()

    def _listing(self, query: dict[str, str]) -> bytes:
        """Always of one level, which is all that a reader of a run asks for."""
        folder, _, start = query["prefix"].rpartition("/")
        path = self.server.folder / folder
        names = _names(path, path.stat().st_mtime_ns) if path.is_dir() else []
        names = [name for name in names if name.startswith(start)] if start else names
        after = query.get("continuation-token") or query.get("start-after", "").removeprefix(f"{folder}/")
        first, most = bisect_right(names, after), int(query.get("max-keys", 1000))
        items = [
            f"<CommonPrefixes><Prefix>{folder}/{name}</Prefix></CommonPrefixes>"
            if name.endswith("/")
            else f"<Contents><Key>{folder}/{name}</Key></Contents>"
            for name in names[first : first + most]
        ]
        if first + most < len(names):
            token = names[first + most - 1]
            items.append(f"<IsTruncated>true</IsTruncated><NextContinuationToken>{token}</NextContinuationToken>")
        return f"<ListBucketResult>{''.join(items)}</ListBucketResult>".encode()


@lru_cache(64)
def _names(folder: Path, changed_at: int) -> list[str]:
    with os.scandir(folder) as entries:
        return sorted(f"{each.name}/" if each.is_dir() else each.name for each in entries if each.name[0] != ".")
