"""A weak reference to the newest state, so that a loop that ends early with `break` can still be saved."""

import weakref
from typing import Any

import jax
import numpy as np

from grug.checkpoint.arrays.leaves import is_array


class WeakState:
    """Refers to every leaf of a pytree without keeping any buffer alive."""

    def __init__(self, state: Any) -> None:
        leaves, self._structure = jax.tree.flatten(state)
        try:
            self._leaves: list[Any] = list(map(weakref.ref, leaves))
        except TypeError:
            self._leaves = list(map(_weakly, leaves))

    def state(self) -> tuple[bool, Any]:
        """Whether every leaf is still alive and, if so, the state."""
        leaves = [leaf() if isinstance(leaf, weakref.ref) else leaf for leaf in self._leaves]
        if any(leaf is None or (isinstance(leaf, jax.Array) and leaf.is_deleted()) for leaf in leaves):
            return False, None
        return True, jax.tree.unflatten(self._structure, leaves)


def _weakly(leaf: Any) -> Any:
    try:
        return weakref.ref(leaf)
    except TypeError:
        return leaf if isinstance(leaf, int | float | complex | np.generic) or not is_array(leaf) else None
