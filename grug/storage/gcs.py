"""A store on Google Cloud Storage, written from gcsfs's documentation. It is untested against the real service."""

import io
import threading
from collections.abc import Callable, Mapping
from typing import Any
from urllib.parse import quote

import gcsfs
from fsspec.asyn import sync

from grug.errors import StorageError
from grug.storage.base import Pieces, Source, Store, T

# gcsfs retries for minutes, so each call gets a deadline: this long, plus the time to move its bytes slowly.
PATIENCE_SECONDS = 20.0
_SLOWEST_BYTES_PER_SECOND = 1 << 20
_RANGE_BYTES = 8 << 20


class GcsStore(Store):
    """Objects under a prefix of a bucket. It calls gcsfs's coroutines, so that each call can have a deadline."""

    def __init__(self, bucket: str, prefix: str, env: Mapping[str, str]) -> None:
        super().__init__(f"gs://{bucket}/{prefix}".rstrip("/"), PATIENCE_SECONDS)
        self._bucket = bucket
        self._lock = threading.Lock()
        self._files: Any = None

    def read(self, key: str) -> bytes | None:
        try:
            return self._call("read", key, "_cat_file", self.path(key), expect=FileNotFoundError)
        except FileNotFoundError:
            self._page(key, maxResults=1)  # A missing bucket looks the same, and fails here.
            return None

    def read_range(self, key: str, start: int, end: int) -> bytes | None:
        data = self.read(key)
        return None if data is None else data[start:end]

    def write(self, key: str, data: bytes) -> None:
        self._call("write", key, "_pipe_file", self.path(key), data, size=len(data))

    def create(self, key: str, data: bytes) -> bool:
        try:
            self._call("create", key, "_pipe_file", self.path(key), data, mode="create", expect=FileExistsError)
        except FileExistsError:
            return False
        return True

    def exists(self, key: str) -> bool:
        return self._size(key) is not None or bool(self._page(key, prefix=self._folder(key), maxResults=1).get("items"))

    def delete(self, key: str) -> None:
        names = self._names(key) + ([self._name(key)] if self._size(key) is not None else [])
        for name in names:
            try:
                address = f"b/{self._bucket}/o/{quote(name, safe='')}"
                self._call("delete", key, "_call", "DELETE", address, expect=FileNotFoundError)
            except FileNotFoundError:
                continue

    def upload(self, key: str, size: int, pieces: Pieces) -> None:
        joined = io.BytesIO()
        for piece in pieces():
            joined.write(piece)
        self.write(key, joined.getvalue())

    def download(self, key: str, consume: Callable[[Source, int], T]) -> T | None:
        def fetch(start: int, end: int) -> bytes:
            return self._call("read", key, "_cat_file", self.path(key), start=start, end=end, size=end - start)

        size = self._size(key)
        return None if size is None else consume(_Ranges(fetch, size), size)

    def _name(self, key: str) -> str:
        return self.path(key).removeprefix(f"gs://{self._bucket}").removeprefix("/")

    def _folder(self, key: str) -> str:
        return f"{self._name(key)}/".removeprefix("/")

    def _size(self, key: str) -> int | None:
        items = self._page(key, prefix=self._name(key), maxResults=1).get("items", ())
        return next((int(item["size"]) for item in items if item["name"] == self._name(key)), None)

    def _names(self, key: str, **options: Any) -> list[str]:
        names: list[str] = []
        while True:
            page = self._page(key, prefix=self._folder(key), **options)
            names += [item["name"] for item in page.get("items", ())] + page.get("prefixes", [])
            if "nextPageToken" not in page:
                return names
            options["pageToken"] = page["nextPageToken"]

    def _page(self, key: str, **options: Any) -> Any:
        return self._call("list", key, "_call", "GET", "b/{}/o", self._bucket, json_out=True, **options)

    def _call(self, verb: str, key: str, method: str, *args: Any, size: int = 0, expect: Any = (), **named: Any) -> Any:
        path = self.path(key)
        try:
            with self._lock:
                if self._files is None:
                    self._files = gcsfs.core.GCSFileSystem(cache_timeout=0, skip_instance_cache=True)
            timeout = PATIENCE_SECONDS + size / _SLOWEST_BYTES_PER_SECOND
            return sync(self._files.loop, getattr(self._files, method), *args, timeout=timeout, **named)
        except expect:
            raise
        except Exception as error:  # gcsfs passes on the errors of aiohttp, requests and google-auth.
            raise StorageError(
                f"Cannot {verb} {path}: {type(error).__name__} {error}. "
                "Check the network, the bucket's name and GOOGLE_APPLICATION_CREDENTIALS."
            ) from None

    def list(self, prefix: str, after: str = "") -> list[str]:
        names = self._names(prefix, delimiter="/")
        found = {name.removeprefix(self._folder(prefix)).removesuffix("/") for name in names}
        return sorted(name for name in found if name > after)


class _Ranges:
    """A `Source` that fetches an object one byte range at a time."""

    def __init__(self, fetch: Callable[[int, int], bytes], size: int) -> None:
        self._fetch = fetch
        self._size = size
        self._fetched = 0
        self._ready = io.BytesIO()

    def readinto(self, buffer: memoryview, /) -> int:
        count = self._ready.readinto(buffer)
        if count or self._fetched == self._size:
            return count
        start, self._fetched = self._fetched, min(self._fetched + _RANGE_BYTES, self._size)
        self._ready = io.BytesIO(self._fetch(start, self._fetched))
        return self._ready.readinto(buffer)
