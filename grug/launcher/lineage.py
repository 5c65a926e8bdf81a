"""Whether a launch may continue the weights that it finds, and what it changes."""

import json
import zlib
from collections.abc import Iterator
from typing import Any

from grug.checkpoint.catalog import Checkpoint
from grug.config.resolved import Resolved
from grug.errors import ConfigError
from grug.planning.diff import Change, changes, given_settings
from grug.rundir.directory import RunDirectory
from grug.rundir.stored_config import stored_config

# These change how the weights are trained or computed with, and not what they mean.
_FREE_TO_CHANGE = frozenset(
    f"trainer.model.{name}"
    for name in (
        "from",
        "capacity_factor",
        "balance_loss",
        "router_bias_rate",
        "compute_dtype",
        "remat",
        "dropless_dispatch",
        "z_loss",
        "router_z_loss",
        "attention",
        "attend_across_documents",
    )
)


def changes_since_last_launch(directory: RunDirectory, resolved: Resolved) -> list[Change]:
    return changes(stored_config(directory), resolved) if directory.launch() else []


def repeats_last_launch(directory: RunDirectory, status: dict[str, Any], resolved: Resolved) -> bool:
    """After a failure, a person may also have mended the code or the data."""
    return status.get("state") != "failed" and not changes_since_last_launch(directory, resolved)


def data_digest(resolved: Resolved) -> str:
    """Of the command and of each setting with `data` in its name. Losses are comparable while it stays the same."""
    settings = given_settings(resolved).items()
    chosen = {key: value for key, (value, _) in settings if "data" in key or key == "run.command"}
    return f"{zlib.crc32(json.dumps(chosen, sort_keys=True).encode()):08x}"


def require_same_model(directory: RunDirectory, checkpoint: Checkpoint, resolved: Resolved, advice: str) -> None:
    """A user's own trainer is held only to the tree, shapes and types of its state, which the workers check."""
    if directory.launch(checkpoint.launch) is None:
        return
    if problems := list(_model_changes(stored_config(directory, checkpoint.launch), resolved)):
        path = directory.store.path(checkpoint.key)
        raise ConfigError(f"The weights in {path} would mean something else after these changes:", *problems, advice)


def _model_changes(before: Resolved, after: Resolved) -> Iterator[str]:
    if before.config.run.command is None and after.config.run.command is None:
        for change in changes(before, after):
            is_model = change.key.startswith("trainer.model.") and change.key not in _FREE_TO_CHANGE
            if is_model or change.key == "trainer.data.tokenizer":
                yield f"  {change}"
