"""What a worker needs from a checkpoint that grug did not write."""

from collections.abc import Mapping
from typing import Any, Protocol

import jax


class ForeignSource(Protocol):
    """Its arrays are named by their keys joined with dots, such as `params.layers.0.weight`."""

    place: str
    """Its path or URL, for messages."""
    subtrees: tuple[str, ...]
    """The only subtrees that such a source can hold, which stand in for an empty `run.init_only`. Empty for any."""

    def arrays(self) -> Mapping[str, jax.ShapeDtypeStruct]:
        """The stored shape and dtype of each array. No array is read. A PRNG key may be a key or its data."""

    def read(self, wanted: Mapping[str, jax.ShapeDtypeStruct]) -> dict[str, Any]:
        """Those arrays, cast to the wanted dtypes: on the wanted sharding, or as numpy where there is none.

        Every rank calls it with the same names, and reads only what its own devices hold. Raises `Damaged`.
        """
