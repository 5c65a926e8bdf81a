"""A config's JSON data with its sizes and durations as people write them, for all that is read by a person."""

import contextlib
from typing import Any

from grug.config.parsing.kinds import Kind
from grug.config.parsing.members import concrete
from grug.config.units import ByteSize, Duration


def in_units(data: Any, kind: Kind) -> Any:
    if data is None:
        return None
    with contextlib.suppress(ValueError):
        kind = concrete(data, kind)
        if kind.cls is ByteSize and isinstance(data, int):
            return ByteSize(data).written()
        if kind.cls is Duration:
            return (Duration.parse(data) if isinstance(data, str) else Duration(data)).written()
    if isinstance(data, list) and kind.form == "list":
        return [in_units(child, kind.item_at(index)) for index, child in enumerate(data)]
    if isinstance(data, dict) and kind.form in ("section", "mapping"):
        kinds = kind.fields if kind.form == "section" else {}
        return {name: in_units(child, kinds.get(name, kind.item)) for name, child in data.items()}
    return data
