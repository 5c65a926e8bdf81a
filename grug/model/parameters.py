"""The model's weights as JAX arrays: their first values, where they live, and how a device gets a whole one."""

import zlib
from collections.abc import Mapping
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import PartitionSpec
from jax.typing import DTypeLike

from grug.config.sections.trainer import ModelConfig
from grug.offload.memory import fetch
from grug.shapes import Weight, weights, wide_axes

Params = dict[str, Array]


def initial_params(model: ModelConfig, seed: int) -> Params:
    return {name: initial_weight(name, weight, seed) for name, weight in weights(model).items()}


def initial_weight(name: str, weight: Weight, seed: int) -> Array:
    """Each value depends on the seed, the weight's name and its index there, and so not on the mesh."""
    if weight.std is None:
        return jnp.ones(weight.shape, jnp.float32)
    keys = np.random.SeedSequence([seed, zlib.crc32(name.encode())]).generate_state(len(weight.shape))
    return _noise(keys, weight.shape, weight.std)


def _noise(keys: np.ndarray, shape: tuple[int, ...], std: float) -> Array:
    """Uniform values around 0, each a hash of its index, with one key for each axis.

    On CPU each `jax.random` draw is a loop of its own, and compiling them adds seconds to every start and resume.
    This is one fused kernel, which a device evaluates for its shard alone.
    """
    bits = jnp.uint32(0)
    for key, index in zip(keys, jnp.indices(shape, jnp.uint32, sparse=True), strict=True):
        bits = _scramble(bits ^ _scramble(index + key))
    return ((bits >> 8).astype(jnp.float32) - 2**23) * (std * 3**0.5 / 2**23)


def _scramble(bits: Array) -> Array:
    """MurmurHash3's finaliser: one to one, with every output bit depending on every input bit."""
    bits = (bits ^ (bits >> 16)) * np.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * np.uint32(0xC2B2AE35)
    return bits ^ (bits >> 16)


def param_specs(model: ModelConfig, mesh: Mapping[str, int]) -> dict[str, PartitionSpec]:
    return {
        name: PartitionSpec(*(axes or None for axes in weight.partition(mesh)))
        for name, weight in weights(model).items()
    }


def as_local(shard: Array, weight: Weight, mesh: Mapping[str, int]) -> Array:
    """Inside `shard_map`, marks a weight as each device's own copy. Its gradient is summed over the copies here.

    Doing this once before the scan gives one reduction a step, rather than one in each layer.
    """
    split = {axis for axes in weight.partition(mesh) for axis in axes}
    return jax.lax.pcast(shard, tuple(axis for axis in wide_axes(mesh) if axis not in split), to="varying")


def on_device_as(shard: Array, stand_in: Array | None) -> Array:
    """The shard's value on the device. If there is a stand-in, the gradient flows to it instead of to the shard."""
    return fetch(shard) if stand_in is None else _with_gradient_to(stand_in, fetch(shard))


@jax.custom_jvp
def _with_gradient_to(stand_in: Array, value: Array) -> Array:
    return value


_with_gradient_to.defjvp(lambda primals, tangents: (primals[1], tangents[0]))


def gather(shard: Array, weight: Weight, mesh: Mapping[str, int], dtype: DTypeLike) -> Array:
    """Inside `shard_map`, joins the shards of a weight, or of one layer of it. Experts stay on their devices."""
    rank = len(weight.inner)
    for position, axes in enumerate(weight.partition(mesh)[-rank:], start=shard.ndim - rank):
        if axes:
            return _all_gather(shard, axes, position, dtype)
    return shard.astype(dtype)


@partial(jax.custom_vjp, nondiff_argnums=(1, 2, 3))
def _all_gather(shard: Array, axes: tuple[str, ...], position: int, dtype: DTypeLike) -> Array:
    return jax.lax.all_gather(shard.astype(dtype), axes, axis=position, tiled=True)


def _all_gather_forward(shard: Array, axes: tuple[str, ...], position: int, dtype: DTypeLike) -> tuple[Array, None]:
    return _all_gather(shard, axes, position, dtype), None


def _all_gather_backward(axes: tuple[str, ...], position: int, dtype: DTypeLike, _: None, grad: Array) -> tuple[Array]:
    # Weights travel in the compute type, but a bfloat16 sum over hundreds of devices would round small terms away.
    return (jax.lax.psum_scatter(grad.astype(jnp.float32), axes, scatter_dimension=position, tiled=True),)


_all_gather.defvjp(_all_gather_forward, _all_gather_backward)
