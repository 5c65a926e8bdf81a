"""The files that let zarr and Orbax read a checkpoint. A worker restores from the manifest, and only checks these."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from grug.checkpoint.arrays.manifest import MANIFEST, Leaf, Manifest, ResumeInfo, checksum, encode_manifest

TREE = "_METADATA"
_SEQUENCE_KEY, _DICT_KEY = 1, 2


@dataclass(frozen=True)
class Entry:
    """A position in the tree: an array, or Orbax's name for what is empty there."""

    keys: tuple[str, ...]
    in_sequence: tuple[bool, ...]
    value: Leaf | str


def empty_type(node: Any) -> str | None:
    """Orbax's name for a node that has no leaves, or None for any other node."""
    if node is None:
        return "None"
    if not isinstance(node, dict | list | tuple) or node:
        return None
    if isinstance(node, tuple):
        return "None" if hasattr(node, "_fields") else "Tuple"
    return "Dict" if isinstance(node, dict) else "List"


def describing_files(entries: Sequence[Entry], world_size: int, resume: ResumeInfo | None) -> dict[str, bytes]:
    """These files, and the manifest that has their checksums."""
    files = _interop_files(entries)
    leaves = tuple(entry.value for entry in entries if isinstance(entry.value, Leaf))
    sums = {name: checksum(data) for name, data in files.items()}
    return files | {MANIFEST: encode_manifest(Manifest(world_size, leaves, sums, resume))}


def read_entries(tree: bytes, manifest: Manifest) -> list[Entry]:
    """From the content of the file TREE, which has the arrays in the manifest's order."""
    leaves = iter(manifest.leaves)
    return [
        Entry(
            tuple(key["key"] for key in entry["key_metadata"]),
            tuple(key["key_type"] == _SEQUENCE_KEY for key in entry["key_metadata"]),
            value["value_type"] if (value := entry["value_metadata"])["skip_deserialize"] else next(leaves),
        )
        for entry in json.loads(tree)["tree_metadata"].values()
    ]


def _interop_files(entries: Sequence[Entry]) -> dict[str, bytes]:
    leaves = [entry.value for entry in entries if isinstance(entry.value, Leaf)]
    documents: dict[str, Any] = {f"{leaf.folder}/zarr.json": _zarr_array(leaf) for leaf in leaves}
    documents[TREE] = {
        "tree_metadata": {str(entry.keys): _tree_entry(entry) for entry in entries},
        "use_ocdbt": False,
        "use_zarr3": True,
        # With this, Orbax fails on a missing chunk instead of reading zeros.
        "store_array_data_equal_to_fill_value": True,
        "custom_metadata": None,
    }
    documents["array_metadatas/process_0"] = {"array_metadatas": [_array_metadata(leaf) for leaf in leaves]}
    files = {name: json.dumps(document).encode() for name, document in documents.items()}
    # Orbax refuses a folder without this marker.
    return files | {"commit_success.txt": b"For Orbax. Only _grug/commit.json says that this checkpoint is complete.\n"}


def _zarr_array(leaf: Leaf) -> dict[str, Any]:
    return {
        "zarr_format": 3,
        "node_type": "array",
        "shape": leaf.shape,
        "data_type": leaf.dtype,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": leaf.chunk}},
        # Dots keep an array in one folder, and each folder costs a flush.
        "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
        "fill_value": False if leaf.dtype == "bool" else [0, 0] if leaf.dtype.startswith("complex") else 0,
        "codecs": [{"name": "bytes", "configuration": {"endian": "little"}}, {"name": "crc32c"}],
    }


def _tree_entry(entry: Entry) -> dict[str, Any]:
    if isinstance(entry.value, str):
        value_type = entry.value
    else:
        # As np.ndarray, Orbax restores without being given shardings, and still honours any that it is given.
        value_type = "scalar" if entry.value.kind in ("python", "numpy_scalar") else "np.ndarray"
    return {
        "key_metadata": [
            {"key": key, "key_type": _SEQUENCE_KEY if in_sequence else _DICT_KEY}
            for key, in_sequence in zip(entry.keys, entry.in_sequence, strict=True)
        ],
        "value_metadata": {"value_type": value_type, "skip_deserialize": isinstance(entry.value, str)},
    }


def _array_metadata(leaf: Leaf) -> dict[str, Any]:
    return {
        "array_metadata": {
            "param_name": leaf.folder,
            "write_shape": leaf.chunk,
            "chunk_shape": leaf.chunk,
            "ext_metadata": {"random_key_impl": leaf.key_impl} if leaf.key_impl else None,
        }
    }
