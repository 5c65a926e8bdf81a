"""Settles the settings whose type depends on their value: a registry's choice, a union's member, a decoder's input.

Each comes with what every layer has said about it, so `optimizer.beta1=0.8` may come before `optimizer.type=adam`.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from grug.config.parsing import draccus_types
from grug.config.parsing.decoding import decodable
from grug.config.parsing.document import Node
from grug.config.parsing.draccus_types import TYPE_KEY
from grug.config.parsing.encoding import plain, storable_defaults
from grug.config.parsing.kinds import ANY, KeyPath, Kind
from grug.config.parsing.members import concrete
from grug.config.parsing.objects import from_python
from grug.config.parsing.reader import Reader
from grug.config.parsing.type_names import type_text
from grug.config.tree import COMMAND_LINE, DEFAULT, Entry, Leaf, Tree, merge, values
from grug.config.units import Duration

Entries = Sequence[Entry]


def settle(reader: Reader, entries: Entries, kind: Kind, path: KeyPath) -> Any:
    """A Leaf or a complete Tree, or None after recording a problem."""
    # Keys go over the keys before them. One value, a list or a whole object replaces all before it.
    start = len(entries) - 1
    while start and _has_keys(entries[start]) and _has_keys(entries[start - 1]) and not entries[start].node.whole:
        start -= 1
    settler = {"registry": _registry, "union": _union, "decoded": _decoded}[kind.form]
    return settler(reader, entries[start:], kind, path)


def _has_keys(entry: Entry) -> bool:
    return isinstance(entry.node.value, dict)


def _merged(reader: Reader, entries: Entries, kind: Kind, path: KeyPath) -> Any:
    """The entries read as `kind`, each over those before it."""
    tree, level = None, reader.level
    for own_level in dict.fromkeys(entry.level for entry in entries):
        reader.level, layer = own_level, None
        for node in (entry.node for entry in entries if entry.level == own_level):
            part = reader.read(node, kind, path)
            if isinstance(layer, dict) and isinstance(part, dict) and node.origin not in (COMMAND_LINE, DEFAULT):
                reader.add_keys(layer, part, path, node.origin)
            elif part is not None:
                layer = merge(layer, part)
        tree = tree if layer is None else merge(tree, layer)
    reader.level = level
    return tree


def _completed(reader: Reader, entries: Entries, kind: Kind, path: KeyPath) -> Any:
    origin = entries[-1].node.origin
    if kind.form == "section" and not entries[0].node.whole:
        entries = [Entry(-1, from_python(storable_defaults(kind), kind, DEFAULT)), *entries]
    tree = _merged(reader, entries, kind, path)
    return None if tree is None else reader.complete(tree, kind, path, origin)


def _reads(reader: Reader, entries: Entries, kind: Kind, path: KeyPath) -> bool:
    trial = reader.trial()
    _merged(trial, entries, kind, path)
    return not trial.problems


# A switch from one class to another


def _carried(
    reader: Reader, entry: Entry, old: Kind | None, new: Kind, path: KeyPath, dropped: dict[str, str]
) -> Entry:
    """A weaker layer's entry without the defaults and the keys that belong to `old` alone, which go to `dropped`."""
    kept = {}
    for name, child in _without_defaults(entry.node).value.items():
        one = [Entry(entry.level, Node({name: child}, child.origin))]
        if old is not None and not _reads(reader, one, new, path) and _reads(reader, one, old, path):
            dropped.update(_given(child, (*path, name)))
        else:
            kept[name] = child
    return Entry(entry.level, Node(kept, entry.node.origin))


def _without_defaults(node: Node) -> Node:
    if not isinstance(node.value, dict):
        return node
    children = {name: _without_defaults(child) for name, child in node.value.items() if any(_given(child, ()))}
    return Node(children, node.origin)


def _given(node: Node, path: KeyPath) -> Iterator[tuple[str, str]]:
    """The dotted keys that somebody has set, with their origins."""
    if isinstance(node.value, dict):
        for name, child in node.value.items():
            yield from _given(child, (*path, name))
    elif node.origin != DEFAULT:
        yield ".".join(path), node.origin


def _say_dropped(reader: Reader, origin: str, cause: str, dropped: Mapping[str, str]) -> None:
    if dropped:
        keys = ", ".join(f"{key} ({place})" for key, place in dropped.items())
        reader.warnings.append(f"{origin}: {cause} drops the earlier choice's own keys: {keys}.")


# Registries


def _registry(reader: Reader, entries: Entries, kind: Kind, path: KeyPath) -> Tree | None:
    if (chosen := _choices(reader, entries, kind, path)) is None:
        return None
    name, section = chosen[entries[-1].level]
    # Only a layer that is weaker than the switch may have keys that the choice lacks.
    switched = max((level for level, (_, own) in chosen.items() if own != section), default=None)
    dropped: dict[str, str] = {}
    keys = []
    for entry in entries:
        node = replace(entry.node, value={key: child for key, child in entry.node.value.items() if key != TYPE_KEY})
        keys.append(Entry(entry.level, node))
        if switched is not None and entry.level <= switched:
            keys[-1] = _carried(reader, keys[-1], chosen[entry.level][1], section, path, dropped)
    _say_dropped(reader, name.origin, f"{'.'.join((*path, TYPE_KEY))}={name.value}", dropped)
    keys = [_without_others_keys(reader, entry, kind, name.value, path) for entry in keys]
    return {TYPE_KEY: name, **_completed(reader, keys, section, path)}


def _choices(reader: Reader, entries: Entries, kind: Kind, path: KeyPath) -> dict[int, tuple[Any, Any]] | None:
    """For each layer, the name of the choice in effect there as a Leaf, and its section. Both may be None at first."""
    place, chosen = (*path, TYPE_KEY), {}
    default = draccus_types.default_choice(kind.cls)
    name, problems = None if default is None else Leaf(default, DEFAULT), len(reader.problems)
    for level in dict.fromkeys(entry.level for entry in entries):
        nodes = [entry.node.value.get(TYPE_KEY) for entry in entries if entry.level == level]
        given = [Entry(level, Node({TYPE_KEY: node}, node.origin)) for node in nodes if node]
        name = (_merged(reader, given, Kind("mapping", element=Kind("scalar", str)), path) or {}).get(TYPE_KEY, name)
        try:
            chosen[level] = name, name and Kind("section", draccus_types.choice_class(kind.cls, name.value))
        except ValueError as error:
            assert name is not None
            reader.refuse_value(Node(name.value, name.origin), place, str(error))
    if name is None and len(reader.problems) == problems:
        advice = f"Use one of: {', '.join(_known(kind))}"
        reader.refuse(entries[-1].node.origin, place, f"{'.'.join(place)} has no default. {advice}")
    return chosen if len(reader.problems) == problems else None


def _known(registry: Kind) -> Mapping[str, type]:
    try:
        return draccus_types.choices_of(registry.cls)
    except ValueError:
        return {}


def _without_others_keys(reader: Reader, entry: Entry, registry: Kind, name: str, path: KeyPath) -> Entry:
    """Refuses the keys that only other choices have, since a spelling would be the wrong advice for those."""
    fields = {each: cls.__dataclass_fields__ for each, cls in _known(registry).items()}  # type: ignore[attr-defined]
    kept = {}
    for key, child in entry.node.value.items():
        owners = [each for each in fields if key.partition(".")[0].replace("-", "_") in fields[each]]
        if owners and name not in owners:
            choice = ".".join((*path, TYPE_KEY))
            advice = f"Remove it, or set {choice} to {' or '.join(owners[:5])}"
            reader.refuse(child.origin, path, f"{'.'.join((*path, key))} is no key of {choice}={name}. {advice}")
        else:
            kept[key] = child
    return Entry(entry.level, replace(entry.node, value=kept))


# Unions


def _union(reader: Reader, entries: Entries, kind: Kind, path: KeyPath) -> Any:
    node, failures = entries[-1].node, []
    members = _candidates(entries[0].node, kind)
    for member in members:
        result = _completed(trial := reader.trial(), entries, member, path)
        if not trial.problems:
            reader.adopt(trial)
            return _if_distinct(reader, result, member, kind, entries[0].node, path)
        failures.append(trial)
    if (result := _switch_member(reader, entries, members, path)) is not None:
        return result
    if len(failures) == 1 or (failures and isinstance(node.value, dict | list)):
        return reader.adopt(min(failures, key=lambda trial: len(trial.problems)))
    return reader.refuse_value(node, path, f"fits none of its types: {type_text(kind)}")


def _candidates(node: Node, union: Kind) -> list[Kind]:
    """The members that could take this value, in the order in which they are tried."""
    if isinstance(node.value, dict):
        return sorted((each for each in union.members if each.takes_keys), key=lambda each: each.cls is not node.cls)
    if isinstance(node.value, list):
        return [each for each in union.members if each.takes_items]
    members = [each for each in union.members if each.form in ("scalar", "choice", "decoded", "any")]
    return sorted(members, key=lambda each: not _is_written_as(node, each))


def _is_written_as(node: Node, member: Kind) -> bool:
    """Alone, a whole number may be `1.0` or "1", and a duration `0`. In a union, other members have those first."""
    if member.form == "scalar" and not isinstance(node.value, str):
        return type(node.value) is member.cls
    if member.cls not in (int, float, bool):
        return member.cls is not Duration or node.value != "0"
    return node.unquoted and (member.cls is not int or re.fullmatch(r"[+-]?[0-9_]+", node.value) is not None)


def _if_distinct(reader: Reader, result: Any, member: Kind, union: Kind, node: Node, path: KeyPath) -> Any:
    """An object must come back as its own class in the workers, which get only its keys."""
    if (
        member.form == "section"
        and node.cls is member.cls
        and (other := concrete(plain(values(result)), union)) != member
    ):
        own, taken = draccus_types.name_of(member.cls), draccus_types.name_of(other.cls)
        message = f"{'.'.join(path)} is a {own}, which would be read back as a {taken} with the same keys"
        return reader.refuse(node.origin, path, f"{message}. Make them choices of a draccus.ChoiceRegistry")
    return result


def _switch_member(reader: Reader, entries: Entries, members: list[Kind], path: KeyPath) -> Any:
    """Where no member has every layer's keys, a stronger layer's keys choose one."""
    sections = [member for member in members if member.form == "section"]
    for start in range(1, len(entries)):
        weaker, stronger = entries[:start], entries[start:]
        old = next((member for member in sections if _reads(reader, weaker, member, path)), None)
        if old is None or weaker[-1].level == stronger[0].level:
            continue
        for member in (member for member in sections if member != old):
            trial, dropped = reader.trial(), dict[str, str]()
            kept = [_carried(trial, entry, old, member, path, dropped) for entry in weaker]
            result = _completed(trial, [*kept, *stronger], member, path)
            if not trial.problems:
                reader.adopt(trial)
                cause = f"making {'.'.join(path)} a {draccus_types.name_of(member.cls)}"
                _say_dropped(reader, stronger[0].node.origin, cause, dropped)
                return result
    return None


# Types with a decoder


def _decoded(reader: Reader, entries: Entries, kind: Kind, path: KeyPath) -> Any:
    node, problems = entries[-1].node, len(reader.problems)
    if isinstance(node.value, dict | list) and not kind.takes_keys:
        return reader.refuse_several(node, path)
    try:
        if not isinstance(node.value, dict | list):
            return Leaf(decodable(node.value, kind, unquoted=node.unquoted), node.origin)
        tree = _merged(reader, entries, ANY, path)
        if len(reader.problems) > problems:
            return None
        draccus_types.decode(kind.cls, values(tree))
        return tree
    except ValueError as error:
        if len(entries) > 1 and not any(_given(entries[0].node, ())):
            # The decoder may take these keys, though not beside the default's.
            return _decoded(reader, entries[1:], kind, path)
        return reader.refuse_value(node, path, str(error))
