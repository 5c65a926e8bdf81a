"""A model folder on a disk, S3 or GCS."""

from io import FileIO
from typing import cast

from grug.pretrained.base import Folder
from grug.storage import Store
from grug.storage.base import Source, fill
from grug.storage.local import LocalStore


class StoreFolder(Folder):
    def __init__(self, store: Store) -> None:
        self.url = store.url
        self._store = store

    def read(self, name: str) -> bytes | None:
        return self._store.read(name)

    def read_into(self, name: str, start: int, buffer: memoryview) -> int | None:
        def from_file(file: Source, size: int) -> int:
            cast(FileIO, file).seek(min(start, size))
            return fill(file, buffer)

        # A local file goes straight into the buffer, which saves two copies.
        if isinstance(self._store, LocalStore):
            return self._store.download(name, from_file)
        data = self._store.read_range(name, start, start + len(buffer))
        if data is None:
            return None
        buffer[: len(data)] = data
        return len(data)
