"""Which stored array goes to which leaf of a state, by their dotted names. No JAX here."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from grug.checkpoint.arrays.dotted import is_within, relative_to
from grug.checkpoint.arrays.manifest import Aliases

# The dotted name of each array, by what identifies it: its path in a state, or its name in a checkpoint.
Names = Mapping[str, str]


@dataclass(frozen=True)
class Pairing:
    """The stored array for each leaf that has one, and what is left over on each side within the chosen subtrees."""

    taken: dict[str, str]
    lacking: list[str]
    surplus: list[str]


def pair(state: Names, stored: Names, subtrees: Sequence[str] = (), aliases: Aliases = ()) -> Pairing:
    """A single subtree may also be all that one side holds, as when a checkpoint has the weights and nothing else."""
    sides = [(_within(subtrees, state), _within(subtrees, stored)) if subtrees else (state, stored)]
    if len(subtrees) == 1:
        sides += [(relative_to(subtrees[0], state), stored), (state, relative_to(subtrees[0], stored))]
    wanted, offered = next((each for each in sides if _by_name(*each)), sides[0])
    taken = _by_name(wanted, offered)
    taken |= _through_aliases(taken, state, aliases)
    used = set(taken.values())
    return Pairing(taken, [path for path in wanted if path not in taken], [key for key in offered if key not in used])


def _within(subtrees: Sequence[str], names: Names) -> Names:
    return {key: name for key, name in names.items() if any(is_within(name, subtree) for subtree in subtrees)}


def _by_name(state: Names, stored: Names) -> dict[str, str]:
    # Two paths can have one dotted name, so the same path comes first.
    taken = {path: path for path, name in state.items() if stored.get(path) == name}
    free = {name: key for key, name in stored.items() if key not in taken}
    children = Counter(map(_parent, state.values()))

    def unwrapped(name: str) -> str:
        return _parent(name) if children[_parent(name)] == 1 else name

    # A box around one array, such as a Flax NNX variable or a Haliax named array, is saved with its key or without.
    for spell in (str, unwrapped, lambda name: f"{name}.value".lstrip(".")):
        for path, name in state.items():
            if path not in taken and spell(name) in free:
                taken[path] = free.pop(spell(name))
    return taken


def _parent(name: str) -> str:
    return name.rpartition(".")[0]


def _through_aliases(taken: Mapping[str, str], state: Names, aliases: Aliases) -> dict[str, str]:
    """An object that the state holds in several places is restored in all, though it is stored or chosen in one."""
    twins: dict[str, str] = {}
    for places in aliases:
        inside = [
            (path, path.removeprefix(place))
            for place in places
            for path in state
            if path.startswith((f"{place}.", f"{place}["))
        ]
        found = {rest: taken[path] for path, rest in inside if path in taken}
        twins |= {path: found[rest] for path, rest in inside if path not in taken and rest in found}
    return twins
