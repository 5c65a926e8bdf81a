"""Turns Python objects and stored configs into nodes, so that they are checked and layered as files are."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from os import PathLike, fspath
from typing import Any

from grug.config.parsing import draccus_types
from grug.config.parsing.document import MAX_DEPTH, Node
from grug.config.parsing.encoding import encode, is_same, key_text, storable_values
from grug.config.parsing.kinds import ANY, Kind, defaults_of, is_instance, is_section, values_in
from grug.config.tree import DEFAULT
from grug.errors import ConfigError


def from_python(value: Any, kind: Kind, origin: str, default: Any = None) -> Node:
    """Fields of a dataclass that equal those of `default` count as unset."""
    return _node(value, kind, origin, default, 0, whole=False)


def from_stored(data: Any, origins: Mapping[str, str], key: str = "", origin: str = DEFAULT) -> Node:
    """JSON data in which every key has its value. One without an origin of its own takes its parent's."""
    origin = origins.get(key, origin)
    if isinstance(data, Mapping):
        prefix = f"{key}." if key else ""
        children = {name: from_stored(child, origins, prefix + name, origin) for name, child in data.items()}
        return Node(children, origin, whole=True)
    if isinstance(data, list):
        return Node([from_stored(child, {}, origin=origin) for child in data], origin)
    return Node(data, origin)


def choice_modules(value: Any) -> Iterator[str]:
    """The module of each choice of a registry in a config."""
    if is_section(value):
        if hasattr(value, "get_known_choices"):
            yield type(value).__module__
        value = values_in(value)
    if isinstance(value, Mapping | list | tuple | set):
        for child in value.values() if isinstance(value, Mapping) else value:
            yield from choice_modules(child)


def _node(value: Any, kind: Kind, origin: str, default: Any, depth: int, *, whole: bool) -> Node:
    """With `whole`, an unset field is still given, with the origin `default`."""
    if depth > MAX_DEPTH:
        raise ConfigError(f"{origin}: is nested more than {MAX_DEPTH} levels deep, the limit for a config.")
    # The object may be of another class than the default beneath it, whose values are then not its own.
    whole = whole or kind.form in ("registry", "union")
    kind = kind.for_value(value)

    def inside(child: Any, inner: Kind) -> Node:
        return _node(child, inner, origin, None, depth + 1, whole=whole)

    try:
        if kind.form == "decoded" and value is not None and (is_instance(value, kind.cls) or not _is_data(value)):
            return from_stored(encode(value, kind.cls), {}, origin=origin)
        if is_section(value):
            return _section(value, kind, origin, default, depth, whole=whole)
        if isinstance(value, Mapping):
            kinds = kind.fields if kind.form == "section" else {}
            children = {key_text(key, kind): inside(child, kinds.get(key, kind.item)) for key, child in value.items()}
            return Node(children, origin)
    except ValueError as error:
        return Node(error, origin)
    if isinstance(value, list | tuple | set):
        items = sorted(value, key=repr) if isinstance(value, set) else value
        return Node([inside(child, kind.item_at(index)) for index, child in enumerate(items)], origin)
    return Node(fspath(value) if isinstance(value, PathLike) else value, origin)


def _section(instance: Any, kind: Kind, origin: str, default: Any, depth: int, *, whole: bool) -> Node:
    section, children = kind.of_object(instance), {}
    if whole and type(default) is not type(instance):
        defaults = defaults_of(section.cls)
    else:
        defaults = values_in(default) if is_section(default) else default if isinstance(default, dict) else {}
    if kind.form == "registry":
        name = draccus_types.choice_name(kind.cls, section.cls)
        children[draccus_types.TYPE_KEY] = Node(name, DEFAULT if type(default) is type(instance) else origin)
    for key, child in storable_values(instance, section).items():
        is_unset = key in defaults and is_same(child, defaults[key])
        if whole or not is_unset:
            place = DEFAULT if is_unset else origin
            children[key] = _node(child, section.fields.get(key, ANY), place, defaults.get(key), depth + 1, whole=whole)
    node = Node(children, origin)
    return replace(node, whole=True, cls=section.cls) if whole else node


def _is_data(value: Any) -> bool:
    return isinstance(value, str | int | float | list | dict)
