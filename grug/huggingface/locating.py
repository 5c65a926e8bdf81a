"""Finds the model that `run.init_from` names, and checks it against the run's. No JAX here, since the launcher asks."""

from collections.abc import Mapping

from grug.config.resolved import Resolved
from grug.config.schema import LaunchConfig
from grug.config.sections.trainer import ModelConfig
from grug.config.tree import as_text
from grug.errors import ConfigError, StorageError
from grug.huggingface.stored import StoredWeight, stored_weights
from grug.pretrained.base import CONFIG, Folder
from grug.pretrained.families import describe
from grug.pretrained.folders import is_on_hub, is_on_web, open_folder
from grug.rundir.stored_config import storage_env


def is_remote(name: str) -> bool:
    """Whether it is on the Hub or a web server, and so in no store."""
    return is_on_hub(name) or is_on_web(name)


def locate(name: str, resolved: Resolved) -> str | None:
    """What the workers open, once it is checked against the config. None if it looks like no Hugging Face model."""
    try:
        folder = open_folder(name, storage_env(resolved))
        return None if checked_weights(folder, resolved.config, resolved.origins) is None else folder.url
    except ConfigError as error:
        raise ConfigError(f"run.init_from: {error.problems[0]}", *error.problems[1:]) from None
    except StorageError as error:
        raise ConfigError(f"run.init_from: {error}") from None


def checked_weights(
    folder: Folder, config: LaunchConfig, origins: Mapping[str, str] = {}
) -> dict[str, StoredWeight] | None:
    """None without a config.json. A user's own trainer is held only to the names and shapes of its state."""
    content = folder.read_json(CONFIG)
    if content is None:
        return None
    is_built_in = config.run.command is None
    sequence = config.trainer.data.sequence if is_built_in else None
    architecture = describe(content, folder.path(CONFIG), sequence).architecture
    differences = [
        f"  {key}={as_text(own)}{f' ({origins[key]})' if key in origins else ''}, where it has {as_text(theirs)}"
        for name, theirs in architecture.items()
        if is_built_in and (own := getattr(config.trainer.model, name)) != theirs and (key := f"trainer.model.{name}")
    ]
    if differences:
        advice = "Undo them" if config.trainer.model.from_ else f"Set trainer.model.from={config.run.init_from}"
        raise ConfigError(
            f"{folder.path(CONFIG)} describes another model than these settings do:",
            *differences,
            f"{advice}, or start from other weights.",
        )
    return stored_weights(folder, ModelConfig(**architecture))
