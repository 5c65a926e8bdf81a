"""A frozen copy of a model in host memory, for a KL penalty or for reinforcement learning."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, TypeVar

import jax
import numpy as np

from grug.errors import ConfigError

Model = TypeVar("Model")


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Reference:
    """A frozen copy of a model's arrays, kept in host memory.

    It is a pytree, so it survives a resume as part of the state that `finish_step` is given.
    """

    arrays: dict[str, Any]
    """By their path in the model."""

    @staticmethod
    def of(model: Any, *, derived: Collection[str]) -> "Reference":
        """Copy every array of `model`, parameters and other learned state alike, but those that are `derived`.

        `derived` names the keys or attributes that hold what the model works out and may work out again in another
        shape, such as rotary tables and masks. Pass `()` if it has none.
        """
        leaves = jax.tree.leaves_with_path(model)
        names = {derived} if isinstance(derived, str) else set(derived)
        if unknown := names - {name for path, _ in leaves for name in _names(path)}:
            raise ConfigError(
                f"Reference.of: derived names {', '.join(sorted(unknown))}, which the model does not have."
            )
        concrete = (leaf for _, leaf in leaves if isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer))
        mesh = next((leaf.sharding.mesh for leaf in concrete if isinstance(leaf.sharding, jax.NamedSharding)), None)
        return Reference(
            {
                jax.tree_util.keystr(path): _to_host(leaf, mesh)
                for path, leaf in leaves
                if isinstance(leaf, jax.Array | np.ndarray) and names.isdisjoint(_names(path))
            }
        )

    def into(self, policy: Model) -> Model:
        """A model like `policy`, with the frozen arrays on the device and the policy's present derived ones.

        Call it inside the jitted function that evaluates it, so that the device's copies last no longer than that.
        """
        now = {jax.tree_util.keystr(path): leaf for path, leaf in jax.tree.leaves_with_path(policy)}
        for path, frozen in self.arrays.items():
            if path not in now or np.shape(now[path]) != frozen.shape:
                found = f"has shape {np.shape(now[path])}" if path in now else "has none"
                raise ConfigError(
                    f"The reference holds {path} with shape {frozen.shape}, and the policy {found}. "
                    "If it is worked out and not learned, name it in Reference.of(derived=...)."
                )
        leaves = [_to_device(self.arrays[path]) if path in self.arrays else leaf for path, leaf in now.items()]
        return jax.tree.unflatten(jax.tree.structure(policy), leaves)


def _names(path: tuple[Any, ...]) -> list[str]:
    return [jax.tree_util.keystr((key,), simple=True) for key in path]


def _to_host(leaf: jax.Array | np.ndarray, mesh: Any) -> Any:
    if isinstance(leaf, np.ndarray):
        return leaf.copy()
    if mesh is not None and not isinstance(leaf, jax.core.Tracer) and not leaf.committed:
        # device_put commits an array to its devices, and jit refuses to mix one device's array with the mesh's.
        leaf = jax.device_put(leaf, jax.NamedSharding(mesh, jax.P()))
    # A copy even if the policy is in host memory already, since its next step may donate those buffers.
    return jax.device_put(leaf, _home(leaf, "pinned_host", jax.memory.Space.Host), may_alias=False)


def _to_device(leaf: Any) -> Any:
    if isinstance(leaf, np.ndarray):
        return leaf
    return jax.lax.stop_gradient(jax.device_put(leaf, _home(leaf, "device", jax.memory.Space.Device)))


def _home(leaf: Any, kind: str, space: Any) -> Any:
    return space if isinstance(leaf, jax.core.Tracer) else leaf.sharding.with_memory_kind(kind)
