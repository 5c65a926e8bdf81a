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
    run = resolved.config.run
    if run.init_from is None:
        return None
    source, step = _locate(run.init_from, resolved)
    # From another grug run, step 0 is the usual way to take its whole state into a new one.
    is_moved = source.format != "grug" and not run.init_only
    if step is not None and step != run.init_step and (run.init_step or is_moved):
        warn(
            f"run.init_from holds the state after step {step}, and this run goes on from step {run.init_step}. "
            f"To count on from there, set run.init_step={step}."
        )
    return source


def _locate(url: str, resolved: Resolved) -> tuple[InitSource, int | None]:
    """The source, and the steps that it has behind it if it says."""
    if not huggingface.is_remote(url):
        store = open_store(url, storage_env(resolved))
        if manager.split_path(url)[1] is not None or store.exists("run.json"):
            return _in_run(url, resolved)
        workers_here = resolved.config.cluster.on_this_machine and resolved.config.run.command is None
        if found := layouts.locate(store, workers_here=workers_here):
            kind, place = found
            return InitSource(place, None, kind), layouts.step_of(store, place)
    if model := huggingface.locate(url, resolved):
        return InitSource(model, None, "huggingface"), None
    raise ConfigError(
        f"run.init_from={url} is no checkpoint. Give a run directory or one of its checkpoints, a folder that Orbax or "
        "Levanter wrote, or a Hugging Face model."
    )


def _in_run(url: str, resolved: Resolved) -> tuple[InitSource, int]:
    try:
        directory, checkpoint = manager.open_checkpoint(url, env=storage_env(resolved))
    except ConfigError as error:
        raise ConfigError(f"run.init_from is no checkpoint of a run: {error}") from None
    require_same_model(directory, checkpoint, resolved, "Undo them, or unset run.init_from.")
    return InitSource(directory.url, checkpoint.key), checkpoint.step


def ignored_settings(resolved: Resolved, typed: Set[str]) -> str | None:
    """A warning, if this launch gives a new run's settings to one that has checkpoints. `typed` are its overrides."""
    run, unset = resolved.config.run, RunConfig()
    if not (given := [name for name in _FOR_NEW_RUNS if getattr(run, name) != getattr(unset, name)]):
        return None
    try:
        directory = open_directory(resolved, on_node=False)
        if directory.identity() is None:
            return None
        before = stored_config(directory).config.run
        if run.init_from and not huggingface.is_remote(run.init_from):
            # A launch stores a path as an absolute one.
            run = replace(run, init_from=open_store(run.init_from).url)
        keys = [f"run.{n}" for n in given if f"run.{n}" in typed or getattr(run, n) != getattr(before, n)]
        if not keys or (newest := manager.read_catalog(directory).newest) is None:
            return None
    except GrugError:
        # The launch says what is wrong.
        return None
    return (
        f"{', '.join(keys)} {'are' if keys[1:] else 'is'} ignored: {directory.url} goes on from its own checkpoint of "
        f"step {newest.step}. To start anew, choose another run.dir."
    )
