"""What a resume restores into."""

import random

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support.meshes import mesh_of

from grug.checkpoint import tracked
from grug.checkpoint.arrays.reader import restore
from grug.checkpoint.arrays.writer import Writer
from grug.errors import ConfigError
from grug.storage import open_store
from grug.worker.abstract_state import describe


def round_trip(tmp_path, init_on, saved_mesh, new_mesh):
    store, results = open_store(str(tmp_path)), []
    writer = Writer(store, rank=0, world_size=1, staging_bytes=1 << 20)
    writer.save("saved", init_on(saved_mesh), extra=None, on_done=results.append)
    writer.wait()
    assert not isinstance(results[0], Exception), results
    return restore(store, "saved", describe(lambda: init_on(new_mesh), new_mesh), staging_bytes=1 << 20, mesh=new_mesh)


def every_way_to_shard(mesh):
    sharding = jax.NamedSharding(mesh, jax.P("expert"))
    weights = jax.device_put(jnp.arange(8.0), sharding)
    return {
        "put": weights,
        "derived": weights * 2,
        "optimizer": optax.adam(1.0).init(weights),
        "jitted": jax.jit(lambda: jnp.ones(8), out_shardings=sharding)(),
        "callback": jax.make_array_from_callback((8,), sharding, lambda index: np.ones(8, "f")[index]),
        "host": jax.device_put(jnp.ones(8), sharding.with_memory_kind("pinned_host")),
        "plain": (3, 0.5, np.arange(3), jax.random.key(1)),
    }


@pytest.mark.parametrize("sizes", [{"data": 1, "expert": 4}, {"data": 2, "expert": 2}])
def test_a_restored_state_lies_as_a_fresh_one_would_on_this_mesh(tmp_path, sizes):
    mesh = mesh_of(**sizes)
    restored = round_trip(tmp_path, every_way_to_shard, mesh_of(data=1, expert=4), mesh)
    for got, fresh in zip(jax.tree.leaves(restored), jax.tree.leaves(every_way_to_shard(mesh)), strict=True):
        assert isinstance(got, jax.Array) == isinstance(fresh, jax.Array)
        assert np.all(
            np.asarray(got == fresh) if getattr(got, "ndim", 0) == 0 else np.asarray(got) == np.asarray(fresh)
        )
        if isinstance(fresh, jax.Array):
            assert got.sharding.is_equivalent_to(fresh.sharding, fresh.ndim)
            assert got.sharding.memory_kind == fresh.sharding.memory_kind
        else:
            assert type(got) is type(fresh)


def test_a_stated_sharding_beats_the_saved_one(tmp_path):
    def init(mesh):
        spec = jax.P("expert") if mesh.shape["expert"] == 4 else jax.P()
        return jax.jit(lambda: jax.lax.with_sharding_constraint(jnp.ones(8), jax.NamedSharding(mesh, spec)))()

    assert round_trip(tmp_path, init, mesh_of(expert=4), mesh_of(expert=2)).is_fully_replicated


def test_a_mesh_with_explicit_axes_is_kept(tmp_path):
    def init(mesh):
        explicit = jax.make_mesh((4,), ("expert",), axis_types=(jax.sharding.AxisType.Explicit,))
        return jax.device_put(jnp.ones(8), jax.NamedSharding(explicit, jax.P("expert"))) + 1

    mesh = mesh_of(expert=4)
    assert round_trip(tmp_path, init, mesh, mesh).sharding == init(mesh).sharding


def test_tracked_state_comes_back_with_its_types():
    state = {
        "rng": random.Random(1).getstate(),
        3: [b"\xff", {2**100}, float("inf")],
        "dict": np.int8(4),
        "a": np.eye(2),
    }
    assert repr(tracked.decode(tracked.encode({"loader": state}))) == repr({"loader": state})
    with pytest.raises(ConfigError, match=r"track\('loader'\) got a object"):
        tracked.encode({"loader": [object()]})
