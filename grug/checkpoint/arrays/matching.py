"""Whether a checkpoint fits the state that is to be restored from it."""

from collections.abc import Sequence
from enum import Enum
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding

from grug.checkpoint.arrays.grid import Shape
from grug.checkpoint.arrays.leaves import FlatTree, array_type, canonical, type_text
from grug.checkpoint.arrays.manifest import ArrayType, Leaf, Manifest
from grug.errors import ConfigError

_PROBLEMS_SHOWN = 20

UNDO = (
    "Undo the change to the model, or use a new run.dir. A new run can start from the part that fits, with "
    "run.init_from and run.init_only."
)
ADD_OR_DROP = 'To add or drop leaves, pass missing="init" to worker.restore_or_init().'


def logical_type(leaf: Leaf) -> tuple[Shape, Any]:
    """The shape and dtype of a leaf as its user sees them."""
    if leaf.key_impl is None:
        return leaf.shape, jnp.dtype(leaf.dtype)
    data = jax.ShapeDtypeStruct(leaf.shape, leaf.dtype)
    keys = jax.eval_shape(lambda data: jax.random.wrap_key_data(data, impl=leaf.key_impl), data)
    return keys.shape, keys.dtype


def shortened(problems: Sequence[str]) -> list[str]:
    """Indented lines, with a count in place of those that nobody would read."""
    rest = [f"and {len(problems) - _PROBLEMS_SHOWN} more"] if len(problems) > _PROBLEMS_SHOWN else []
    return [f"  {problem}" for problem in [*problems[:_PROBLEMS_SHOWN], *rest]]


def require_fit(place: str, manifest: Manifest, like: FlatTree) -> None:
    """Each array of `like` must have the saved type, or the type that it had when the saved run began."""
    wanted, saved = like.arrays, {leaf.path: leaf for leaf in manifest.leaves}
    initial = manifest.resume.initial_types if manifest.resume else {}
    problems = [f"{name}: not in the checkpoint" for name in wanted if name not in saved]
    problems += [f"{name}: only in the checkpoint" for name in saved if name not in wanted]
    advice = [UNDO, ADD_OR_DROP] if problems else [UNDO]
    problems += [
        f"{name}: {why}"
        for name, leaf in saved.items()
        if name in wanted and (why := difference(leaf, wanted[name], initial.get(name)))
    ]
    if problems := problems + unknown_members(manifest, like):
        raise ConfigError(
            " ".join([f"The checkpoint {place} does not fit this state.", *advice]),
            *shortened(problems),
            *advice_on_world_size(manifest.world_size, jax.process_count()),
        )


def unknown_members(manifest: Manifest, like: FlatTree) -> list[str]:
    return [
        f"{name}: saved as {text!r}, which is no member of {type(value).__name__}"
        for name, value in like.others.items()
        if isinstance(value, Enum) and (text := manifest.text(name)) and text not in type(value).__members__
    ]


def advice_on_world_size(saved: int, now: int) -> list[str]:
    """A gang that has shrunk by itself meets this error although nobody has changed the model."""
    if saved == now:
        return []
    return [
        f"The world size was {saved}, and is now {now}. If the model is the same, make its shapes independent of the "
        "world size and the mesh, and split an array only over axes that divide it at every size."
    ]


def difference(leaf: Leaf, wanted: Any, initial: ArrayType | None) -> str | None:
    shape, dtype = logical_type(leaf)
    if leaf.kind == "jax" and leaf.key_impl is None and canonical(dtype) != dtype:
        return f"saved as {dtype}, which needs JAX_ENABLE_X64=1"
    then, now = array_type(jax.ShapeDtypeStruct(shape, dtype)), array_type(wanted)
    if now not in (then, initial):
        began = f", which began as {type_text(*initial)}" if initial and initial != then else ""
        return f"saved as {type_text(dtype, shape)}{began}, now {type_text(*now)}"
    sharding = getattr(wanted, "sharding", None)
    if isinstance(sharding, NamedSharding) and now[1] == shape:
        try:
            sharding.shard_shape(shape)
        except ValueError:
            return f"{list(shape)} does not divide as {sharding.spec} over the mesh {dict(sharding.mesh.shape)}"
    return None
