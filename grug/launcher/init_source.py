"""Finds the checkpoint that `run.init_from` names."""

from grug.checkpoint import manager
from grug.checkpoint.foreign import layouts
from grug.config.resolved import Resolved
from grug.controller.state import InitSource
from grug.errors import ConfigError
from grug.huggingface import locating as huggingface
from grug.launcher.lineage import require_same_model
from grug.rundir.stored_config import storage_env
from grug.storage import open_store


def find_source(resolved: Resolved) -> InitSource | None:
    url = resolved.config.run.init_from
    if url is None:
        return None
    if not huggingface.is_remote(url):
        env = storage_env(resolved)
        run_dir, key = manager.split_path(url)
        if key is not None or open_store(run_dir, env).exists("run.json"):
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
