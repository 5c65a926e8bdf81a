"""Builds a config's objects from JSON data that has been checked.

draccus decodes the leaves and names a registry's classes. The member of a union is chosen here, by the data's own
type, because draccus takes the first that converts: it makes 10 of the text `010`, and text of a list.
"""

from collections.abc import Mapping
from typing import Any

from grug.config.parsing import draccus_types
from grug.config.parsing.draccus_types import TYPE_KEY
from grug.config.parsing.encoding import Spelling
from grug.config.parsing.kinds import KeyPath, Kind, as_arguments
from grug.config.parsing.scalars import decodable, read_scalar
from grug.config.units import ByteSize, Duration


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
        return own.cls(**as_arguments(own.cls, given))
    except Exception as error:  # A user's __post_init__ may raise anything.
        raise Refused(path, own.cls, draccus_types.cause_of(error)) from error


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


def concrete(data: Any, kind: Kind) -> Kind:
    """The member of a union, or the section of a registry, that this data is."""
    if kind.form == "union":
        # grug stores every key of a section, so one with just these keys comes before one that has more.
        members = sorted(kind.members, key=lambda each: each.form == "section" and not _has_all_keys(data, each))
        if (member := next((each for each in members if _fits(data, each)), None)) is None:
            raise ValueError("fits none of its types")
        kind = member
    if kind.form == "registry":
        name = data.get(TYPE_KEY) or draccus_types.default_choice(kind.cls)
        return Kind("section", draccus_types.choice_class(kind.cls, name))
    return kind


def _has_all_keys(data: Any, section: Kind) -> bool:
    return isinstance(data, Mapping) and data.keys() >= section.fields.keys()


def _fits(data: Any, kind: Kind) -> bool:
    if data is None or kind.form == "any":
        return kind.optional
    try:
        if kind.form == "decoded":
            draccus_types.decode(kind.cls, data)
            return True
        if kind.form in ("scalar", "choice"):
            stored_as = {Duration: str, ByteSize: int}.get(kind.cls, type(read_scalar(data, kind)))
            return type(data) is stored_as
        if kind.form == "union":
            return any(_fits(data, member) for member in kind.members)
        if kind.form == "list":
            has_length = isinstance(data, list) and len(kind.members) in (0, len(data))
            return has_length and all(_fits(child, kind.item_at(index)) for index, child in enumerate(data))
        if not isinstance(data, Mapping) or kind.form == "unsupported":
            return False
        if kind.form == "mapping":
            return all(_fits(child, kind.item) for child in data.values())
        kinds = concrete(data, kind).fields
        keys = data.keys() - {TYPE_KEY} if kind.form == "registry" else data.keys()
        return all(key in kinds and _fits(data[key], kinds[key]) for key in keys)
    except ValueError:
        return False
