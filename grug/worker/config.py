"""The config inside a worker, as the user's own class if the worker can import it."""

import dataclasses
import importlib
import sys
from collections.abc import Mapping
from dataclasses import field
from typing import Any

from grug.config.parsing.kinds import fields_of
from grug.config.resolved import Resolved
from grug.config.schema import LaunchConfig


def worker_config(data: Mapping[str, Any], schema: type[LaunchConfig] | None = None) -> LaunchConfig:
    """The config inside a worker: as the user's own class if it can be found, and else as a stand-in for it."""
    schema = schema or _find_schema(data["schema"]["module"], data["schema"]["qualname"])
    resolved = Resolved.from_json(data, schema=schema)
    return _stand_in(resolved.config, resolved.extra)


def _find_schema(module: str, qualname: str) -> type[LaunchConfig] | None:
    def inside(found: Any) -> type[LaunchConfig] | None:
        for name in qualname.split("."):
            found = getattr(found, name, None)
        return found if isinstance(found, type) and issubclass(found, LaunchConfig) else None

    # The worker's script comes before an import, which would run that script a second time under another name.
    if found := inside(sys.modules.get(module)) or inside(sys.modules.get("__main__")):
        return found
    try:
        return inside(importlib.import_module(module))
    except Exception:  # A module written for the launching machine can fail here in any way.
        return None


class _Section(dict[str, Any]):
    """Stored settings whose class is out of reach, readable by attribute or by key."""

    def __getattribute__(self, name: str) -> Any:
        # A setting may be called `items` or `values`.
        return self[name] if name in self else super().__getattribute__(name)


def _readable(data: Any) -> Any:
    if isinstance(data, dict):
        return _Section({name: _readable(child) for name, child in data.items()})
    return tuple(map(_readable, data)) if isinstance(data, list) else data


def _stand_in(section: Any, extra: Mapping[str, Any]) -> Any:
    if not extra:
        return section
    base: type = type(section)
    known = {name: _stand_in(getattr(section, name), extra.get(name, {})) for name in fields_of(base)}
    added = {name: _readable(child) for name, child in extra.items() if name not in known}
    fields = [(name, Any, field(default=None)) for name in added]
    cls = dataclasses.make_dataclass(base.__name__, fields, bases=(base,), frozen=True)
    return cls(**known, **added)
