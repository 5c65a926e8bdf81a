"""The bodies of an object store's requests and answers. They tell a `Watch` that bytes are moving."""

import io
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from grug.storage.base import Pieces
from grug.storage.retry import Watch


class Upload(io.RawIOBase):
    """Presents pieces as one file without joining them. It can rewind, because botocore reads it to sign it."""

    def __init__(self, size: int, pieces: Pieces, watch: Watch) -> None:
        self.size = size
        self._pieces = pieces
        self._watch = watch
        self._errors: list[Exception] = []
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
        self._position = self.size if whence == os.SEEK_END else 0
        self._rest = iter(() if whence == os.SEEK_END else self._pieces())
        self._piece: memoryview | None = None
        return self._position

    def read(self, size: int = -1) -> bytes:
        if size < 0:
            return self.readall()
        with self._watch.working():
            while not self._piece:
                self._piece = None
                try:
                    self._piece = next(self._rest, None)
                except Exception as error:
                    self._errors.append(error)
                    raise
                if self._piece is None:
                    return b""
            data, self._piece = bytes(self._piece[:size]), self._piece[size:]
            self._position += len(data)
            return data

    def __exit__(self, *exception: object) -> None:
        # The clients' requests and errors sit in reference cycles, which must not keep the pieces alive.
        self._pieces = tuple
        self.seek(0)
        # A client reports an error of the pieces as one of the network, which would be retried.
        if self._errors:
            raise self._errors.pop() from None


@dataclass(frozen=True)
class Response:
    """An answer whose body has yet to be read."""

    size: int
    read: Callable[[int], bytes]
    close: Callable[[], object]

    @classmethod
    def of(cls, data: bytes) -> "Response":
        body = io.BytesIO(data)
        return cls(len(data), body.read, body.close)


class Download:
    """The body of a response, as a `Source`."""

    def __init__(self, response: Response, watch: Watch) -> None:
        self.size = self._left = response.size
        self._response = response
        self._watch = watch

    def readinto(self, buffer: memoryview, /) -> int:
        # A read that is left behind must not keep the caller's buffer alive.
        rest = [buffer]
        count = min(len(buffer), self._left)

        def fill() -> None:
            for block in self._blocks(count):
                with self._watch.working():
                    rest[0][: len(block)] = block
                    rest[0] = rest[0][len(block) :]

        try:
            if count:
                self._watch.call(fill)
        finally:
            rest.clear()
        return count

    def read_all(self) -> bytes:
        return self._watch.call(lambda: b"".join(self._blocks(self._left)))

    def close(self) -> None:
        # Closing would wait for the stalled read. That read ends by itself, and takes the connection with it.
        if not self._watch.abandoned:
            self._response.close()

    def _blocks(self, count: int) -> Iterator[bytes]:
        left_after = self._left - count
        for block in self._watch.blocks(self._response.read, count):
            self._left -= len(block)
            yield block
        if self._left > left_after:
            raise ConnectionError("the answer ended early")
