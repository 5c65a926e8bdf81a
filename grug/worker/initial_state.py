"""What `init_state` gives, and whether a later state could be restored into it."""

import math
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any, Self

import jax

from grug.checkpoint.arrays.aliases import children_of, find_aliases
from grug.checkpoint.arrays.leaves import FlatTree, array_type, as_text, type_text
from grug.checkpoint.arrays.manifest import Limits, ResumeInfo
from grug.checkpoint.arrays.matching import shortened
from grug.checkpoint.arrays.names import KeyPath, exact_name
from grug.errors import ConfigError, RunFailed
from grug.worker import sentinels
from grug.worker.constants import Constant
from grug.worker.leaks import call_watched

_ADDRESS = re.compile(r" at 0x[0-9a-f]+>")
_MISFIT = (
    "no checkpoint of this state could be resumed. Make init_state return the whole state, as a step returns it, with "
    "zeros for what comes later."
)


class InitialState:
    """Describes `init_state`'s result, without holding its arrays, and compares later states with it."""

    def __init__(self, like: FlatTree, limits: Mapping[str, Limits], traceable: bool) -> None:
        self._structure = like.structure
        self._constants = {name: Constant(leaf) for name, leaf in like.others.items()}
        self._text_types = {name: type(leaf) for name, leaf in like.others.items() if as_text(leaf) is not None}
        types = {name: array_type(leaf) for name, leaf in like.arrays.items()}
        self._info = ResumeInfo(types, dict(limits), dict.fromkeys(self._constants), (), traceable)
        self._seen_structure: Any = None

    @classmethod
    def create(cls, init_state: Callable[[], Any]) -> tuple[Any, Self]:
        """The state of a new run, and its description. All ranks call it together."""
        state, leaks = call_watched(init_state)
        flat = FlatTree.of(state)
        return state, cls(flat, sentinels.limits_of(flat.arrays), traceable=not leaks)

    def resume_info(self, state: Any, warn: Callable[[str], None]) -> ResumeInfo:
        """What a checkpoint of `state` must record. Raises ConfigError for a constant that a resume would get wrong.

        Other differences from `init_state` are only warned of, since the checkpoint loses no array by them.
        """
        structure = jax.tree.structure(state)
        # The walks below are too slow for every save.
        if _differ(structure, self._seen_structure):
            if self._seen_structure is not None and (problems := self._misfits(FlatTree.of(state))):
                warn("\n".join([_MISFIT, *shortened(problems)]))
            elif changed := list(_changed_static_fields(state, self._structure, ())):
                warn(
                    f"the static fields of {changed[0]} are not as init_state made them, and no checkpoint holds them. "
                    "Set them in init_state, and keep what the steps change in an array."
                )
            self._seen_structure, self._info = structure, replace(self._info, aliases=find_aliases(state))
        return replace(self._info, others=self._texts(state)) if self._constants else self._info

    def require_fit(self, state: Any) -> None:
        """Raise a ConfigError if a checkpoint of `state` could not be restored into what `init_state` gives."""
        if problems := self._misfits(FlatTree.of(state)):
            raise ConfigError(_MISFIT, *shortened(problems))

    def require_finite(self, state: Any) -> None:
        """Raise RunFailed for the NaN or infinities that a save would refuse, as far as this rank's part shows."""
        if names := sentinels.diverged_now(FlatTree.of(state).arrays, self._info.sentinels):
            advice = "Look at the learning rate and the data. If it is a mask or a sentinel, have init_state set it."
            heading = f"the state holds NaN or infinity that init_state did not give it, and cannot be saved. {advice}"
            raise RunFailed("\n".join([heading, *shortened(names)]))

    def _texts(self, state: Any) -> dict[str, str | None]:
        leaves = {name: leaf for name, leaf in FlatTree.of(state).others.items() if name in self._constants}
        texts = {name: as_text(leaf) for name, leaf in leaves.items() if type(leaf) is self._text_types.get(name)}
        problems = [
            f"Cannot save the leaf {name}: {problem}"
            for name, leaf in leaves.items()
            if texts.get(name) is None and (problem := self._constants[name].problem(leaf))
        ]
        if problems:
            raise ConfigError(*problems)
        return {name: texts.get(name) for name in leaves}

    def _misfits(self, state: FlatTree) -> list[str]:
        initial, others = self._info.initial_types, state.others
        now = {name: array_type(leaf) for name, leaf in state.arrays.items()}
        problems = [f"{name}: init_state has no array or number there" for name in now if name not in initial]
        problems += [f"{name}: only in init_state" for name in initial if name not in now]
        problems += [
            f"{name}: only in init_state" for name in self._constants if name not in now and name not in others
        ]
        # A step may widen a type, broadcast a scalar or lengthen an axis. New axes are a sign of code after
        # restore_or_init, such as replication for pmap, which a resume would apply a second time.
        problems += [
            f"{name}: {type_text(*initial[name])} in init_state, and now {type_text(dtype, shape)}"
            for name, (dtype, shape) in now.items()
            if name in initial and len(shape) != len(initial[name][1]) and math.prod(initial[name][1]) > 1
        ]
        problems += [
            f"{name}: this key has another name in each process. Use text or a number."
            for name in now
            if _ADDRESS.search(name)
        ]
        return problems


def _changed_static_fields(node: Any, initial: Any, path: KeyPath) -> Iterator[str]:
    """The nodes that differ from the structure `initial` in what is not a leaf."""
    children, structure = children_of(node)
    now, then = structure.node_data(), initial.node_data()
    if now is None or then is None or len(children) != len(initial.children()):
        return
    if now[0] is then[0] and not issubclass(now[0], Mapping) and _differ(now[1], then[1]):
        yield exact_name(path)
    for (key, child), initial_child in zip(children, initial.children(), strict=True):
        yield from _changed_static_fields(child, initial_child, (*path, *key))


def _differ(one: Any, other: Any) -> bool:
    try:
        return bool(one != other)
    except (ValueError, TypeError):
        # Static fields that hold arrays cannot be compared, unless they hold the very same ones.
        return True
