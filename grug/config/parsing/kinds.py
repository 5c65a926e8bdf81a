"""What a type hint means for a setting. Everything that reads or writes a config goes by these kinds."""

import dataclasses
import functools
import types
import typing
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

from grug.config.sections.bounds import KEY, Bounds
from grug.config.units import ByteSize, Duration
from grug.errors import ConfigError


@dataclass(frozen=True)
class Kind:
    """A setting's type hint, reduced to what reading, checking and describing its values need."""

    form: Literal["scalar", "choice", "list", "mapping", "section", "any"]
    cls: Any = None
    """The type of a scalar, a list or a section."""
    element: "Kind | None" = None
    choices: tuple[Any, ...] = ()
    optional: bool = False
    bounds: tuple[Bounds, ...] = ()

    @property
    def item(self) -> "Kind":
        """The kind of what a list, a mapping or free-form data holds."""
        return self.element or ANY


ANY = Kind("any", optional=True)


def kind_of(hint: Any) -> Kind:
    origin, args = typing.get_origin(hint), typing.get_args(hint)
    if origin is Annotated:
        kind = kind_of(args[0])
        return replace(kind, bounds=kind.bounds + tuple(note for note in args[1:] if isinstance(note, Bounds)))
    if origin in (typing.Union, types.UnionType) and len(args) == 2 and type(None) in args:
        inner = args[1] if args[0] is type(None) else args[0]
        return replace(kind_of(inner), optional=True)
    if origin is Literal:
        return Kind("choice", choices=tuple(arg for arg in args if arg is not None), optional=None in args)
    if (origin is tuple and args[1:] == (...,)) or (origin is list and args):
        return Kind("list", origin, kind_of(args[0]))
    if origin in (Mapping, dict) and args[:1] == (str,):
        return Kind("mapping", element=kind_of(args[1]))
    if hint is Any:
        return ANY
    if hint in (int, float, bool, str, Duration, ByteSize):
        return Kind("scalar", hint)
    if isinstance(hint, type) and dataclasses.is_dataclass(hint):
        return Kind("section", hint)
    raise TypeError(hint)


@functools.cache
def declared(section: type) -> Mapping[str, dataclasses.Field[Any]]:
    """The field of each setting in a dataclass, by its key. That is the field's name, unless Python reserves it."""
    return {field.metadata.get(KEY, field.name): field for field in dataclasses.fields(section) if field.init}


def values_in(instance: Any) -> dict[str, Any]:
    """The value of each setting in a section, by its key."""
    section: type = type(instance)
    return {key: getattr(instance, field.name) for key, field in declared(section).items()}


def as_arguments(section: type, values: Mapping[str, Any]) -> dict[str, Any]:
    """Values by their keys, as the keyword arguments of the dataclass."""
    return {declared(section)[key].name: value for key, value in values.items()}


@functools.cache
def fields_of(section: type) -> Mapping[str, Kind]:
    """The kind of each setting in a dataclass."""
    try:
        hints = typing.get_type_hints(section, include_extras=True)
    except NameError as error:
        raise ConfigError(f"{section.__qualname__}: {error}. Define its sections at the top of a module.") from None
    kinds = {}
    for key, field in declared(section).items():
        try:
            kinds[key] = kind_of(hints[field.name])
        except TypeError:
            raise ConfigError(
                f"{section.__qualname__}.{field.name}: a setting cannot have the type {hints[field.name]}. Use int, "
                "float, bool, str, Literal, Duration, ByteSize, X | None, tuple[X, ...], Mapping[str, X] "
                "or a dataclass."
            ) from None
    return kinds


def defaults_of(section: type) -> dict[str, Any]:
    """The default of each field that has one."""
    defaults = {}
    for key, field in declared(section).items():
        if field.default is not dataclasses.MISSING:
            defaults[key] = field.default
        elif field.default_factory is not dataclasses.MISSING:
            defaults[key] = field.default_factory()
    return defaults


def keys_of(section: type, ancestors: tuple[type, ...] = ()) -> Iterator[str]:
    """Every dotted key under a section, those of its sections included."""
    for name, kind in fields_of(section).items():
        yield name
        if kind.form == "section" and kind.cls not in ancestors:
            yield from (f"{name}.{key}" for key in keys_of(kind.cls, (*ancestors, section)))
