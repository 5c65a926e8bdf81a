"""Which member of a union, or which choice of a registry, some JSON data is.

The data's own type decides. draccus takes the first member that converts, and so makes 10 of the text `010`.
"""

from collections.abc import Mapping
from typing import Any

from grug.config.parsing import draccus_types
from grug.config.parsing.draccus_types import TYPE_KEY
from grug.config.parsing.kinds import Kind
from grug.config.parsing.scalars import read_scalar
from grug.config.units import ByteSize, Duration


def concrete(data: Any, kind: Kind) -> Kind:
    """The member of a union, or the section of a registry, that this data is."""
    if kind.form == "union":
        # grug stores every key of a section, so one with just these keys comes before one that has more.
        members = sorted(kind.members, key=lambda each: each.form == "section" and not _has_all_keys(data, each))
        if (member := next((each for each in members if fits(data, each)), None)) is None:
            raise ValueError("fits none of its types")
        kind = member
    if kind.form == "registry":
        name = data.get(TYPE_KEY) or draccus_types.default_choice(kind.cls)
        return Kind("section", draccus_types.choice_class(kind.cls, name))
    return kind


def _has_all_keys(data: Any, section: Kind) -> bool:
    return isinstance(data, Mapping) and data.keys() >= section.fields.keys()


def fits(data: Any, kind: Kind) -> bool:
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
            return any(fits(data, member) for member in kind.members)
        if kind.form == "list":
            has_length = isinstance(data, list) and len(kind.members) in (0, len(data))
            return has_length and all(fits(child, kind.item_at(index)) for index, child in enumerate(data))
        if not isinstance(data, Mapping) or kind.form == "unsupported":
            return False
        if kind.form == "mapping":
            return all(fits(child, kind.item) for child in data.values())
        kinds = concrete(data, kind).fields
        keys = data.keys() - {TYPE_KEY} if kind.form == "registry" else data.keys()
        return all(key in kinds and fits(data[key], kinds[key]) for key in keys)
    except ValueError:
        return False
