"""Every setting of a config class with its type, default and meaning, for `--help` and the reference."""

import ast
import dataclasses
import functools
import inspect
import itertools
import json
import re
import textwrap
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from grug.config.parsing.kinds import Kind, declared, defaults_of, fields_of, values_in
from grug.config.serialization import plain
from grug.config.units import ByteSize, Duration

_NOUNS = {int: "whole number", float: "number", bool: "boolean", str: "text", Duration: "duration", ByteSize: "size"}
_BARE_TEXT = re.compile(r"(?!null$)[\w./][\w./:@+=-]*")


@dataclass(frozen=True)
class Setting:
    """One key of a config, as the help and the settings page describe it."""

    key: str
    kind: Kind
    value: Any
    """`dataclasses.MISSING` where there is no default."""
    meaning: str


def settings_of(
    section: type, instance: Any = None, prefix: str = "", ancestors: tuple[type, ...] = ()
) -> list[Setting]:
    """A section's own fields and those of its sections, in order. Values are those of `instance`, or the defaults."""
    values = values_of(section, instance)
    settings = []
    for name, kind in fields_of(section).items():
        value = values.get(name, dataclasses.MISSING)
        settings.append(Setting(prefix + name, kind, value, meaning_of(section, name)))
        if kind.form == "section" and kind.cls not in (*ancestors, section):
            settings += settings_of(kind.cls, value, f"{prefix}{name}.", (*ancestors, section))
    return settings


def values_of(section: type, instance: Any) -> dict[str, Any]:
    # A parent's default for a whole section wins over the defaults of that section's class.
    if isinstance(instance, section):
        return values_in(instance)
    return defaults_of(section)


def by_section(settings: list[Setting]) -> Iterator[tuple[Setting | None, list[Setting]]]:
    """Each section with the settings directly in it. The top level comes first, as None."""
    for section in (None, *(setting for setting in settings if setting.kind.form == "section")):
        key = section.key if section else ""
        yield section, [s for s in settings if s.kind.form != "section" and s.key.rpartition(".")[0] == key]


def meaning_of(section: type, name: str) -> str:
    """The docstring under a field, in the class or a base. A section without one takes its class's."""
    attribute = declared(section)[name].name
    for cls in section.__mro__:
        if dataclasses.is_dataclass(cls) and attribute in _attribute_docstrings(cls):
            return _attribute_docstrings(cls)[attribute]
    kind = fields_of(section)[name]
    text = (kind.cls.__doc__ or "") if kind.form == "section" else ""
    # A dataclass without a docstring is given its signature as one.
    return "" if not text or text.startswith(f"{kind.cls.__name__}(") else " ".join(text.split())


@functools.cache
def _attribute_docstrings(cls: type) -> dict[str, str]:
    try:
        source = inspect.getsource(cls)
        (definition,) = ast.parse(textwrap.dedent(source)).body
    except (OSError, TypeError, SyntaxError):  # A class made in a notebook or at run time has no source.
        return {}
    found = {}
    for pair in itertools.pairwise(getattr(definition, "body", ())):
        match pair:
            case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(value=ast.Constant(value=str(text))):
                found[name] = " ".join(text.split())
    return found


def type_text(kind: Kind) -> str:
    """The type in words, such as `whole number >= 1, or null`."""
    if kind.form == "any":
        return "JSON data"
    if kind.form == "choice":
        text = " or ".join(value_text(choice, kind) for choice in kind.choices)
    elif kind.form in ("list", "mapping"):
        item = type_text(kind.item)
        text = f"{kind.form} of [{item}]" if " or " in item else f"{kind.form} of {item}"
    elif kind.form == "section":
        text = f"{{{', '.join(fields_of(kind.cls))}}}"
    else:
        text = _NOUNS[kind.cls]
    for bounds in kind.bounds:
        limits = ((">=", bounds.at_least), (">", bounds.above), ("<=", bounds.at_most))
        text += " and".join(f" {sign} {limit}" for sign, limit in limits if limit is not None)
    return f"{text}, or null" if kind.optional else text


def value_text(value: Any, kind: Kind) -> str:
    """The value as a user would write it in a file."""
    if value is dataclasses.MISSING:
        return "(required)"
    data = with_units(value, kind)
    if isinstance(data, str) and _BARE_TEXT.fullmatch(data):
        return data
    return json.dumps(data, default=str)


def with_units(value: Any, kind: Kind) -> Any:
    """JSON data, with sizes and durations in their units."""
    if kind.cls is ByteSize and isinstance(value, int) and value:
        units = {"TiB": 2**40, "TB": 10**12, "GiB": 2**30, "GB": 10**9, "MiB": 2**20, "MB": 10**6, "KiB": 2**10}
        return next((f"{value // size}{unit}" for unit, size in units.items() if value % size == 0), int(value))
    if kind.cls is Duration and isinstance(value, int | float):
        return Duration(value).text()
    if kind.form == "mapping" and isinstance(value, Mapping):
        return {name: with_units(child, kind.item) for name, child in value.items()}
    return plain(value)
