"""Rebuilds the config in a worker, as the user's own class if the worker can import it."""

import contextlib
import dataclasses
import importlib
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from grug.config.parsing.kinds import as_arguments, is_section, values_in
from grug.config.resolved import Resolved
from grug.config.schema import LaunchConfig
from grug.errors import ConfigError


def worker_config(data: Mapping[str, Any], schema: type[LaunchConfig] | None = None) -> LaunchConfig:
    """Reads what `Resolved.to_json` wrote. If the user's class is not found, their settings are still attributes."""
    schema = schema or _find_schema(data["schema"]["module"], data["schema"]["qualname"])
    # Importing the running script would run it a second time, and register its choices again.
    script = Path(getattr(sys.modules["__main__"], "__file__", "")).stem
    for module in data.get("choice_modules", ()) if schema else ():
        if module.rpartition(".")[2] != script:
            # Decoding names a choice that is still missing.
            with contextlib.suppress(Exception):
                importlib.import_module(module)
    try:
        resolved = Resolved.from_json(data, schema=schema)
    except ConfigError:
        if data["config"]["run"]["command"] is not None:
            raise
        # The built-in trainer reads none of the user's sections.
        resolved = Resolved.from_json(data)
    if "draccus" in sys.modules:
        # The script may dump it.
        importlib.import_module("grug.config.draccus_codecs")
    return _with_extra_fields(resolved.config, resolved.extra)


def _find_schema(module: str, qualname: str) -> type[LaunchConfig] | None:
    def class_in(found: Any) -> type[LaunchConfig] | None:
        for name in qualname.split("."):
            found = getattr(found, name, None)
        return found if isinstance(found, type) and issubclass(found, LaunchConfig) else None

    # Look in the running script first, because importing it would run it a second time under another name.
    if found := class_in(sys.modules.get(module)) or class_in(sys.modules.get("__main__")):
        return found
    try:
        return class_in(importlib.import_module(module))
    except Exception:  # A module written for the launching machine can fail here in any way.
        return None


class _AttributeDict(dict[str, Any]):
    """Stored settings whose class cannot be imported, readable by attribute or by key."""

    def __getattribute__(self, name: str) -> Any:
        # Keys win over dict's own methods, because a setting may be called `items` or `values`.
        return self[name] if name in self else super().__getattribute__(name)


def _with_attribute_access(data: Any) -> Any:
    if isinstance(data, dict):
        return _AttributeDict({name: _with_attribute_access(child) for name, child in data.items()})
    return tuple(map(_with_attribute_access, data)) if isinstance(data, list) else data


def _with_extra_fields(section: Any, extra: Any) -> Any:
    """A copy of `section`, as an instance of a generated subclass that also has the settings in `extra`."""
    if not isinstance(extra, Mapping) or (extra and not is_section(section)):
        # The user's own setting has the name of one of grug's sections.
        return _with_attribute_access(extra)
    if not extra:
        return section
    base: Any = type(section)
    known = {name: _with_extra_fields(value, extra.get(name, {})) for name, value in values_in(section).items()}
    added = {name: _with_attribute_access(child) for name, child in extra.items() if name not in known}
    fields = [(name, Any, dataclasses.field(default=None)) for name in added]
    cls = dataclasses.make_dataclass(base.__name__, fields, bases=(base,), frozen=base.__dataclass_params__.frozen)
    return cls(**as_arguments(base, known), **added)
