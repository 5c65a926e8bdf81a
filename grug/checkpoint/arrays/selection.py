"""Restoring into a state that is allowed to differ from what is stored: what is taken, cast, initialised or dropped."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

import jax.numpy as jnp

from grug.checkpoint.arrays import matching
from grug.checkpoint.arrays.dotted import is_within, names_of, suggest_subtree, summarise
from grug.checkpoint.arrays.leaves import FlatTree, array_type
from grug.checkpoint.arrays.manifest import Aliases, Manifest
from grug.checkpoint.arrays.pairing import Names, Pairing, pair
from grug.errors import ConfigError

T = TypeVar("T")
_MOST_SUBTREES_TRIED = 16


@dataclass(frozen=True)
class Terms:
    """The differences that the user has asked for, and what to tell them about any other."""

    advice_on_leaves: str
    advice_on_types: str
    subtrees: tuple[str, ...] = ()
    may_lack: bool = False
    may_cast: bool = False
    # Whether an error may say which `run.init_only` would fit.
    is_init_source: bool = False


class Cast(NamedTuple):
    """The names of a stored floating type and of the one that it becomes."""

    stored: str
    wanted: str


@dataclass(frozen=True)
class Selection:
    """Leaves are named by their paths in the state. `changes` has lines that name all that is not as it was stored."""

    taken: dict[str, str]
    casts: dict[str, Cast]
    initialised: list[str]
    changes: list[str]

    def notice(self, place: str) -> str | None:
        return "\n  ".join([f"the state differs from {place}:", *self.changes]) if self.changes else None


# Given a leaf's path and what identifies its stored array: why they do not fit, or a cast, or None.
Compare = Callable[[str, str], str | Cast | None]


def select(place: str, state: Names, stored: Names, compare: Compare, terms: Terms, aliases: Aliases) -> Selection:
    """Raises ConfigError for any difference that the terms do not allow."""
    pairing = pair(state, stored, terms.subtrees, aliases)
    if problems := list(_empty_subtrees(place, state, stored, pairing, terms.subtrees)):
        raise ConfigError(*problems)
    found = {path: compare(path, key) for path, key in pairing.taken.items()}
    misfits = [f"{state[path] or '(root)'}: {why}" for path, why in found.items() if isinstance(why, str)]
    advice = [terms.advice_on_types] if misfits else []
    if (pairing.lacking or pairing.surplus) and not (terms.may_lack and pairing.taken):
        misfits += [f"{name}: not in the checkpoint" for name in _summary(pairing.lacking, state, examples=True)]
        misfits += [f"{name}: only in the checkpoint" for name in _summary(pairing.surplus, stored, examples=True)]
        advice.append("It has none of this state's arrays." if terms.may_lack else terms.advice_on_leaves)
        advice += _subtrees_that_fit(state, stored, aliases) if terms.is_init_source and not terms.subtrees else []
    if misfits:
        heading = f"The checkpoint {place} does not fit this state."
        raise ConfigError(" ".join([heading, *advice]), *matching.shortened(misfits))
    casts = {path: cast for path, cast in found.items() if isinstance(cast, Cast)}
    initialised = [path for path in state if path not in pairing.taken]
    return Selection(pairing.taken, casts, initialised, _changes(state, stored, pairing.taken, casts))


def select_saved(
    place: str,
    manifest: Manifest,
    like: FlatTree,
    terms: Terms,
    aliases: Aliases = (),
    root: str | None = None,
) -> tuple[Manifest, Selection]:
    """Also gives the manifest as if only the selected arrays had been saved, at the paths that `like` has for them.

    With `root`, `like` stands for that subtree of the checkpoint.
    """
    wanted, saved = like.arrays, {leaf.path: leaf for leaf in manifest.leaves}
    initial = manifest.resume.initial_types if manifest.resume else {}

    def compare(path: str, key: str) -> str | Cast | None:
        leaf, value = saved[key], wanted[path]
        difference = matching.difference(leaf, value, initial.get(key))
        if not (terms.may_cast and is_floating(leaf.dtype) and is_floating(value)):
            return difference
        dtype = str(getattr(value, "dtype", array_type(value)[0]))
        # A Python number has no width, and a leaf that the steps have widened goes on as they left it.
        has_width = leaf.kind != "python" and hasattr(value, "dtype")
        if dtype == leaf.dtype or (difference is None and (not has_width or array_type(value) == initial.get(key))):
            return difference
        once_cast = replace(leaf, dtype=array_type(value)[0])
        return difference if matching.difference(once_cast, value, None) else Cast(leaf.dtype, dtype)

    def stored_names(paths: Iterable[str]) -> Names:
        return {path: name for path, name in names_of(paths).items() if root is None or is_within(name, root)}

    selection = select(place, names_of(wanted, root), stored_names(saved), compare, terms, aliases)
    leaves = tuple(replace(saved[key], path=path) for path, key in selection.taken.items())
    # The files for other readers matter only to a checkpoint that is used whole.
    narrowed = replace(manifest, leaves=leaves, files=manifest.files if len(leaves) >= len(saved) else {})
    if (resume := manifest.resume) is not None:
        others = pair(names_of(like.others, root), stored_names(resume.others), terms.subtrees)
        resume = replace(
            resume,
            initial_types=_renamed(resume.initial_types, selection.taken),
            sentinels=_renamed(resume.sentinels, selection.taken),
            others=_renamed(resume.others, others.taken),
        )
        narrowed = replace(narrowed, resume=resume)
    if problems := matching.unknown_members(narrowed, like):
        raise ConfigError(f"The checkpoint {place} does not fit this state. {terms.advice_on_types}", *problems)
    return narrowed, selection


def is_floating(value: Any) -> bool:
    """Of a dtype's name, an array or a number."""
    dtype = jnp.dtype(value) if isinstance(value, str) else getattr(value, "dtype", type(value))
    return bool(jnp.issubdtype(dtype, jnp.floating))


def _renamed(values: Mapping[str, T], taken: Mapping[str, str]) -> dict[str, T]:
    return {path: values[key] for path, key in taken.items() if key in values}


def _summary(chosen: list[str], names: Names, examples: bool = False) -> list[str]:
    return summarise([names[key] for key in chosen], names.values(), examples)


def _changes(state: Names, stored: Names, taken: Mapping[str, str], casts: Mapping[str, Cast]) -> list[str]:
    used, by_cast = set(taken.values()), defaultdict(list)
    for path, cast in casts.items():
        by_cast[cast].append(path)
    kinds = {
        "initialised": _summary([path for path in state if path not in taken], state),
        "dropped": _summary([key for key in stored if key not in used], stored),
        **{f"cast from {cast.stored} to {cast.wanted}": _summary(paths, state) for cast, paths in by_cast.items()},
    }
    return [f"{kind}: {', '.join(names)}" for kind, names in kinds.items() if names]


def _empty_subtrees(
    place: str, state: Names, stored: Names, pairing: Pairing, subtrees: tuple[str, ...]
) -> Iterator[str]:
    if len(subtrees) == 1 and pairing.taken:
        return
    for subtree in subtrees:
        for side, names in (("this state", state), (place, stored)):
            if not any(is_within(name, subtree) for name in names.values()):
                advice = suggest_subtree(subtree, names.values())
                yield f"run.init_only: {side} has nothing called {subtree!r}. {advice}"
                break


def _subtrees_that_fit(state: Names, stored: Names, aliases: Aliases) -> list[str]:
    tops = dict.fromkeys(name.partition(".")[0] for name in [*state.values(), *stored.values()])
    tried = {top: pair(state, stored, [top], aliases) for top in list(tops)[:_MOST_SUBTREES_TRIED]}
    fitting = [top for top, each in tried.items() if each.taken and not (each.lacking or each.surplus)]
    return [f"The names agree within {', '.join(fitting)}."] if fitting else []
