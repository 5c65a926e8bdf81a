"""TensorStore's way to the files of a `Store`, and what its errors mean."""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import tensorstore as ts

from grug.checkpoint.arrays.manifest import Damaged
from grug.checkpoint.foreign.gateway import REQUESTS_AT_ONCE, Gateway, serving
from grug.checkpoint.foreign.records import PUT_BACK
from grug.errors import StorageError
from grug.storage import Store
from grug.storage.local import LocalStore

# For OCDBT's index, which every array's look-up goes through. It is Orbax's figure.
_INDEX_CACHE_BYTES = 100_000_000
# The codes of a file that is absent, too short, or not what its format says.
_DAMAGE = ("NOT_FOUND", "OUT_OF_RANGE", "DATA_LOSS", "INVALID_ARGUMENT", "FAILED_PRECONDITION")


@dataclass(frozen=True)
class KvStores:
    store: Store
    context: ts.Context
    gateway: Gateway | None

    def spec(self, folder: str, path: str, ocdbt: bool) -> dict[str, Any]:
        """The keys under `path`, which are files in the folder, or entries of the OCDBT database there."""
        path = path and f"{path}/"
        if self.gateway:
            files = {"driver": "http", "base_url": f"{self.gateway.url}/", "path": folder and f"{folder}/"}
        else:
            files = {"driver": "file", "path": f"{self.store.path(folder)}/"}
        if ocdbt:
            return {"driver": "ocdbt", "base": files, "path": path, "cache_pool": "cache_pool#ocdbt"}
        return files | {"path": files["path"] + path}

    @contextlib.contextmanager
    def reading(self, what: str) -> Iterator[None]:
        """Turns TensorStore's errors, which Orbax may have wrapped, into grug's."""
        try:
            yield
        except Exception as error:
            # The brackets after the cause hold specs and lines of TensorStore's source.
            status = re.match(r"([A-Z_]+): (.*?)(?: \[\w[\w ]*=|$)", str(error.__cause__ or error), re.DOTALL)
            if status is None or not isinstance(error.__cause__ or error, ValueError):
                raise
            if self.gateway and self.gateway.failure:
                raise self.gateway.failure from None
            cause = status[2].replace(self.gateway.url, self.store.url) if self.gateway else status[2]
            if status[1] in _DAMAGE:
                raise Damaged(
                    f"{what[0].upper()}{what[1:]} in {self.store.url} is missing or damaged: {cause}. {PUT_BACK}"
                ) from None
            raise StorageError(
                f"Cannot read {what} in {self.store.url}: {cause}. Check the storage, and the right to read it.",
                passing=status[1] != "PERMISSION_DENIED",
            ) from None


@contextlib.contextmanager
def connected(store: Store) -> Iterator[KvStores]:
    resources = {
        "cache_pool#ocdbt": {"total_bytes_limit": _INDEX_CACHE_BYTES},
        "file_io_concurrency": {"limit": REQUESTS_AT_ONCE},
        "http_request_concurrency": {"limit": REQUESTS_AT_ONCE},
        # Only for the hop over loopback. The store makes the retries that a bucket needs.
        "http_request_retries": {"max_retries": 2, "initial_delay": "100ms"},
    }
    with contextlib.nullcontext() if isinstance(store, LocalStore) else serving(store) as gateway:
        yield KvStores(store, ts.Context(resources), gateway)
