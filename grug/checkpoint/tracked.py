"""A rank's tracked state as JSON, with tags for what JSON lacks. Reading it back runs no code."""

import base64
import io
import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from grug.errors import ConfigError

_COLLECTIONS: dict[str, Any] = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}


def encode(states: Mapping[str, Any]) -> bytes:
    return json.dumps({name: _tagged_state(name, state) for name, state in states.items()}).encode()


def decode(data: bytes | None) -> dict[str, Any]:
    return {name: _untagged(state) for name, state in json.loads(data or b"{}").items()}


class _Unstorable(Exception):
    """A value that would not come back. `place` grows as the exception leaves each container."""

    def __init__(self, value: Any) -> None:
        self.value, self.place = value, ""


def _tagged_state(name: str, state: Any) -> Any:
    try:
        return _tagged(state)
    except _Unstorable as error:
        kind, place = type(error.value).__name__, f" at {error.place}" if error.place else ""
        fix = "Return numbers, text, bytes or numpy arrays, in lists, tuples, sets or dicts."
        if isinstance(error.value, np.ndarray | np.generic):
            kind = f"{kind} of {error.value.dtype}"
        if hasattr(error.value, "sharding"):
            kind, fix = "JAX array", "Put it in the state, or return np.asarray of it (of a key's jax.random.key_data)."
        raise ConfigError(f"worker.track({name!r}) got a {kind}{place}, which cannot be stored. {fix}") from None


def _tagged_item(key: Any, item: Any) -> Any:
    try:
        return _tagged(item)
    except _Unstorable as error:
        error.place = f"[{key!r}]{error.place}"
        raise


def _tagged(value: Any) -> Any:
    if value is None or type(value) in (bool, int, float, str):
        return value
    if type(value) in _COLLECTIONS.values():
        return {type(value).__name__: [_tagged_item(index, item) for index, item in enumerate(value)]}
    if isinstance(value, Mapping):
        return {"dict": [[_tagged(key), _tagged_item(key, item)] for key, item in value.items()]}
    if isinstance(value, bytes):
        return {"bytes": base64.b64encode(value).decode()}
    is_plain = isinstance(value, np.ndarray | np.generic) and not isinstance(value, np.ma.MaskedArray)
    # numpy's file format cannot name the types that other packages add, such as float8.
    if is_plain and not value.dtype.hasobject and value.dtype.kind != "V" and value.dtype.isbuiltin != 2:
        np.save(stored := io.BytesIO(), value, allow_pickle=False)
        return {"array" if isinstance(value, np.ndarray) else "scalar": base64.b64encode(stored.getvalue()).decode()}
    raise _Unstorable(value)


def _untagged(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    [(tag, content)] = value.items()
    if tag in _COLLECTIONS:
        return _COLLECTIONS[tag](map(_untagged, content))
    if tag == "dict":
        return {_untagged(key): _untagged(item) for key, item in content}
    data = base64.b64decode(content)
    if tag == "bytes":
        return data
    array = np.load(io.BytesIO(data), allow_pickle=False)
    return array if tag == "array" else array[()]
