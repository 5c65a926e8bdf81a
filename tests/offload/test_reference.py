import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.harness import LOCAL, ROOT
from support.meshes import mesh_of

import grug
from grug.checkpoint.arrays.reader import restore
from grug.checkpoint.arrays.writer import Writer
from grug.storage import open_store
from grug.worker.abstract_state import describe


def rotary(length):
    return jnp.cos(jnp.arange(length) * 0.1)


def new_policy(length=128):
    sharding = jax.NamedSharding(mesh_of(expert=4), jax.P("expert"))
    layer = {"experts": jax.device_put(jnp.arange(1.0, 5), sharding), "router_bias": jnp.array([1.0, 0, 0, 0])}
    return {"layers": [layer | {"rotary": rotary(length)}]}


def forward(model, length):
    [layer] = model["layers"]
    return layer["experts"][jnp.argmax(layer["router_bias"])] * layer["rotary"][:length]


@jax.jit(static_argnums=2)
def evaluate(reference, policy, length):
    return forward(reference.into(policy), length)


@pytest.mark.slow
def test_a_table_that_grows_after_the_snapshot_does_no_harm():
    policy = new_policy(128)
    reference, before = grug.Reference.of(policy, derived=["rotary"]), forward(policy, 128)
    policy["layers"][0]["rotary"] = rotary(512)
    np.testing.assert_array_equal(evaluate(reference, policy, 128), before)
    np.testing.assert_array_equal(evaluate(reference, policy, 512), rotary(512))
    assert not any("rotary" in path for path in reference.arrays)


@pytest.mark.slow
def test_a_router_bias_that_moves_in_the_policy_stays_frozen_in_host_memory():
    policy = new_policy()
    reference, before = grug.Reference.of(policy, derived=["rotary"]), np.array(forward(policy, 8))

    def learn(model):
        [layer] = model["layers"]
        return {"layers": [layer | {"experts": layer["experts"] * 2, "router_bias": jnp.roll(layer["router_bias"], 1)}]}

    policy = jax.jit(learn, donate_argnums=0)(policy)
    np.testing.assert_array_equal(evaluate(reference, policy, 8), before)
    np.testing.assert_array_equal(forward(reference.into(policy), 8), before)
    np.testing.assert_array_equal(forward(policy, 8), 4 * before)
    assert {array.sharding.memory_kind for array in reference.arrays.values()} == {"pinned_host"}


def test_a_derived_buffer_that_was_not_declared_is_named():
    with pytest.raises(grug.ConfigError, match=r"\['rotary'\] with shape \(128,\).*derived="):
        grug.Reference.of(new_policy(128), derived=()).into(new_policy(512))
    with pytest.raises(grug.ConfigError, match="rotery"):
        grug.Reference.of(new_policy(), derived=["rotery"])


def test_it_is_restored_straight_into_host_memory_with_its_sharding(tmp_path):
    def init_state():
        return grug.Reference.of(new_policy(), derived=["rotary"])

    store, mesh = open_store(str(tmp_path)), mesh_of(expert=4)
    writer = Writer(store, rank=0, world_size=1, staging_bytes=1 << 20)
    writer.save("saved", init_state(), extra=None, on_done=lambda _: None)
    writer.wait()
    restored = restore(store, "saved", describe(init_state, mesh), staging_bytes=1 << 20, mesh=mesh)
    assert {array.sharding.memory_kind for array in restored.arrays.values()} == {"pinned_host"}
    assert restored.arrays["['layers'][0]['experts']"].sharding.spec == jax.P("expert")
    np.testing.assert_array_equal(evaluate(restored, new_policy(), 8), forward(new_policy(), 8))


def test_the_kl_recipe_keeps_its_reference_across_a_resume(cli):
    cli.program = [sys.executable, str(ROOT / "launch/kl_finetune.py")]
    cli("run", LOCAL, f"run.dir={cli.run_dir}", "run.steps=10")
    # Another seed would make another reference, if the resume made one at all.
    cli("resume", cli.run_dir, "run.steps=12", "run.seed=1", "kl.learning_rate=1e-9")
    steps = cli.report()["steps"]
    assert steps[0]["kl"] == pytest.approx(0, abs=1e-6)
    assert steps[9]["loss"] < steps[0]["loss"] - 0.1
    assert steps[9]["kl"] > 0.01
    assert steps[9]["kl"] < steps[11]["kl"] < 2 * steps[9]["kl"]
