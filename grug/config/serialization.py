"""Reading a stored config with a class that may lack some of its settings, and changing one of its sections."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from grug.config.parsing.decoding import from_plain
from grug.config.parsing.draccus_types import TYPE_KEY
from grug.config.parsing.kinds import Kind, as_arguments, fields_of
from grug.config.parsing.members import concrete
from grug.config.schema import LaunchConfig
from grug.config.sections.alerts import AlertsConfig
from grug.config.sections.workers import WorkerGroupConfig


def split_settings(data: Mapping[str, Any], kind: Kind) -> tuple[dict[str, Any], dict[str, Any]]:
    """The part of a section's data that its class has fields for, and the rest."""
    try:
        kinds, known, unknown = concrete(data, kind).fields, {}, {}
    except ValueError:
        # Decoding it gives the error, with the key.
        return dict(data), {}
    for name, child in data.items():
        if kind.form == "registry" and name == TYPE_KEY:
            known[name] = child
        elif not _is_of_kind(child, kinds.get(name)):
            unknown[name] = child
        elif kinds[name].form in ("section", "registry") and child:
            known[name], rest = split_settings(child, kinds[name])
            unknown |= {name: rest} if rest else {}
        else:
            known[name] = child
    return known, unknown


def _is_of_kind(data: Any, kind: Kind | None) -> bool:
    """A user's own setting may have the name of one that grug has gained since."""
    if kind is None or (kind.cls is AlertsConfig and is_users_own_alerts(data)):
        return False
    if kind.item.cls is WorkerGroupConfig and kind.form == "mapping":
        return isinstance(data, Mapping) and all(map(_is_group, data.values()))
    return kind.form not in ("section", "registry") or data is None or isinstance(data, Mapping)


def _is_group(data: Any) -> bool:
    return isinstance(data, Mapping) and data.keys() >= {"ranks", "nodes", "hosts", "env", "allocator"}


def is_users_own_alerts(section: Any) -> bool:
    """grug stores all its keys. A `command` without the others is a user's own setting, and must not be run."""
    return isinstance(section, Mapping) and "command" in section and "url_from" not in section


def with_section(config: LaunchConfig, name: str, data: Mapping[str, Any]) -> LaunchConfig:
    """The config with the settings in `data`, which is JSON data, replaced in the section `name`."""
    section = getattr(config, name)
    cls: type = type(section)
    kinds = fields_of(cls)
    values = {key: from_plain(value, kinds[key]) for key, value in data.items() if key in kinds}
    changes: dict[str, Any] = {name: dataclasses.replace(section, **as_arguments(cls, values))}
    return dataclasses.replace(config, **changes)
