"""The folder that an export fills. It has no config.json, and so is no model, until all else is durable."""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence

from grug.errors import ConfigError, GrugError, LaunchError
from grug.pretrained.base import CONFIG
from grug.rundir.directory import RunDirectory, encode
from grug.rundir.lease import Lease
from grug.storage import Store, open_store

# While an export runs, this holds its lease and the names of its files. Only those may a later one remove.
_UNFINISHED = ".grug-export"
_FILES = "files.json"


def require_unused(store: Store) -> list[str]:
    """Returns the files that an unfinished export has left. Anything else there is the user's."""
    if os.path.isfile(store.url):
        raise ConfigError(f"{store.url} is a file. Give a new or empty folder for OUT.")
    found = [name for name in store.list("") if name != _UNFINISHED]
    left = (RunDirectory(store).read(f"{_UNFINISHED}/{_FILES}") or {}).get("files", [])
    if others := [name for name in found if name not in left]:
        more = f" and {len(others) - 1:,} more" if others[1:] else ""
        raise ConfigError(f"{store.url} holds {others[0]}{more} already. Give a new or empty folder for OUT.")
    return found


@contextlib.contextmanager
def filling(store: Store, files: Sequence[str], config: bytes, say: Callable[[str], None]) -> Iterator[None]:
    """The caller writes `files`, and then config.json follows. After an error, what was written is removed."""
    existed = store.exists("")
    own = RunDirectory(open_store(store.path(_UNFINISHED)))
    try:
        lease = Lease(own, say)
    except LaunchError:
        raise ConfigError(f"Another grug export is writing {store.url}. Wait for it, or give another OUT.") from None
    written: Sequence[str] = ()
    try:
        for name in require_unused(store):
            store.delete(name)
        own.store.write(_FILES, encode({"files": files}))
        written = files
        yield
        store.settle(files)
        lease.check()
        store.write(CONFIG, config)
        written = ()
    finally:
        # If storage is away, the next export clears up. One that has taken this one for dead has done so.
        with contextlib.suppress(GrugError, OSError):
            try:
                lease.check()
                for name in written:
                    store.delete(name)
            finally:
                lease.release()
            store.delete(_UNFINISHED)
            if written and not existed:
                os.rmdir(store.url)
