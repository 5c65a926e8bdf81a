"""The small JSON files in which Orbax and Levanter describe a checkpoint. No JAX here, since the launcher asks."""

import json
from typing import Any

from grug.errors import ConfigError
from grug.storage import Store

ORBAX_STEP = "_CHECKPOINT_METADATA"
ORBAX_TREE = "_METADATA"
ORBAX_COMMIT = "commit_success.txt"
LEVANTER_COMMIT = "metadata.json"
LEVANTER_ARRAYS = "manifest.json"
OCDBT_ROOT = "manifest.ocdbt"
# The folder that holds the tree of an item that JaxRandomKeySave wrote.
RANDOM_KEY = "jax_random_key"

PUT_BACK = "Put back a copy of it, or give run.init_from another step."

_HANDLERS_OF_ARRAYS = {
    *("StandardCheckpointHandler", "PyTreeCheckpointHandler", "BasePyTreeCheckpointHandler", "PyTreeHandler"),
    "JaxRandomKeyCheckpointHandler",
}


def join(*keys: str) -> str:
    return "/".join(key for key in keys if key)


def read_record(store: Store, key: str) -> dict[str, Any] | None:
    """A JSON object, or None if the file is absent."""
    if (data := store.read(key)) is None:
        return None
    try:
        record = json.loads(data)
    except ValueError:
        record = None
    if not isinstance(record, dict):
        raise ConfigError(f"{store.path(key)} is cut short or damaged. {PUT_BACK}")
    return record


def orbax_items(store: Store, step: str) -> dict[str, str]:
    """The name of each item that holds arrays, and the key of the folder with its tree. A bare tree has no name."""
    names = store.list(step)
    if ORBAX_TREE in names:
        return {"": step}
    items = {}
    for name in (name for name in names if name not in (ORBAX_STEP, ORBAX_COMMIT)):
        files = store.list(join(step, name))
        if ORBAX_TREE in files:
            items[name] = join(step, name)
        elif RANDOM_KEY in files:
            items[name] = join(step, name, RANDOM_KEY)
    handlers = (read_record(store, join(step, ORBAX_STEP)) or {}).get("item_handlers") or {}
    for name, handler in handlers.items() if isinstance(handlers, dict) else [("", handlers)]:
        if name not in items and str(handler).rpartition(".")[2] in _HANDLERS_OF_ARRAYS:
            raise ConfigError(f"{store.path(join(step, name, ORBAX_TREE))} is missing. {PUT_BACK}")
    return items
