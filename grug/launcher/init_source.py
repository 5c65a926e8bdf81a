"""Finds the checkpoint that `run.init_from` names, and says when a launch has no use for it."""

from collections.abc import Callable, Set
from dataclasses import replace

from grug.checkpoint import manager
from grug.checkpoint.foreign import layouts
from grug.config.resolved import Resolved
from grug.config.sections.run import RunConfig
from grug.controller.state import InitSource
from grug.errors import ConfigError, GrugError
from grug.huggingface import locating as huggingface
from grug.launcher.lineage import require_same_model
from grug.rundir.stored_config import open_directory, storage_env, stored_config
from grug.storage import open_store

_FOR_NEW_RUNS = ("init_from", "init_only", "init_step")


def find_source(resolved: Resolved, warn: Callable[[str], None] = lambda text: None) -> InitSource | None:
    url = resolved.config.run.init_from
    if url is None:
        return None
    if not huggingface.is_remote(url):
        env = storage_env(resolved)
        run_dir, name = manager.split_path(url)
        if name is not None or open_store(run_dir, env).exists("run.json"):
            return _in_run(url, resolved)
        if found := layouts.locate(open_store(url, env)):
            return InitSource(found[1], None, found[0])
    if place := huggingface.locate(url, resolved):
        return InitSource(place, None, "huggingface")
    raise ConfigError(
        f"run.init_from={url} is no checkpoint. Give a run directory or one of its checkpoints, a folder that Orbax or "
        "Levanter wrote, or a Hugging Face model."
    )


def _in_run(url: str, resolved: Resolved) -> InitSource:
    try:
        directory, checkpoint = manager.open_checkpoint(url, env=storage_env(resolved))
    except ConfigError as error:
        raise ConfigError(f"run.init_from={url} is no checkpoint of a run: {error}") from None
    require_same_model(directory, checkpoint, resolved, "Undo them, or unset run.init_from.")
    return InitSource(directory.url, checkpoint.key)


def ignored_settings(resolved: Resolved, typed: Set[str]) -> str | None:
    """A warning, if this launch gives a new run's settings to one that has checkpoints. `typed` are its overrides."""
    run, unset = resolved.config.run, RunConfig()
    if not (given := [name for name in _FOR_NEW_RUNS if getattr(run, name) != getattr(unset, name)]):
        return None
    try:
        directory = open_directory(resolved, on_node=False)
        if directory.identity() is None or (newest := manager.read_catalog(directory).newest) is None:
            return None
        before = stored_config(directory).config.run
        if run.init_from and not huggingface.is_remote(run.init_from):
            # A launch stores a path as an absolute one.
            run = replace(run, init_from=open_store(run.init_from).url)
    except GrugError:
        # The launch says what is wrong.
        return None
    if not (keys := [f"run.{n}" for n in given if f"run.{n}" in typed or getattr(run, n) != getattr(before, n)]):
        return None
    return (
        f"{', '.join(keys)} {'are' if keys[1:] else 'is'} ignored: {directory.url} goes on from its own checkpoint of "
        f"step {newest.step}. To start anew, choose another run.dir."
    )
