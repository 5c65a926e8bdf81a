"""Where the arrays of a Levanter checkpoint lie. Each is stored under its dotted name, with slashes for the dots."""

from collections.abc import Iterator

import tensorstore as ts

from grug.checkpoint.arrays.manifest import Damaged
from grug.checkpoint.foreign.kvstores import connected
from grug.checkpoint.foreign.records import LEVANTER_ARRAYS, OCDBT_ROOT, PUT_BACK, join, read_record
from grug.checkpoint.foreign.zarr_source import StoredArray
from grug.errors import ConfigError
from grug.storage import Store

_FORMAT = {"format_version": 1, "array_driver": "zarr3", "kvstore_driver": "ocdbt"}
_ZARR2, _ZARR3 = ".zarray", "zarr.json"


def stored_arrays(store: Store) -> dict[str, StoredArray]:
    """Earlier releases wrote no list of the arrays, and the earliest a folder for each in place of a database."""
    arrays: Iterator[StoredArray]
    if (manifest := read_record(store, LEVANTER_ARRAYS)) is not None:
        arrays = map(_in_database, _listed(store, manifest))
    elif store.exists(OCDBT_ROOT):
        arrays = map(_in_database, _search_database(store))
    else:
        arrays = _search_folders(store, "")
    return {array.path.replace("/", "."): array for array in arrays}


def _in_database(path: str) -> StoredArray:
    return StoredArray("", path, zarr3=True, ocdbt=True, omits_zeros=True)


def _listed(store: Store, manifest: dict) -> list[str]:
    try:
        found, paths = {field: manifest[field] for field in _FORMAT}, [array["path"] for array in manifest["arrays"]]
    except (LookupError, TypeError):
        raise Damaged(f"{store.path(LEVANTER_ARRAYS)} is not Levanter's list of arrays. {PUT_BACK}") from None
    if found != _FORMAT:
        raise ConfigError(
            f"{store.path(LEVANTER_ARRAYS)} has {found}, and grug reads only {_FORMAT}. Upgrade grug, or load the "
            "checkpoint in Levanter and save it with Orbax."
        )
    return paths


def _search_database(store: Store) -> list[str]:
    with connected(store) as kvstores, kvstores.reading("the list of arrays"):
        database = ts.KvStore.open(kvstores.spec("", "", ocdbt=True), context=kvstores.context).result()
        keys = [key.decode() for key in database.list().result()]
    return [key.removesuffix(f"/{_ZARR3}") for key in keys if key.endswith(f"/{_ZARR3}")]


def _search_folders(store: Store, folder: str) -> Iterator[StoredArray]:
    names = store.list(folder)
    if _ZARR2 in names or _ZARR3 in names:
        yield StoredArray("", folder, zarr3=_ZARR3 in names, ocdbt=False)
        return
    for name in names:
        yield from _search_folders(store, join(folder, name))
