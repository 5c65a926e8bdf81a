"""Where the arrays of an Orbax checkpoint lie, and what they are called."""

import json
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import orbax.checkpoint as ocp
from etils import epath

from grug.checkpoint.arrays.manifest import Damaged
from grug.checkpoint.foreign.records import OCDBT_ROOT, ORBAX_TREE, PUT_BACK, RANDOM_KEY, join, orbax_items, read_record
from grug.checkpoint.foreign.zarr_source import StoredArray
from grug.storage import Store

_ARRAY_TYPES = ("jax.Array", "np.ndarray", "scalar")
# What Orbax calls the one leaf of an ArraySave, and that of a JaxRandomKeySave, which holds one.
_LONE_ARRAY = "checkpoint"


def stored_arrays(store: Store, init_only: Sequence[str]) -> dict[str, StoredArray]:
    """Each item is a subtree under its own name. A lone item is the whole state, unless `init_only` names it."""
    trees = {item: tree for item, folder in orbax_items(store, "").items() if (tree := _tree(store, folder))}
    if len(trees) == 1:
        ((item, tree),) = trees.items()
        if item not in _first_keys(init_only) or item in _first_keys([*tree]):
            return tree
    return {
        item if [*tree] == [_LONE_ARRAY] else f"{item}.{name}": array
        for item, tree in trees.items()
        for name, array in tree.items()
    }


def _first_keys(names: Sequence[str]) -> set[str]:
    return {name.partition(".")[0] for name in names}


def _tree(store: Store, folder: str) -> dict[str, StoredArray]:
    record = read_record(store, join(folder, ORBAX_TREE)) or {}
    if record.get("use_ocdbt") is None:
        record["use_ocdbt"] = store.exists(join(folder, OCDBT_ROOT))
    try:
        leaves, key_impls = _leaves(record), _key_impls(store, folder)
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise Damaged(f"Orbax cannot read the metadata in {store.path(folder)}: {error!r}. {PUT_BACK}") from None
    omits_zeros = not record.get("store_array_data_equal_to_fill_value")
    arrays = {
        leaf.name: StoredArray(
            folder, leaf.name, leaf.use_zarr3, leaf.is_ocdbt_checkpoint, omits_zeros, key_impls.get(leaf.name)
        )
        for leaf in leaves
    }
    if folder.endswith(f"/{RANDOM_KEY}") and (read_record(store, f"{folder}_metadata/metadata") or {}).get("typed"):
        # Orbax stores no more than that the key was typed, and restores it as the default kind.
        return {
            name: replace(array, key_impl=jax.config.values["jax_default_prng_impl"]) for name, array in arrays.items()
        }
    return arrays


def _leaves(record: dict[str, Any]) -> list[Any]:
    """Orbax's ParamInfo of each array in a tree's record. Orbax gets a copy, since it cannot reach every store."""
    collector = _Collector([])
    with tempfile.TemporaryDirectory(prefix="grug-orbax-") as copy:
        Path(copy, ORBAX_TREE).write_text(json.dumps(record))
        if record["tree_metadata"]:
            ocp.BasePyTreeCheckpointHandler(type_handler_registry=collector).metadata(epath.Path(copy))
    return collector.leaves


class _Collector:
    """A registry of Orbax's type handlers, and each handler in it. It notes the arrays that it is asked about."""

    def __init__(self, leaves: list[Any], value_type: Any = None) -> None:
        self.leaves = leaves
        self._value_type = value_type

    def get(self, value_type: Any) -> Any:
        # Orbax asks by name for what is stored, and by class for the settings of its own handler.
        return _Collector(self.leaves, value_type) if isinstance(value_type, str) else ocp.type_handlers.ArrayHandler()

    async def metadata(self, infos: Sequence[Any]) -> list[Any]:
        if self._value_type in _ARRAY_TYPES:
            self.leaves += infos
        return [ocp.metadata.Metadata(name=info.name, directory=info.parent_dir) for info in infos]


def _key_impls(store: Store, folder: str) -> dict[str, str]:
    """Every process that saved has left the same list, so one is enough."""
    lists = join(folder, "array_metadatas")
    first = next((name for name in store.list(lists) if name.startswith("process_")), None)
    record = read_record(store, join(lists, first)) if first else None
    arrays = (entry["array_metadata"] for entry in (record or {}).get("array_metadatas", ()))
    return {
        each["param_name"]: impl for each in arrays if (impl := (each.get("ext_metadata") or {}).get("random_key_impl"))
    }
