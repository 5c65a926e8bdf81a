"""Opens a run's directory with the credentials that its config gives."""

import os
from collections.abc import Mapping

from grug.config.resolved import Resolved
from grug.rundir.directory import RunDirectory
from grug.rundir.store import open_store

_CLIENT_PREFIXES = ("AWS_", "GOOGLE_", "GCSFS_", "STORAGE_EMULATOR_")


def open_directory(resolved: Resolved) -> RunDirectory:
    """The launcher and the supervisors write to the directory too, so they need what the workers are given."""
    url = str(resolved.config.run.dir)
    if "://" in url + (resolved.config.run.init_from or ""):
        given: Mapping[str, str | None] = {**resolved.config.env, **resolved.secrets}
        os.environ.update({name: text for name, text in given.items() if text and name.startswith(_CLIENT_PREFIXES)})
    return RunDirectory(open_store(url))
