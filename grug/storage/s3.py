"""A store on S3, configured by the standard AWS_* variables and files.

It uses botocore directly: s3fs reports a missing bucket as a missing file and stacks its own retries
on botocore's, so neither absence nor the time to fail would be certain.
"""

import io
import itertools
import os
import random
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import botocore.session
from botocore import exceptions
from botocore.config import Config
from urllib3.exceptions import HTTPError

from grug.errors import StorageError
from grug.storage.base import Pieces, Source, Store, T

# Both the timeout of one request, and how long after its first try it may still be retried.
PATIENCE_SECONDS = 9.0

# The most keys that S3 lists or deletes in one request.
PAGE_KEYS = 1000

_READ_BYTES = 1 << 20
_NETWORK_ERRORS = (exceptions.ConnectionError, exceptions.HTTPClientError, exceptions.IncompleteReadError, HTTPError)
_TRANSIENT_CODES = {"RequestTimeout", "ConditionalRequestConflict", "OperationAborted"}
_CHECK_CREDENTIALS = "Check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE, and the bucket's policy."


class S3Store(Store):
    """Objects under a prefix of a bucket. `create` relies on S3's conditional writes."""

    def __init__(self, bucket: str, prefix: str) -> None:
        self.url = f"s3://{bucket}/{prefix}".rstrip("/")
        self._bucket = bucket
        self._lock = threading.Lock()
        self._client: Any = None

    def read(self, key: str) -> bytes | None:
        return self._get(key, lambda answer: answer["Body"].read())

    def write(self, key: str, data: bytes) -> None:
        self._request("write", key, lambda s3: s3.put_object(**self._object(key), Body=data))

    def create(self, key: str, data: bytes) -> bool:
        mark = {"creator": os.urandom(16).hex()}
        tries = itertools.count()

        def put(s3: Any) -> bool:
            repeated = next(tries) > 0
            try:
                s3.put_object(**self._object(key), Body=data, IfNoneMatch="*", Metadata=mark)
                return True
            except exceptions.ClientError as error:
                if _status(error) != 412:
                    raise
            # An earlier try may have landed although its answer was lost.
            found = s3.head_object(**self._object(key))["Metadata"] if repeated else {}
            return mark["creator"] in found.values()

        return self._request("create", key, put)

    def exists(self, key: str) -> bool:
        return self._is_file(key) or any(page.get("Contents") for page in self._pages(key, first_only=True))

    def delete(self, key: str) -> None:
        def remove(s3: Any, names: list[str]) -> None:
            objects = [{"Key": name} for name in names]
            answer = s3.delete_objects(Bucket=self._bucket, Delete={"Objects": objects, "Quiet": True})
            for refusal in answer.get("Errors", ()):
                raise exceptions.ClientError({"Error": refusal}, "DeleteObjects")

        folders = set()
        for page in self._pages(key):
            if names := [item["Key"] for item in page.get("Contents", ())]:
                self._request("delete", key, remove, names)
            for name in names:
                folders |= {name[:end] for end in range(len(self._folder(key)), len(name)) if name[end - 1] == "/"}
        # Servers with real folders, such as SeaweedFS, go on listing empty ones.
        deepest_first = sorted(folders - {""}, reverse=True)
        for first in range(0, len(deepest_first), PAGE_KEYS):
            self._request("delete", key, remove, deepest_first[first : first + PAGE_KEYS])
        if self._name(key):
            self._request("delete", key, lambda s3: s3.delete_object(**self._object(key)))

    def upload(self, key: str, size: int, pieces: Pieces) -> None:
        def put(s3: Any) -> None:
            with _Body(size, pieces) as body:
                s3.put_object(**self._object(key), Body=body, ContentLength=size)

        self._request("write", key, put)

    def download(self, key: str, consume: Callable[[Source, int], T]) -> T | None:
        return self._get(key, lambda answer: consume(_Download(answer["Body"]), answer["ContentLength"]))

    def _name(self, key: str) -> str:
        return self.path(key).removeprefix(f"s3://{self._bucket}").removeprefix("/")

    def _object(self, key: str) -> dict[str, str]:
        return {"Bucket": self._bucket, "Key": self._name(key)}

    def _get(self, key: str, use: Callable[[Any], T]) -> T | None:
        def get(s3: Any) -> T | None:
            try:
                answer = s3.get_object(**self._object(key))
            except s3.exceptions.NoSuchKey:
                return None
            try:
                return use(answer)
            finally:
                answer["Body"].close()

        return self._request("read", key, get)

    def _is_file(self, key: str) -> bool:
        # The answer to HEAD has no body, so it cannot tell a missing key from a missing bucket. A listing can.
        name = self._name(key)
        page = self._request(
            "look for", key, lambda s3: s3.list_objects_v2(Bucket=self._bucket, Prefix=name, MaxKeys=1)
        )
        return any(item["Key"] == name for item in page.get("Contents", ()))

    def _pages(self, key: str, *, first_only: bool = False, **options: Any) -> Iterator[Any]:
        options |= {"Bucket": self._bucket, "Prefix": self._folder(key), "MaxKeys": 1 if first_only else PAGE_KEYS}
        while True:
            page = self._request("list", key, lambda s3: s3.list_objects_v2(**options))
            yield page
            if first_only or not page.get("IsTruncated"):
                return
            options["ContinuationToken"] = page["NextContinuationToken"]

    def _folder(self, key: str) -> str:
        return f"{self._name(key)}/".removeprefix("/")

    def _connect(self) -> Any:
        with self._lock:
            if self._client is None:
                config = Config(
                    connect_timeout=PATIENCE_SECONDS,
                    read_timeout=PATIENCE_SECONDS,
                    retries={"total_max_attempts": 1, "mode": "standard"},
                    max_pool_connections=32,
                    # Checkpoints carry their own checksums, and many S3 servers refuse the optional ones.
                    request_checksum_calculation="when_required",
                    response_checksum_validation="when_required",
                )
                self._client = botocore.session.Session().create_client("s3", config=config)
            return self._client

    def _request(self, verb: str, key: str, call: Callable[..., T], *arguments: Any) -> T:
        path = self.path(key)
        deadline = time.monotonic() + PATIENCE_SECONDS
        pause, repeated = 0.1, False
        while True:
            try:
                return call(self._connect(), *arguments)
            except (exceptions.BotoCoreError, exceptions.ClientError, HTTPError, ValueError) as error:
                if not _is_transient(error) or (repeated and time.monotonic() + pause > deadline):
                    raise StorageError(f"Cannot {verb} {path}: {str(error).rstrip('.')}. {_fix(error)}") from None
            time.sleep(pause * (0.5 + _JITTER.random() / 2))
            pause, repeated = min(2 * pause, 2.0), True

    def list(self, prefix: str) -> list[str]:
        names = set()
        for page in self._pages(prefix, Delimiter="/"):
            names |= {item["Key"] for item in page.get("Contents", ())}
            names |= {item["Prefix"] for item in page.get("CommonPrefixes", ())}
        return sorted({name.removeprefix(self._folder(prefix)).removesuffix("/") for name in names} - {""})


# The trainer may use the global generator of `random`, and its draws must not depend on how often storage retries.
_JITTER = random.SystemRandom()


def _status(error: Exception) -> int:
    if not isinstance(error, exceptions.ClientError):
        return 0
    return error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)


def _code(error: Exception) -> str:
    return error.response.get("Error", {}).get("Code", "") if isinstance(error, exceptions.ClientError) else ""


def _is_transient(error: Exception) -> bool:
    busy = _status(error) in (408, 429, 500, 502, 503, 504)
    return isinstance(error, _NETWORK_ERRORS) or busy or _code(error) in _TRANSIENT_CODES


def _fix(error: Exception) -> str:
    if _code(error) == "NoSuchBucket":
        return "Create the bucket, or correct its name."
    if _status(error) in (401, 403) or "Credential" in type(error).__name__:
        return _CHECK_CREDENTIALS
    if _is_transient(error):
        return "Check the network, the service and AWS_ENDPOINT_URL, then try again."
    return "Check the AWS_* variables, and that the server supports S3's conditional writes."


class _Body(io.RawIOBase):
    """Presents pieces as one file without joining them. It can seek because botocore rewinds after signing."""

    def __init__(self, size: int, pieces: Pieces) -> None:
        self._size = size
        self._pieces = pieces
        self.seek(0)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if offset or whence not in (os.SEEK_SET, os.SEEK_END):
            raise io.UnsupportedOperation("an upload seeks only to its start or its end")
        self._position = self._size if whence == os.SEEK_END else 0
        self._rest = iter(() if whence == os.SEEK_END else self._pieces())
        self._piece: memoryview | None = None
        return self._position

    def read(self, size: int = -1) -> bytes:
        if size < 0:
            return self.readall()
        while not self._piece:
            self._piece = None
            self._piece = next(self._rest, None)
            if self._piece is None:
                return b""
        data, self._piece = bytes(self._piece[:size]), self._piece[size:]
        self._position += len(data)
        return data

    def close(self) -> None:
        # botocore's requests and errors sit in reference cycles, which must not keep the pieces alive.
        self._pieces = tuple
        self.seek(0)
        super().close()


class _Download:
    """The body of a response, as a `Source`."""

    def __init__(self, body: Any) -> None:
        self._body = body

    def readinto(self, buffer: memoryview, /) -> int:
        data = self._body.read(min(len(buffer), _READ_BYTES))
        buffer[: len(data)] = data
        return len(data)
