import math
from dataclasses import replace

import jax
import numpy as np
import optax
import pytest
from jax.sharding import AbstractMesh
from support.meshes import mesh_of, run_once

import grug
from grug.config.schema import LaunchConfig
from grug.config.sections.cluster import ClusterConfig
from grug.config.sections.trainer import DataConfig, ModelConfig, OptimizerConfig, TrainerConfig
from grug.shapes import parameter_counts, weights
from grug.train import compiler
from grug.train.optimizer import apply_gradients, initial_moments, learning_rate
from grug.train.step import Training


@pytest.mark.slow
def test_initial_weights_do_not_depend_on_the_mesh():
    config = LaunchConfig(trainer=TrainerConfig(ModelConfig(layers=1, vocab=512)))
    alone, spread = (Training(config, mesh).init_state() for mesh in (mesh_of(data=1), mesh_of(data=2, expert=2)))
    jax.tree.map(np.testing.assert_array_equal, alone, spread)
    for tree in (spread.params, spread.optimizer.mu, spread.optimizer.nu):
        for name in ("embedding", "expert_up"):
            assert tree[name].addressable_shards[0].data.size * 4 == tree[name].size


@pytest.mark.slow
@pytest.mark.parametrize(("platform", "capacity_factor"), [("cuda", 1.25), ("tpu", None)])
def test_a_535b_step_lowers_for_704_absent_devices(platform, capacity_factor):
    model = ModelConfig(
        48, 6144, 48, 12, 128, 128_256, 384, 8, 3072, 3072, 2, capacity_factor, dropless_dispatch="rounds"
    )
    trainer = TrainerConfig(model, DataConfig(batch=11_264, sequence=4096))
    training = Training(
        LaunchConfig(cluster=ClusterConfig(accelerator="gb200"), trainer=trainer),
        AbstractMesh((11, 64), ("data", "expert")),
    )
    state, batch = training.abstract_inputs()
    text = training.step.trace(state, batch).lower(lowering_platforms=(platform,)).as_text()
    assert any("all_to_all" in line and "bf16" in line for line in text.splitlines())
    held = sum(math.prod(leaf.sharding.shard_shape(leaf.shape)) for leaf in jax.tree.leaves(state))
    assert held == pytest.approx(3 * parameter_counts(model)[0] / 64, rel=0.001)


def test_the_rate_warms_up_and_then_holds_or_decays():
    held = OptimizerConfig(learning_rate=2.0, warmup_steps=4)
    assert [learning_rate(held, step) for step in (1, 4, 10**6)] == [0.5, 2, 2]
    assert learning_rate(replace(held, warmup_steps=0), 1) == 2
    decayed = replace(held, decay_until_step=14)
    assert [float(learning_rate(decayed, step)) for step in (1, 4, 9, 14, 99)] == pytest.approx([0.5, 2, 1.1, 0.2, 0.2])


def test_updates_equal_optax_adamw_with_clipping():
    model = ModelConfig(layers=1, hidden=8, head_dim=2, expert_hidden=4)
    trainer = TrainerConfig(model, optimizer=OptimizerConfig(learning_rate=0.1, warmup_steps=0))
    random = np.random.default_rng(0)
    start, *gradients = (
        {name: random.normal(0, scale, weights(model)[name].shape).astype("f4") for name in ("query", "moe_norm")}
        for scale in (1, 5, 0.01)
    )
    adamw = optax.adamw(0.1, b2=0.95, weight_decay=0.1, mask={"query": True, "moe_norm": False})
    reference = optax.chain(optax.clip_by_global_norm(1.0), adamw)

    def both():
        ours, moments, theirs, state = start, initial_moments(start), start, reference.init(start)
        for grads in gradients:
            ours, moments, _ = apply_gradients(trainer, ours, moments, grads)
            updates, state = reference.update(grads, state, theirs)
            theirs = optax.apply_updates(theirs, updates)
        return ours, theirs

    ours, theirs = run_once(both)
    for name in start:
        np.testing.assert_allclose(ours[name], theirs[name], atol=1e-6)


def test_compiler_options_yield_to_xla_flags_and_to_an_xla_that_lacks_them(monkeypatch):
    mesh = mesh_of(data=1)
    options = {"xla_backend_optimization_level": 1, "xla_llvm_disable_expensive_passes": True, "xla_retired": True}
    monkeypatch.setattr(compiler, "QUICK_CPU_OPTIONS", options)
    monkeypatch.setenv("XLA_FLAGS", "--xla_backend_optimization_level=3")
    assert compiler.quick_cpu_options(mesh) == {"xla_llvm_disable_expensive_passes": True}


@pytest.mark.slow
def test_one_device_trains_without_drops():
    sizes = ["cluster.processes_per_node=1", "cluster.devices_per_process=1", "mesh.expert=1"]
    config = grug.load("tiny", [*sizes, "trainer.model.capacity_factor=null"], shell={}).config
    training = Training(config, mesh_of(data=1, expert=1))
    assert jax.eval_shape(training.step, *training.abstract_inputs())[1]["dropped"].shape == ()
    assert "while" in training.step.lower(*training.abstract_inputs()).as_text()
