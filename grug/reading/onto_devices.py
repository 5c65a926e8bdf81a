"""Reads a checkpoint into the structure and shardings of a given tree."""

import itertools
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from grug.checkpoint.arrays import reader
from grug.checkpoint.arrays.aliases import find_aliases
from grug.checkpoint.arrays.leaves import FlatTree
from grug.checkpoint.arrays.manifest import Manifest, ResumeInfo
from grug.checkpoint.arrays.selection import Terms, select_saved
from grug.checkpoint.arrays.targets import assemble, plan_targets
from grug.errors import ConfigError
from grug.storage import Store
from grug.worker.abstract_state import describe_given
from grug.worker.exchange import exchange

_TERMS = Terms(
    advice_on_leaves="like= must have the leaves of the whole checkpoint, or those within subtree=.",
    advice_on_types="Give like= the saved shapes. Only floating types are cast.",
    may_cast=True,
)
_calls = itertools.count()


def newest_seen(like: Any, step: int) -> int:
    """A live run may save between two processes' looks at it, and their shards must be of one step."""
    shardings = [getattr(leaf, "sharding", None) for leaf in _describe(like).arrays.values()]
    if not any(each and not each.is_fully_addressable and _spans_all_processes(each) for each in shardings):
        return step
    return int(max(exchange(f"restore/{next(_calls)}", step)))


def read(store: Store, key: str, manifest: Manifest, like: Any, subtree: str | None) -> tuple[Any, str | None]:
    """The tree, and in process 0 what to say of the leaves that are cast."""
    wanted, place = _describe(like), store.path(key)
    if not wanted.arrays:
        raise ConfigError(
            f"grug.restore: like= is a {type(like).__name__} with no arrays. Give a tree of arrays or of "
            "jax.ShapeDtypeStruct, such as jax.eval_shape(init_state), or None for numpy arrays."
        )
    resume = manifest.resume or ResumeInfo({}, {}, {}, (), True)
    aliases = find_aliases(like) or (resume.aliases if subtree is None else ())
    # A resume gets a leaf in the type that the steps have given it. Here the caller has asked for a type.
    manifest = replace(manifest, resume=replace(resume, initial_types={}, aliases=aliases), files={})
    part, selection = select_saved(place, manifest, wanted, _TERMS, aliases, root=subtree)
    on_host = {path for path, leaf in FlatTree.of(like).leaves if isinstance(leaf, np.ndarray)}
    part = replace(part, leaves=tuple(replace(x, kind="numpy") if x.path in on_host else x for x in part.leaves))
    arrays = reader.read(store, key, part, plan_targets(part, wanted, None, cast=selection.casts))
    return assemble(wanted, arrays, part.resume), selection.notice(place) if jax.process_index() == 0 else None


def _describe(like: Any) -> FlatTree:
    try:
        mesh = jax.sharding.get_mesh()
    except ValueError:
        raise ConfigError("grug.restore(like=) cannot be traced. Call it outside jit.") from None
    return describe_given(like, mesh)


def _spans_all_processes(sharding: Any) -> bool:
    return len({device.process_index for device in sharding.device_set}) == jax.process_count()
