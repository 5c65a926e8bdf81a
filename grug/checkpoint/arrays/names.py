"""What the leaves of a pytree are called: exactly, for grug, and as folders, for Orbax."""

import hashlib
import sys
from collections import Counter
from collections.abc import Sequence
from typing import Any
from urllib.parse import quote

from jax.tree_util import DictKey, FlattenedIndexKey, GetAttrKey, SequenceKey

KeyPath = tuple[Any, ...]

# Top-level names that mean something to grug or to Orbax.
_RESERVED = {
    "_grug",
    "_METADATA",
    "_CHECKPOINT_METADATA",
    "_sharding",
    "_strings.json",
    "array_metadatas",
    "commit_success.txt",
    "manifest.ocdbt",
}
_LONGEST_NAME_BYTES = 255


def exact_name(path: KeyPath) -> str:
    """A leaf's identity, such as ['layers'][0].weight. Stored, so it does not rely on how JAX prints paths."""
    parts = (f".{key.name}" if isinstance(key, GetAttrKey) else f"[{_label(key)!r}]" for key in path)
    return "".join(parts) or "(root)"


def orbax_keys(paths: Sequence[KeyPath]) -> list[tuple[str, ...]]:
    """Each path as Orbax spells it. If that gives unsafe or colliding folders, the odd keys are escaped."""
    plain = [tuple(str(_label(key)) for key in path) or ("value",) for path in paths]
    return plain if _are_distinct_folders([".".join(keys) for keys in plain]) else _escaped(paths)


def folder_name(keys: tuple[str, ...]) -> str:
    name = ".".join(keys)
    if len(name.encode()) <= _LONGEST_NAME_BYTES:
        return name
    return f"{quote(name, safe='')[:200]}~{hashlib.sha256(name.encode()).hexdigest()[:32]}"


def _label(key: Any) -> Any:
    if isinstance(key, GetAttrKey):
        return key.name
    if isinstance(key, SequenceKey):
        return key.idx
    return key.key if isinstance(key, DictKey | FlattenedIndexKey) else key


def _as_disk_sees(name: str) -> str:
    return name.casefold() if sys.platform == "darwin" else name


def _are_distinct_folders(names: list[str]) -> bool:
    taken = Counter(_as_disk_sees(name) for name in [*names, *_RESERVED])
    for name in names:
        parts = _as_disk_sees(name).split("/")
        parents = ("/".join(parts[:n]) for n in range(1, len(parts)))
        unsafe = not name.isprintable() or any(not part or part.startswith(".") for part in parts)
        if unsafe or taken[_as_disk_sees(name)] > 1 or any(parent in taken for parent in parents):
            return False
    return True


def _escaped(paths: Sequence[KeyPath]) -> list[tuple[str, ...]]:
    chosen: dict[tuple[tuple[str, ...], str], str] = {}
    uses = Counter((tuple[str, ...](), _as_disk_sees(name.partition(".")[0])) for name in _RESERVED)
    result = []
    for path in paths:
        keys: tuple[str, ...] = ()
        for key in path:
            child = (keys, exact_name((key,)))
            if child not in chosen:
                text = quote(str(_label(key)), safe="", errors="backslashreplace") or "%"
                text = text.replace(".", "%2E").replace("~", "%7E")
                uses[keys, _as_disk_sees(text)] += 1
                count = uses[keys, _as_disk_sees(text)]
                chosen[child] = text if count == 1 else f"{text}~{count}"
            keys += (chosen[child],)
        result.append(keys)
    return result
