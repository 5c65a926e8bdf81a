"""Between a config and its run directory: the config that a directory holds, and the directory that a config names."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from grug.config.resolved import Resolved
from grug.errors import ConfigError
from grug.rundir.directory import RunDirectory
from grug.storage import open_store


def stored_launch(directory: RunDirectory, number: int | None = None) -> dict[str, Any]:
    launch = directory.launch(number)
    if launch is None:
        raise ConfigError(f"{directory.url} has no readable config under launches/. Use `grug run` with its config.")
    return launch


def stored_config(directory: RunDirectory, number: int | None = None) -> Resolved:
    """What a launch, by default the newest, ran with last. Its `run.dir` is where the directory is now."""
    data = directory.resolved(number) or stored_launch(directory, number)["resolved"]
    return in_directory(Resolved.from_json(data), directory.url)


def in_directory(resolved: Resolved, url: str) -> Resolved:
    return replace(resolved, config=replace(resolved.config, run=replace(resolved.config.run, dir=url)))


_CLIENT_PREFIXES = ("AWS_", "GOOGLE_", "GCSFS_", "STORAGE_EMULATOR_")


def open_directory(resolved: Resolved) -> RunDirectory:
    """The launcher and the supervisors write to the directory too, so they need what the workers are given."""
    url = str(resolved.config.run.dir)
    if "://" in url + (resolved.config.run.init_from or ""):
        given: Mapping[str, str | None] = {**resolved.config.env, **resolved.secrets}
        os.environ.update({name: text for name, text in given.items() if text and name.startswith(_CLIENT_PREFIXES)})
    return RunDirectory(open_store(url))
