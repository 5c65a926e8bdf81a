"""The kinds of leaf that a state may have: arrays and numbers, text, and constants such as functions."""

from dataclasses import dataclass
from enum import Enum
from typing import Any, Self

import jax
import numpy as np
from jax.sharding import Sharding

from grug.checkpoint.arrays.grid import Shape
from grug.checkpoint.arrays.manifest import ArrayType
from grug.checkpoint.arrays.names import exact_name


@dataclass(frozen=True)
class Wanted:
    """An array to restore. Unlike a jax.ShapeDtypeStruct, it can ask for host memory and leave the sharding open."""

    shape: Shape
    dtype: Any
    sharding: Sharding | None
    in_host_memory: bool = False
    weak_type: bool = False


@dataclass(frozen=True)
class FlatTree:
    """A pytree taken apart. Its leaves can be replaced by placeholders, which a node's constructor might refuse."""

    leaves: list[tuple[str, Any]]
    structure: Any

    @classmethod
    def of(cls, tree: Any) -> Self:
        leaves, structure = jax.tree.flatten_with_path(tree)
        return cls([(exact_name(path), leaf) for path, leaf in leaves], structure)

    @property
    def arrays(self) -> dict[str, Any]:
        return {name: leaf for name, leaf in self.leaves if is_array(leaf)}

    @property
    def others(self) -> dict[str, Any]:
        return {name: leaf for name, leaf in self.leaves if not is_array(leaf)}


def is_array(leaf: Any) -> bool:
    """Whether a leaf is an array or a number, or stands for one."""
    if isinstance(leaf, int | float | complex):
        return True
    return hasattr(leaf, "dtype") and hasattr(leaf, "shape") and not isinstance(leaf, type)


def as_text(leaf: Any) -> str | None:
    """What a checkpoint keeps of a string or an enum's member. Of any other leaf that is no array it keeps nothing."""
    if isinstance(leaf, Enum):
        return leaf.name if leaf.name in type(leaf).__members__ else None
    return leaf if type(leaf) is str else None


def from_text(text: str | None, like: Any) -> Any:
    if text is None or as_text(like) is None:
        return like
    return type(like)[text] if isinstance(like, Enum) else text


def array_type(leaf: Any) -> ArrayType:
    """The dtype and shape that JAX gives a leaf. It narrows 64-bit host values."""
    if isinstance(leaf, int | float | complex):
        leaf = np.asarray(leaf)
    return str(canonical(leaf.dtype) if isinstance(leaf.dtype, np.dtype) else leaf.dtype), tuple(leaf.shape)


def type_text(dtype: Any, shape: Shape) -> str:
    return f"{dtype}{list(shape)}"


def canonical(dtype: np.dtype) -> np.dtype:
    return np.dtype(jax.dtypes.canonicalize_dtype(dtype.newbyteorder("=")))
