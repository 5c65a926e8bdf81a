import math
from dataclasses import replace
from functools import partial

import jax
import numpy as np
import optax
import pytest
from jax.sharding import AbstractMesh
from support.meshes import mesh_of, run_once

import grug
from grug.config.schema import LaunchConfig
from grug.config.sections.cluster import ClusterConfig
from grug.config.sections.data import DataConfig
from grug.config.sections.memory import OffloadConfig
from grug.config.sections.trainer import ModelConfig, OptimizerConfig, TrainerConfig
from grug.model.transformer import Batch, Transformer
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
@pytest.mark.usefixtures("absent_cudnn")
def test_a_535b_step_lowers_for_704_absent_devices(platform, capacity_factor):
    model = ModelConfig(
        48, 6144, 48, 12, 128, 128_256, 384, 8, 3072, 3072, 2, capacity_factor, dropless_dispatch="rounds"
    )
    trainer = TrainerConfig(model, DataConfig(batch=11_264, sequence=4096))
    training = Training(
        LaunchConfig(cluster=ClusterConfig(accelerator="gb200" if platform == "cuda" else "v5p"), trainer=trainer),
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


def test_the_rate_can_hold_its_peak_before_it_decays():
    cooled = OptimizerConfig(2.0, 4, 30, 0.0, decay_from_step=20, decay_shape="linear")
    rates = [float(learning_rate(cooled, step)) for step in (2, 4, 20, 21, 25, 30, 99)]
    assert rates == pytest.approx([1, 2, 2, 1.8, 1, 0, 0])
    assert learning_rate(replace(cooled, decay_shape="cosine"), 22) == pytest.approx(1 + math.cos(math.pi / 5))


def one_step(mesh, microbatches=1, offload=False, **settings):
    """Of a batch of 7, so that the microbatches have different numbers of real rows."""
    model = ModelConfig(1, 16, 2, 2, 8, expert_hidden=8, capacity_factor=8.0, balance_loss=0, remat=False, **settings)
    trainer = TrainerConfig(model, DataConfig(batch=7, sequence=6, microbatches=microbatches))
    training = Training(LaunchConfig(trainer=trainer, offload=OffloadConfig(master_weights=offload)), mesh)
    state, rows = training.init_state(), training.abstract_inputs()[1].tokens.shape[0]
    ids = np.pad(np.random.default_rng(0).integers(256, size=(7, 7), dtype=np.int32), [(0, rows - 7), (0, 0)])
    batch = Batch(ids[:, :-1], ids[:, 1:], np.repeat(np.arange(rows)[:, None] < 7, 6, axis=1))
    before = jax.tree.map(lambda leaf: np.array(leaf.copy()), state.params)
    return before, batch, *jax.device_get(training.step(state, batch))


@pytest.mark.slow
@pytest.mark.both_ends
def test_microbatches_give_the_metrics_and_gradients_of_one_large_batch(monkeypatch):
    monkeypatch.setitem(compiler.QUICK_CPU_OPTIONS, "xla_backend_optimization_level", 0)
    settings = {"z_loss": 0.1, "router_z_loss": 0.1, "router_bias_rate": 0.01}
    *_, whole, expected = one_step(mesh_of(data=1), **settings)
    *_, parts, metrics = one_step(mesh_of(expert=2), 3, offload=True, **settings)
    # It is taken within each microbatch.
    del metrics["imbalance"], expected["imbalance"]
    # After one step, Adam's first moment is a multiple of the gradient.
    close = partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-7)
    jax.tree.map(
        close, (metrics, parts.optimizer.mu, parts.router_bias), (expected, whole.optimizer.mu, whole.router_bias)
    )


@pytest.mark.slow
def test_z_losses_are_reported_and_pull_on_the_logits_with_their_weights(monkeypatch):
    monkeypatch.setitem(compiler.QUICK_CPU_OPTIONS, "xla_backend_optimization_level", 0)
    mesh = mesh_of(data=1)
    params, batch, state, metrics = one_step(mesh, z_loss=0.3, router_z_loss=0.7)
    config = ModelConfig(1, 16, 2, 2, 8, expert_hidden=8, capacity_factor=8.0, router_z_loss=1)

    def objective(params):
        logits, routing = Transformer(config, mesh).logits(params, np.zeros((1, 8)), batch.tokens, batch.mask)
        loss = optax.softmax_cross_entropy_with_integer_labels(logits, batch.targets).mean()
        z = (jax.nn.logsumexp(logits, axis=-1) ** 2).mean()
        return loss + 0.3 * z + 0.7 * routing.z, (loss, z)

    grads, (loss, z) = run_once(jax.grad(objective, has_aux=True), params)
    assert [metrics["loss"], metrics["z_loss"]] == pytest.approx([float(loss), float(z)], rel=1e-5)
    # A new router's logits are near 0.
    assert metrics["router_z_loss"] == pytest.approx(math.log(8) ** 2, rel=0.05)
    assert metrics["grad_norm"] == pytest.approx(float(optax.tree.norm(grads)), rel=1e-4)
    scale = 0.1 / max(metrics["grad_norm"], 1)
    np.testing.assert_allclose(state.optimizer.mu["router"], scale * grads["router"], rtol=1e-3, atol=1e-7)
    assert abs(grads["router"].sum(axis=-1)).max() > 1e-3, "only a z-loss moves all of a router's logits together"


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
