"""Every setting of a config class with its type, default and meaning, for `--help` and the reference."""

import ast
import dataclasses
import functools
import inspect
import itertools
import json
import re
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from grug.config.parsing import draccus_types
from grug.config.parsing.draccus_types import TYPE_KEY
from grug.config.parsing.encoding import Spelling, plain
from grug.config.parsing.kinds import Kind, declared, defaults_of, fields_of, values_in
from grug.config.parsing.written import in_units
from grug.errors import ConfigError

ANY_NAME = "NAME"
_HEADINGS = ("section", "registry")
_BARE_TEXT = re.compile(r"(?!null$)[\w./][\w./:@+=-]*")


@dataclass(frozen=True)
class Setting:
    """One key of a config, as the help and the settings page describe it."""

    key: str
    kind: Kind
    value: Any
    """`dataclasses.MISSING` where there is no default."""
    meaning: str


def settings_of(section: type, instance: Any = None) -> list[Setting]:
    """A section's own fields and those of its sections, in order. Values are those of `instance`, or the defaults."""
    return list(_settings(Kind("section", section), instance, "", ()))


def _settings(section: Kind, instance: Any, prefix: str, ancestors: tuple[type, ...]) -> Iterator[Setting]:
    if section.cls in ancestors:
        return
    ancestors, values = (*ancestors, section.cls), values_of(section.cls, instance)
    for name, kind in section.fields.items():
        if kind.form == "unsupported":
            continue
        key, value = prefix + name, values.get(name, dataclasses.MISSING)
        yield Setting(key, kind, value, meaning_of(section.cls, name))
        if kind.form == "registry":
            yield from _choice_settings(kind, value, key, ancestors)
        elif kind.form == "section":
            yield from _settings(kind, value, f"{key}.", ancestors)
        elif kind.form == "mapping" and kind.item.form == "section":
            yield Setting(f"{key}.{ANY_NAME}", kind.item, None, _class_docstring(kind.item.cls))
            yield from _settings(kind.item, None, f"{key}.{ANY_NAME}.", ancestors)


def _choice_settings(registry: Kind, value: Any, key: str, ancestors: tuple[type, ...]) -> Iterator[Setting]:
    """The key that chooses, and those of the choice in effect."""
    choices = known_choices(registry)
    name = next((name for name, cls in choices.items() if cls is type(value)), None)
    name = name or draccus_types.default_choice(registry.cls)
    meaning = f"Each choice has keys of its own. For another's, add {key}.{TYPE_KEY}=NAME to a config's --help."
    yield Setting(f"{key}.{TYPE_KEY}", Kind("choice", choices=tuple(choices)), name or dataclasses.MISSING, meaning)
    if name is not None and name in choices:
        yield from _settings(Kind("section", choices[name]), value, f"{key}.", ancestors)


def known_choices(registry: Kind) -> Mapping[str, type]:
    try:
        return draccus_types.choices_of(registry.cls)
    except ValueError as error:
        raise ConfigError(f"The choices {error}") from None


def values_of(section: type, instance: Any) -> dict[str, Any]:
    # A parent's default for a whole section wins over the defaults of that section's class.
    if isinstance(instance, section):
        return values_in(instance)
    return defaults_of(section)


def by_section(settings: list[Setting]) -> Iterator[tuple[Setting | None, list[Setting]]]:
    """Each section with the settings directly in it. The top level comes first, as None."""
    for section in (None, *(setting for setting in settings if setting.kind.form in _HEADINGS)):
        key = section.key if section else ""
        yield section, [s for s in settings if s.kind.form not in _HEADINGS and s.key.rpartition(".")[0] == key]


def meaning_of(section: type, name: str) -> str:
    """The docstring under a field, in the class or a base, or else its comment, or else its section's docstring."""
    attribute = declared(section)[name].name
    for cls in section.__mro__:
        if dataclasses.is_dataclass(cls) and attribute in _attribute_docstrings(cls):
            return _attribute_docstrings(cls)[attribute]
    if comment := draccus_types.comment_on(section, attribute):
        return comment
    kind = fields_of(section)[name]
    return _class_docstring(kind.cls) if kind.form in _HEADINGS else ""


def _class_docstring(cls: type) -> str:
    text = cls.__doc__ or ""
    # A dataclass without a docstring is given its signature as one.
    return "" if text.startswith(f"{cls.__name__}(") else " ".join(text.split())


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


def value_text(value: Any, kind: Kind, spellings: Sequence[Spelling] = ()) -> str:
    """The value as a user would write it in a file."""
    if value is dataclasses.MISSING:
        return "(required)"
    try:
        data = with_units(value, kind, spellings)
    except ValueError:
        return str(value)
    if isinstance(data, str) and _BARE_TEXT.fullmatch(data):
        return data
    return json.dumps(data, default=str)


def with_units(value: Any, kind: Kind, spellings: Sequence[Spelling] = ()) -> Any:
    """JSON data, with sizes and durations as people write them."""
    return in_units(plain(value, kind, spellings), kind)
