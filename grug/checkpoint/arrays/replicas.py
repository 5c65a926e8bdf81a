"""Puts together a large replicated leaf, of which each replica's snapshot has only some chunks.

Each process gives its own chunks and zeros for the rest, and an all-reduce of integers then leaves every bit in place
on every replica. That goes by the devices' own network, a bounded window at a time.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, Sharding

from grug.checkpoint.arrays.grid import Box
from grug.checkpoint.arrays.manifest import Leaf

_WINDOW_BYTES = 128 << 20


def replica_groups(leaf: Leaf, sharding: Sharding) -> dict[Box, list[Any]]:
    """The devices of all processes that hold each shard, in an order that every process agrees on."""
    groups: dict[Box, list[Any]] = {}
    indices: Mapping[Any, tuple[slice, ...]] = sharding.devices_indices_map(leaf.shape)
    for device, index in sorted(indices.items(), key=lambda item: item[0].id):
        groups.setdefault(Box.of(index, leaf.shape), []).append(device)
    return dict(sorted(groups.items(), key=lambda item: item[0].start))


def can_gather(leaf: Leaf, sharding: Sharding) -> bool:
    """Whether the processes that have a shard's chunks are among those that are to hold it."""
    groups = replica_groups(leaf, sharding)
    return all(box.shape == leaf.shard for box in groups) and all(
        set(writers) <= {device.process_index for device in devices}
        for writers, devices in zip(leaf.writers, groups.values(), strict=True)
    )


def gather(
    leaf: Leaf, sharding: Sharding, own_chunk: Callable[[Box], memoryview]
) -> Iterator[tuple[Box, Box, np.ndarray]]:
    """Each chunk of this process's shards, with its shard and its data. All processes call it together."""
    groups, process, dtype = replica_groups(leaf, sharding), jax.process_index(), jnp.dtype(leaf.dtype)
    mesh = Mesh(np.array(list(groups.values())), ("shard", "replica"))
    spread, summed = NamedSharding(mesh, jax.P("shard", "replica")), NamedSharding(mesh, jax.P("shard"))
    local = {shard: [each for each in devices if each.process_index == process] for shard, devices in groups.items()}
    cells = {shard: list(shard.cells(leaf.chunk)) for shard, devices in local.items() if devices}
    chunk_bytes, count = math.prod(leaf.chunk) * dtype.itemsize, math.prod(leaf.shard) // math.prod(leaf.chunk)
    at_once = min(max(_WINDOW_BYTES // chunk_bytes, 1), count)
    words = -(-at_once * chunk_bytes // 4)
    for first in range(0, count, at_once):
        given = []
        for shard, chunks in cells.items():
            window = np.zeros((1, 1, words), np.uint32)
            for number, chunk in enumerate(chunks[first : first + at_once]):
                if leaf.writer(chunk) == process:
                    _part(window, number, chunk_bytes)[:] = np.frombuffer(own_chunk(chunk), np.uint8)
            # Where a process has several replicas, the first speaks for all.
            given += jax.device_put([window, *(np.zeros_like(window) for _ in local[shard][1:])], local[shard])
        whole = jax.make_array_from_single_device_arrays((*mesh.devices.shape, words), spread, given, dtype=np.uint32)
        results = {each.device: each.data for each in _sum_replicas(whole, summed).addressable_shards}
        for shard, chunks in cells.items():
            window = np.asarray(results[local[shard][0]])
            for number, chunk in enumerate(chunks[first : first + at_once]):
                yield chunk, shard, _part(window, number, chunk_bytes).view(dtype).reshape(chunk.shape)


def _part(window: np.ndarray, number: int, size: int) -> np.ndarray:
    return window.reshape(-1).view(np.uint8)[number * size : (number + 1) * size]


@partial(jax.jit, static_argnums=1)
def _sum_replicas(parts: jax.Array, sharding: NamedSharding) -> jax.Array:
    return jax.lax.with_sharding_constraint(parts.sum(axis=1, dtype=parts.dtype), sharding)
