"""A setting's type in words, for errors, `--help` and the reference."""

import enum
from pathlib import Path

from grug.config.parsing import draccus_types
from grug.config.parsing.kinds import Kind
from grug.config.tree import as_text
from grug.config.units import ByteSize, Duration

_NOUNS = {
    **{int: "whole number", float: "number", bool: "boolean", str: "text"},
    **{Duration: "duration", ByteSize: "size", Path: "path"},
}


def type_text(kind: Kind) -> str:
    """Such as `whole number >= 1, or null`."""
    if kind.form == "any":
        return "JSON data"
    text = _noun(kind)
    for bounds in kind.bounds:
        limits = ((">=", bounds.at_least), (">", bounds.above), ("<=", bounds.at_most))
        text += " and".join(f" {sign} {limit}" for sign, limit in limits if limit is not None)
    return f"{text}, or null" if kind.optional else text


def _noun(kind: Kind) -> str:
    if kind.form == "choice":
        return " or ".join(map(as_text, kind.choices))
    if kind.form == "union":
        return " or ".join(map(type_text, kind.members))
    if kind.form == "list" and kind.members:
        return f"[{', '.join(map(type_text, kind.members))}]"
    if kind.form in ("list", "mapping"):
        item = type_text(kind.item)
        return f"{kind.form} of [{item}]" if " or " in item else f"{kind.form} of {item}"
    if kind.form == "section":
        return f"{{{', '.join(kind.fields)}}}"
    if kind.form == "registry":
        return f"{{{draccus_types.TYPE_KEY}, ...}} of {draccus_types.name_of(kind.cls)}"
    if isinstance(kind.cls, enum.EnumType):
        return " or ".join(kind.cls.__members__)
    return _NOUNS.get(kind.cls) or draccus_types.name_of(kind.cls)
