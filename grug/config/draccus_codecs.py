"""Teaches draccus grug's own types, so that its sections can be part of someone else's config.

Importing this module registers them. `grug` does so with the first config class that is asked of it.
"""

import typing
from collections.abc import Sequence
from functools import partial
from typing import Any

import draccus
from draccus.utils import DecodingError

from grug.config.catalog import with_units
from grug.config.parsing import draccus_types
from grug.config.parsing.kinds import Kind, declared, fields_of
from grug.config.parsing.scalars import read_scalar
from grug.config.schema import LaunchConfig
from grug.config.units import ByteSize, Duration


def _decode_unit(unit: type, raw: Any, path: Sequence[str]) -> Any:
    try:
        # As in a file of grug's, a bare number is no duration.
        return read_scalar(raw if isinstance(raw, unit) else str(raw), Kind("scalar", unit))
    except ValueError as error:
        raise DecodingError(path, f"{raw} {error}") from None


def _encode_unit(unit: type, value: Any, declared_type: Any = None) -> Any:
    return with_units(value, Kind("scalar", unit))


def _encode_section(own: type, section: Any, declared_type: Any = None) -> dict[str, Any]:
    """draccus's own encoder fails on an optional type with bounds, from Python 3.13. `section` may subclass `own`."""
    cls: type = type(section)
    data = {}
    if draccus_types.is_registry(declared_type):
        data[draccus_types.TYPE_KEY] = draccus_types.choice_name(declared_type, cls)
    hints = typing.get_type_hints(cls)
    for key, field in declared(cls).items():
        kind, value = fields_of(cls)[key], getattr(section, field.name)
        is_grugs = kind.form != "section" and kind.item.form != "section" and fields_of(own).get(key) == kind
        data[field.name] = with_units(value, kind) if is_grugs else draccus.encode(value, hints[field.name])
    return data


def _register(section: type) -> None:
    draccus.encode.register(section, partial(_encode_section, section), include_subclasses=True)
    for kind in fields_of(section).values():
        for inner in (kind, kind.item):
            if inner.form == "section":
                _register(inner.cls)


for _unit in (Duration, ByteSize):
    draccus.decode.register(_unit, partial(_decode_unit, _unit))
    draccus.encode.register(_unit, partial(_encode_unit, _unit))
_register(LaunchConfig)
