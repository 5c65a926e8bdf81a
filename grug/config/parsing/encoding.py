"""Converts a config's objects to JSON data, which is valid again as a config file."""

import contextlib
import functools
import json
import math
import numbers
import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from grug.config.parsing import draccus_types
from grug.config.parsing.kinds import ANY, Kind, defaults_of, is_section, unsupported_text, values_in
from grug.config.parsing.members import concrete
from grug.config.tree import as_text
from grug.config.units import Duration


class Spelling(NamedTuple):
    """The data that a decoder made a value from. It is stored as it is, so the type needs no encoder."""

    kind: Kind
    value: Any
    data: Any
    key: str | None = None
    """If set, `kind` is a section, whose __post_init__ has made the value of this key from the data."""


def plain(value: Any, kind: Kind = ANY, spellings: Sequence[Spelling] = ()) -> Any:
    """A config, or any part of one. Raises a ValueError, whose message follows a key, for what JSON cannot hold."""
    if kind.form == "unsupported":
        raise ValueError(f"is set, and {unsupported_text(kind)}")
    if value is None:
        return None
    if kind.form in ("union", "decoded"):
        for spelling in spellings:
            if spelling.value is value and spelling.kind == kind:
                return spelling.data
        kind = kind.for_value(value)
    if kind.form == "decoded":
        return encode(value, kind.cls)
    if isinstance(value, str | bool):
        return value
    if isinstance(value, Duration):
        return value.text()
    if isinstance(value, int):
        return int(value)
    if is_section(value):
        return _section(value, kind, spellings)
    if isinstance(value, Mapping):
        return {key_text(name, kind, spellings): plain(child, kind.item, spellings) for name, child in value.items()}
    if isinstance(value, list | tuple | set):
        items = [plain(child, kind.item_at(index), spellings) for index, child in enumerate(value)]
        # A set's order differs from process to process.
        return sorted(items, key=json.dumps) if isinstance(value, set) else items
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, numbers.Real) and math.isfinite(value):
        return value
    raise ValueError("is not JSON data")


def _section(instance: Any, kind: Kind, spellings: Sequence[Spelling]) -> dict[str, Any]:
    section, data = kind.of_object(instance), {}
    if kind.form == "registry":
        data[draccus_types.TYPE_KEY] = draccus_types.choice_name(kind.cls, section.cls)
    kinds = section.fields
    for key, child in storable_values(instance, section).items():
        given = [each.data for each in spellings if each.value is child and (each.kind, each.key) == (section, key)]
        try:
            data[key] = given[0] if given else plain(child, kinds[key], spellings)
        except ValueError:
            # Loading has refused any value but the default, which __post_init__ may have replaced.
            if key not in left_to_class(section):
                raise
    return data


def key_text(key: Any, mapping: Kind, spellings: Sequence[Spelling] = ()) -> str:
    return str(key) if mapping.key is None else as_text(plain(key, mapping.key, spellings))


def encode(value: Any, hint: Any) -> Any:
    """Data that the type's decoder turns into `value` again."""
    for encoded, is_registered in draccus_types.encodings(hint, value):
        with contextlib.suppress(ValueError, TypeError):
            data = plain(encoded)
            again = draccus_types.decode(hint, data)
            if is_registered or is_same(again, value) or again == value:
                return data
    name = draccus_types.name_of(hint)
    raise ValueError(f"is a {name} that cannot be stored. Give it as text, or give {name} to draccus.encode.register")


@functools.cache
def left_to_class(section: Kind) -> frozenset[str]:
    """The keys whose defaults no data stands for, such as a function or infinity. The class supplies those itself."""
    return frozenset(key for key, each in defaults_of(section.cls).items() if not _has_data(each, section.fields[key]))


def _has_data(default: Any, kind: Kind) -> bool:
    try:
        data = plain(default, kind)
        if kind.form != "union" or data is None:
            return True
        # In `Path | str`, text would come back as a path.
        own, read = kind.for_value(default), concrete(data, kind)
        return own == read or "decoded" not in (own.form, read.form)
    except ValueError:
        # A layer may change one key of a section, and the others would then lose this default in silence.
        return is_section(default) and kind.form not in ("decoded", "unsupported")


def storable_defaults(section: Kind) -> dict[str, Any]:
    return {key: default for key, default in defaults_of(section.cls).items() if key not in left_to_class(section)}


def storable_values(instance: Any, section: Kind) -> dict[str, Any]:
    """Without the defaults that are left to the class."""
    left = left_to_class(section)
    return {
        key: value
        for key, value in values_in(instance).items()
        if key not in left or not is_same(value, defaults_of(section.cls)[key])
    }


def is_same(value: Any, default: Any) -> bool:
    """Stricter than ==, which treats True as 1 and ignores the order of the mesh's axes."""
    if value is default:
        return True
    if type(value) is not type(default):
        # A number may stand for a duration or a size.
        return isinstance(value, int | float) and repr(value) == repr(default)
    # A repr may leave fields out, or show only an address.
    if is_section(value):
        return is_same(values_in(value), values_in(default))
    if isinstance(value, Mapping):
        return is_same(list(value.items()), list(default.items()))
    if isinstance(value, list | tuple):
        return len(value) == len(default) and all(map(is_same, value, default))
    if repr(value) == object.__repr__(value) and hasattr(value, "__dict__"):
        return is_same(vars(value), vars(default))
    return repr(value) == repr(default)
