"""A real call of `init_state`, for a restore that needs some of its leaves or has no record of how a state began."""

import gc
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax

from grug.checkpoint.arrays.aliases import find_aliases
from grug.checkpoint.arrays.leaves import FlatTree
from grug.checkpoint.arrays.manifest import Limits
from grug.worker import sentinels
from grug.worker.abstract_state import describe_values
from grug.worker.leaks import call_watched


class FreshState:
    """Holds the arrays until `keep_only`, so that memory never has two states. All ranks make it together."""

    def __init__(self, init_state: Callable[[], Any], topic: str, release_freed_memory: Callable[[], None]) -> None:
        self._release_freed_memory = release_freed_memory
        state, leaks = call_watched(init_state)
        self.like, self.aliases, self.traceable = describe_values(state), find_aliases(state), not leaks
        # An array that is still being computed would hold its memory after it is dropped.
        self.arrays = jax.block_until_ready(FlatTree.of(state).arrays)
        self.limits: Mapping[str, Limits] = sentinels.limits_of(self.arrays, topic)

    def keep_only(self, paths: Collection[str]) -> None:
        self.arrays = {path: self.arrays[path] for path in paths}
        # A model may be in a reference cycle, and must be gone before the restored one takes its memory.
        gc.collect()
        self._release_freed_memory()
