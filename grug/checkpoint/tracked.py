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
    return json.dumps({name: _tagged(state, name) for name, state in states.items()}).encode()


def decode(data: bytes | None) -> dict[str, Any]:
    return {name: _untagged(state) for name, state in json.loads(data or b"{}").items()}


def _tagged(value: Any, name: str) -> Any:
    if value is None or type(value) in (bool, int, float, str):
        return value
    if type(value) in _COLLECTIONS.values():
        return {type(value).__name__: [_tagged(item, name) for item in value]}
    if isinstance(value, Mapping):
        return {"dict": [[_tagged(key, name), _tagged(item, name)] for key, item in value.items()]}
    if isinstance(value, bytes):
        return {"bytes": base64.b64encode(value).decode()}
    if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject and value.dtype.kind != "V":
        np.save(stored := io.BytesIO(), value, allow_pickle=False)
        return {"array" if isinstance(value, np.ndarray) else "scalar": base64.b64encode(stored.getvalue()).decode()}
    raise ConfigError(
        f"worker.track({name!r}) got a {type(value).__name__}, which cannot be stored. Return numbers, text, bytes or "
        "numpy arrays, in lists, tuples, sets or dicts."
    )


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
