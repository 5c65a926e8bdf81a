"""What a type hint means for a setting. Everything that reads or writes a config goes by these kinds."""

import dataclasses
import functools
import types
import typing
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal, TypeVar

from grug.config.parsing import draccus_types
from grug.config.sections.bounds import KEY, Bounds
from grug.config.units import ByteSize, Duration
from grug.errors import ConfigError

Form = Literal["scalar", "choice", "list", "mapping", "section", "any", "registry", "union", "decoded", "unsupported"]
"""A `choice` is a Literal, and a `registry` one of draccus's. An enum, a path or a type with a decoder is `decoded`."""

VARIANT_FORMS = ("registry", "union", "decoded")
"""What the keys of such a setting mean is known only once every layer has been seen."""
KeyPath = tuple[str, ...]


@dataclass(frozen=True)
class Kind:
    """A setting's type hint, reduced to what reading, checking and describing its values need."""

    form: Form
    cls: Any = None
    """The type of the value, where it has one."""
    element: "Kind | None" = None
    choices: tuple[Any, ...] = ()
    optional: bool = False
    bounds: tuple[Bounds, ...] = ()
    members: tuple["Kind", ...] = ()
    """The types of a union, the items of a tuple of fixed length, or the type arguments of a generic section."""
    key: "Kind | None" = None
    """That of a mapping's keys, unless they are text."""

    @property
    def item(self) -> "Kind":
        """The kind of what a list, a mapping or free-form data holds."""
        return self.element or ANY

    def item_at(self, index: int) -> "Kind":
        return self.members[index] if self.form == "list" and index < len(self.members) else self.item

    @property
    def fields(self) -> Mapping[str, "Kind"]:
        return fields_of(self.cls, self.members)

    @property
    def takes_keys(self) -> bool:
        if self.form == "union":
            return any(member.takes_keys for member in self.members)
        if self.form == "decoded":
            return not draccus_types.is_one_word(self.cls)
        return self.form in ("section", "mapping", "any", "registry")

    @property
    def takes_items(self) -> bool:
        if self.form == "union":
            return any(member.takes_items for member in self.members)
        return self.takes_keys if self.form == "decoded" else self.form in ("list", "any")

    def for_value(self, value: Any) -> "Kind":
        """Of a union, the member that a Python object belongs to. A number or a text leaves the choice open."""
        if self.form != "union":
            return self
        holders = [member for member in self.members if member.form != "scalar" and is_instance(value, member.cls)]
        return next((member for member in holders if member.cls is type(value)), holders[0] if holders else self)

    def of_object(self, instance: Any) -> "Kind":
        """The section that a dataclass is, which may be a subclass or one of a registry's choices."""
        return self if self.form == "section" and self.cls is type(instance) else Kind("section", type(instance))


ANY = Kind("any", optional=True)


def is_instance(value: Any, hint: Any) -> bool:
    return isinstance(cls := typing.get_origin(hint) or hint, type) and isinstance(value, cls)


def is_section(value: Any) -> bool:
    return dataclasses.is_dataclass(value) and not isinstance(value, type)


def kind_of(hint: Any, variables: Mapping[Any, Kind]) -> Kind:
    """`variables` has the kinds that a generic section's type variables stand for."""
    origin, args = typing.get_origin(hint), typing.get_args(hint)
    cls = origin or hint
    if origin is Annotated:
        kind = kind_of(args[0], variables)
        return replace(kind, bounds=kind.bounds + tuple(note for note in args[1:] if isinstance(note, Bounds)))
    if isinstance(hint, TypeVar):
        return variables.get(hint) or kind_of(hint.__bound__ or Any, variables)
    if hint is Any:
        return ANY
    if hint in (int, float, bool, str, Duration, ByteSize):
        return Kind("scalar", hint)
    if origin is Literal:
        return Kind("choice", choices=tuple(arg for arg in args if arg is not None), optional=None in args)
    if draccus_types.has_decoder(hint):
        return Kind("decoded", hint)
    inner = tuple(kind_of(arg, variables) for arg in args if arg not in (..., type(None)))
    if origin in (typing.Union, types.UnionType):
        return _union(inner, hint, optional=type(None) in args)
    if draccus_types.is_registry(cls):
        return Kind("registry", cls)
    if isinstance(cls, type) and dataclasses.is_dataclass(cls):
        return Kind("section", cls, members=inner)
    if any(kind.form == "unsupported" for kind in inner):
        return Kind("unsupported", hint)
    if cls is tuple and args and ... not in args:
        return Kind("list", cls, members=inner)
    if cls in (list, tuple, set):
        return Kind("list", cls, inner[0] if inner else None)
    if isinstance(cls, type) and issubclass(cls, Mapping):
        key, element = inner if len(inner) == 2 else (ANY, ANY)
        return Kind("mapping", Mapping, element, key=None if key.cls is str or key.form == "any" else key)
    return Kind("unsupported", hint)


def _union(members: tuple[Kind, ...], hint: Any, *, optional: bool) -> Kind:
    optional = optional or any(member.optional for member in members)
    usable = tuple(member for member in members if member.form != "unsupported")
    if len(usable) > 1:
        return Kind("union", members=usable, optional=optional)
    return replace(usable[0], optional=optional) if usable else Kind("unsupported", hint)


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
def fields_of(section: type, arguments: tuple[Kind, ...] = ()) -> Mapping[str, Kind]:
    """The kind of each setting in a dataclass. `arguments` are a generic one's."""
    try:
        hints = typing.get_type_hints(section, include_extras=True)
    except NameError as error:
        raise ConfigError(f"{section.__qualname__}: {error}. Define its sections at the top of a module.") from None
    variables = dict(zip(getattr(section, "__parameters__", ()), arguments, strict=False))
    kinds = {}
    for key, field in declared(section).items():
        kind = kind_of(hints[field.name], variables)
        # People write `steps: int = None`.
        kinds[key] = replace(kind, optional=True) if field.default is None else kind
    return kinds


def unsupported_text(kind: Kind) -> str:
    name = kind.cls.__qualname__ if isinstance(kind.cls, type) else kind.cls
    return f"a setting cannot have the type {name}, which draccus cannot decode. Give it to draccus.decode.register"


def defaults_of(section: type) -> dict[str, Any]:
    """The default of each field that has one."""
    defaults = {}
    for key, field in declared(section).items():
        if field.default is not dataclasses.MISSING:
            defaults[key] = field.default
        elif field.default_factory is not dataclasses.MISSING:
            defaults[key] = field.default_factory()
    return defaults


def keys_of(section: Kind, ancestors: tuple[type, ...] = ()) -> Iterator[str]:
    """Every dotted key under a section, those of its sections included. Of a registry, those that all choices have."""
    if section.form == "registry":
        yield draccus_types.TYPE_KEY
    for name, kind in section.fields.items() if dataclasses.is_dataclass(section.cls) else ():
        yield name
        if kind.form in ("section", "registry") and kind.cls not in ancestors:
            yield from (f"{name}.{key}" for key in keys_of(kind, (*ancestors, section.cls)))
