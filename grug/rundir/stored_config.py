"""Between a config and its run directory: the config that a directory holds, and the directory that a config names."""

from dataclasses import replace
from typing import Any

from grug.config.env.clients import client_env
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


def storage_env(resolved: Resolved, *, on_node: bool = True) -> dict[str, str]:
    """This process's environment, with what the config gives the workers to reach storage: grug uses it too."""
    return client_env({**resolved.config.env, **resolved.secrets}, on_node=on_node)


def open_directory(resolved: Resolved, *, on_node: bool = True) -> RunDirectory:
    return RunDirectory(open_store(str(resolved.config.run.dir), storage_env(resolved, on_node=on_node)))
