"""A config with every layer applied, and the form in which a run directory stores it."""

import dataclasses
import importlib
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any

from grug.config.environment import EnvSetting, Layer
from grug.config.kinds import Kind, fields_of
from grug.config.mesh import mesh_sizes
from grug.config.schema import LaunchConfig
from grug.config.tree import merge
from grug.config.units import Duration
from grug.errors import ConfigError


@dataclass(frozen=True)
class Resolved:
    config: LaunchConfig
    origins: Mapping[str, str]
    """For each dotted key: `default`, `hero.yaml:14`, `config object`, `shell` or `command line`."""
    environment: tuple[EnvSetting, ...] = field(default=(), repr=False)
    """Every layer but the profile and the node's own, weakest first."""
    secrets: Mapping[str, str] = field(default_factory=dict, repr=False)
    warnings: tuple[str, ...] = ()
    schema: tuple[str, str] = (LaunchConfig.__module__, LaunchConfig.__qualname__)
    """The module and the qualified name of the class that the config was written for."""
    extra: Mapping[str, Any] = field(default_factory=dict, repr=False)
    """Stored settings that the class of `config` lacks: a user's own sections, or a later release's."""

    @property
    def mesh(self) -> dict[str, int]:
        return mesh_sizes(self.config.mesh, self.config.cluster.devices)

    def plain_config(self) -> dict[str, Any]:
        """The config as JSON data, which is valid again as a config file."""
        return merge(plain(self.config), plain(self.extra))

    def to_json(self) -> dict[str, Any]:
        """Everything but the values of secrets."""
        return {
            "config": self.plain_config(),
            "origins": dict(self.origins),
            "environment": [vars(setting) | {"layer": int(setting.layer)} for setting in self.environment],
            "warnings": list(self.warnings),
            "schema": {"module": self.schema[0], "qualname": self.schema[1]},
        }

    @classmethod
    def from_json(
        cls,
        data: Mapping[str, Any],
        *,
        secrets: Mapping[str, str] = MappingProxyType({}),
        schema: type[LaunchConfig] | None = None,
    ) -> "Resolved":
        """Trusts what `to_json` wrote, and imports nothing. A setting that the data lacks takes its default."""
        try:
            return cls(
                config=_build(data["config"], Kind("section", schema or LaunchConfig)),
                origins=dict(data["origins"]),
                environment=tuple(
                    EnvSetting(row["name"], row["value"], row["origin"], Layer(row["layer"]), row["policy"])
                    for row in data["environment"]
                ),
                secrets=dict(secrets),
                warnings=tuple(data["warnings"]),
                schema=(data["schema"]["module"], data["schema"]["qualname"]),
                extra=_unknown(data["config"], schema or LaunchConfig),
            )
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise ConfigError(
                f"The stored config cannot be read as {(schema or LaunchConfig).__qualname__}: {error!r}. "
                "It is damaged, or was written for another class."
            ) from None


def plain(value: Any) -> Any:
    """A config, or any part of one, as JSON data."""
    if dataclasses.is_dataclass(value):
        return {item.name: plain(getattr(value, item.name)) for item in dataclasses.fields(value) if item.init}
    if isinstance(value, Mapping):
        return {name: plain(child) for name, child in value.items()}
    if isinstance(value, list | tuple):
        return [plain(child) for child in value]
    if isinstance(value, Duration):
        return value.text()
    return int(value) if isinstance(value, int) and not isinstance(value, bool) else value


def _build(data: Any, kind: Kind) -> Any:
    if data is None or kind.form in ("any", "choice"):
        return data
    if kind.form == "section":
        kinds = fields_of(kind.cls)
        return kind.cls(**{name: _build(child, kinds[name]) for name, child in data.items() if name in kinds})
    if kind.form == "mapping":
        return {name: _build(child, kind.item) for name, child in data.items()}
    if kind.form == "list":
        return kind.cls(_build(child, kind.item) for child in data)
    return Duration.parse(data) if kind.cls is Duration and isinstance(data, str) else kind.cls(data)


def with_section(config: LaunchConfig, name: str, data: Mapping[str, Any]) -> LaunchConfig:
    """The config with some of one section's settings replaced by what `plain` made of others."""
    section = getattr(config, name)
    cls: type = type(section)
    kinds = fields_of(cls)
    values = {key: _build(value, kinds[key]) for key, value in data.items() if key in kinds}
    changes: dict[str, Any] = {name: dataclasses.replace(section, **values)}
    return dataclasses.replace(config, **changes)


def _unknown(data: Mapping[str, Any], section: type) -> dict[str, Any]:
    kinds, unknown = fields_of(section), {}
    for name, child in data.items():
        if name not in kinds:
            unknown[name] = child
        elif kinds[name].form == "section" and child and (inner := _unknown(child, kinds[name].cls)):
            unknown[name] = inner
    return unknown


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
