"""Builds a config's objects from JSON data that has been checked."""

import enum
import json
from typing import Any

from grug.config.parsing import draccus_types
from grug.config.parsing.draccus_types import TYPE_KEY
from grug.config.parsing.encoding import Spelling, encode, plain
from grug.config.parsing.kinds import KeyPath, Kind, as_arguments, values_in
from grug.config.parsing.members import concrete, fits
from grug.config.parsing.scalars import read_free_form, read_scalar
from grug.config.units import Duration


class Refused(ValueError):
    """A class has refused its values. `__cause__` is what it raised."""

    def __init__(self, path: KeyPath, cls: Any, reason: str) -> None:
        super().__init__(f"{'.'.join(path) or draccus_types.name_of(cls)}: {reason}")
        self.path = path


def from_plain(data: Any, kind: Kind, spellings: list[Spelling] | None = None, path: KeyPath = ()) -> Any:
    """The inverse of `plain`. It adds to `spellings`, and skips the keys that a section has no field for."""
    if data is None or kind.form in ("any", "choice"):
        return data
    if kind.form == "scalar":
        return Duration.parse(data) if kind.cls is Duration and isinstance(data, str) else kind.cls(data)
    if kind.form == "list":
        items = enumerate(data)
        return kind.cls(from_plain(child, kind.item_at(n), spellings, (*path, str(n))) for n, child in items)
    if kind.form == "mapping":
        return {
            _key(name, kind, spellings): from_plain(child, kind.item, spellings, (*path, name))
            for name, child in data.items()
        }
    try:
        own = concrete(data, kind)
        if own.form == "decoded":
            value = draccus_types.decode(own.cls, data)
            if spellings is not None:
                spellings.append(Spelling(kind, value, data))
            return value
    except ValueError as error:
        raise Refused(path, kind.cls, f"{data.get(TYPE_KEY) if isinstance(data, dict) else data} {error}") from None
    if own.form != "section":
        return from_plain(data, own, spellings, path)
    kinds = own.fields
    given = {key: from_plain(data[key], kinds[key], spellings, (*path, key)) for key in data if key in kinds}
    try:
        instance = own.cls(**as_arguments(own.cls, given))
    except Exception as error:  # A user's __post_init__ may raise anything.
        raise Refused(path, own.cls, draccus_types.cause_of(error)) from error
    for key, value in values_in(instance).items():
        if spellings is not None and value is not given.get(key, value) and _is_converted(value, kinds[key]):
            spellings.append(Spelling(own.of_object(instance), value, data[key], key))
    return instance


def _is_converted(value: Any, kind: Kind) -> bool:
    """Whether __post_init__ has put something in a setting's place that could not be given to the class again."""
    try:
        return not fits(plain(value, kind), kind)
    except ValueError:
        return True


def _key(text: str, mapping: Kind, spellings: list[Spelling] | None) -> Any:
    return text if mapping.key is None else from_plain(key_data(text, mapping.key), mapping.key, spellings)


def key_data(text: str, kind: Kind) -> Any:
    """JSON's keys are text, whatever their type. Raises a ValueError whose message follows the key."""
    if kind.form == "union":
        for member in kind.members:
            try:
                return key_data(text, member)
            except ValueError:
                continue
    if kind.form == "decoded":
        return decodable(text, kind, unquoted=True)
    if kind.form in ("scalar", "choice"):
        return read_scalar(text, kind)
    raise ValueError("is not of its type")


def decodable(value: Any, kind: Kind, *, unquoted: bool) -> Any:
    """What to give the type's decoder, which may want text or a number.

    It is offered a number or a boolean first, as draccus would, unless that loses what was typed, as in `1.10`.
    """
    typed = read_free_form(value, unquoted=unquoted)
    offers = [typed] if typed is value else [typed, value] if json.dumps(typed) == value else [value, typed]
    errors = []
    for data in offers:
        try:
            decoded = draccus_types.decode(kind.cls, data)
        except ValueError as error:
            errors.append(error)
        else:
            # A member can be given by its name or by its value, and a diff must see no change between them.
            return encode(decoded, kind.cls) if isinstance(kind.cls, enum.EnumType) else data
    raise errors[0]
