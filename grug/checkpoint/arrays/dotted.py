"""The names that people give to leaves and subtrees: keys joined with dots, such as `params.layers.0`. No JAX here."""

import ast
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from grug.config.nearest import nearest
from grug.text import count, hosts_text, span_texts

# One key of a leaf's path: an attribute, a quoted string, or whatever else Python has printed between brackets.
_KEY = re.compile(r"""\.([^.\[]*)|\[('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")\]|\[(.*?)\](?=[.\[]|$)""", re.DOTALL)
_NUMBERED = re.compile(r"(.*?)(0|[1-9][0-9]*)")
_MOST_SUGGESTED = 12

# The names that each entry of a summary stands for, by the entry's keys.
_Groups = dict[tuple[str, ...], list[str]]


def keys_of(path: str) -> tuple[str | int, ...]:
    """The keys of a path such as `['layers'][0].weight`. One that is no string or integer is given as it prints."""
    keys: list[str | int] = []
    for attribute, quoted, other in _KEY.findall(path):
        if quoted:
            keys.append(ast.literal_eval(quoted))
        else:
            keys.append(int(other) if re.fullmatch(r"-?[0-9]+", other) else attribute or other)
    return tuple(keys)


def dotted(path: str) -> str:
    """What `grug.restore(subtree=)` and `run.init_only` call a leaf. Empty for a state that is a single array."""
    return ".".join(map(str, keys_of(path)))


def names_of(paths: Iterable[str], root: str | None = None) -> dict[str, str]:
    """The name of each path. With `root`, the paths start at that subtree."""
    return {path: ".".join(map(str, [root, *keys_of(path)])) if root else dotted(path) for path in paths}


def is_within(name: str, subtree: str) -> bool:
    return name == subtree or name.startswith(f"{subtree}.")


def relative_to(subtree: str, names: Mapping[str, str]) -> dict[str, str]:
    """The entries whose names are in the subtree, named from its root."""
    return {key: name[len(subtree) + 1 :] for key, name in names.items() if is_within(name, subtree)}


def suggest_subtree(wrong: str, names: Iterable[str]) -> str:
    """A sentence with the nearest subtree, or else with those beside the place where `wrong` leaves the tree."""
    subtrees = dict.fromkeys(subtree for name in names if name for subtree in _ancestors(name))
    if not subtrees:
        return "It has no subtrees."
    parent = next((each for each in reversed(list(_ancestors(wrong))) if each in subtrees), "")
    beside = [each for each in subtrees if each.rpartition(".")[0] == parent]
    if not beside:
        return f"{parent} is a single array."
    deeper = min((each for each in subtrees if each.endswith(f".{wrong}")), key=len, default=None)
    by_key = {each.rpartition(".")[2]: each for each in beside}
    near = nearest(wrong.removeprefix(parent).lstrip(".").partition(".")[0], by_key)
    if match := deeper or (near and by_key[near]):
        return f"Did you mean {match}?"
    return f"It has {hosts_text(beside, _MOST_SUGGESTED)}."


def summarise(chosen: Collection[str], names: Iterable[str], examples: bool = False) -> list[str]:
    """Names every one of `chosen`, and no other of `names`, in few words.

    A subtree that is chosen whole is named once, and so is the same part of several layers: `layers.{0-47}.bias`.
    With `examples`, each such group shows one name in full.
    """
    spared = {subtree for name in set(names) - set(chosen) for subtree in _ancestors(name)}
    groups: _Groups = defaultdict(list)
    for name in chosen:
        groups[tuple(next((each for each in _ancestors(name) if each not in spared), name).split("."))].append(name)
    for position in reversed(range(max(map(len, groups), default=0))):
        groups = _merge_numbers(groups, position)
    return [_group_text(".".join(keys), members, examples) for keys, members in groups.items()]


def _group_text(name: str, members: list[str], example: bool) -> str:
    if len(members) == 1:
        return members[0] if example and name else name or "(root)"
    such_as = f", such as {members[0]}" if example else ""
    return f"{name} ({count(len(members), 'array')}{such_as})"


def _ancestors(name: str) -> Iterator[str]:
    """From the top, and ending with the name itself."""
    yield from (name[: dot.start()] for dot in re.finditer(r"\.", name))
    yield name


def _merge_numbers(groups: _Groups, position: int) -> _Groups:
    alike: defaultdict[Any, dict[int, tuple[str, ...]]] = defaultdict(dict)
    for keys in groups:
        if position < len(keys) and (key := _NUMBERED.fullmatch(keys[position])):
            alike[keys[:position], key[1], keys[position + 1 :]][int(key[2])] = keys
        else:
            alike[keys, None, None][0] = keys
    merged: _Groups = {}
    for (before, stem, after), members in alike.items():
        first, *more = members.values()
        name = (*before, f"{stem}{{{','.join(span_texts(members))}}}", *after) if more else first
        merged[name] = [each for keys in members.values() for each in groups[keys]]
    return merged
