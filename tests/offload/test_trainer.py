"""The built-in trainer under the three switches. CPU shows the results, and the TPU compiler the memory."""

import math
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import jax
import numpy as np
import pytest
from jax.sharding import AbstractMesh, AxisType
from support.harness import LOCAL, SMALL_MODEL, Harness
from support.meshes import mesh_of
from support.tpu import step_memory

import grug
from grug.config.env.profiles import entries_for
from grug.config.schema import LaunchConfig
from grug.config.sections.cluster import ClusterConfig
from grug.config.sections.data import DataConfig
from grug.config.sections.memory import OffloadConfig
from grug.config.sections.trainer import ModelConfig, TrainerConfig
from grug.model.transformer import Batch
from grug.offload import pieces
from grug.shapes import state_bytes
from grug.train.compiler import QUICK_CPU_OPTIONS
from grug.train.step import Training

ALL = OffloadConfig(optimizer=True, master_weights=True, activations=True)
MODEL = ModelConfig(hidden=32, head_dim=8, vocab=2048, router_bias_rate=1e-3)
CONFIG = LaunchConfig(trainer=TrainerConfig(MODEL, DataConfig(batch=4, sequence=16)))
optional = pytest.mark.skipif("GRUG_TEST_OFFLOAD" not in os.environ, reason="run scripts/test-optional offload")


def trained(offload):
    training = Training(replace(CONFIG, offload=offload), mesh_of(data=2, expert=2))
    state, losses = training.init_state(), []
    assert jax.tree.map(lambda leaf: leaf.sharding, state) == training.state_sharding
    for tokens in np.random.default_rng(0).integers(0, 64, (3, 4, 17), np.int32):
        state, metrics = training.step(state, Batch(tokens[:, :-1], tokens[:, 1:], np.ones((4, 16), bool)))
        losses.append(float(metrics["loss"]))
    return state, losses


@pytest.mark.slow
def test_offload_changes_where_the_state_is_and_nothing_else(monkeypatch):
    monkeypatch.setitem(QUICK_CPU_OPTIONS, "xla_backend_optimization_level", 0)
    monkeypatch.setattr(pieces, "PIECE_ELEMENTS", 4096)
    (expected, expected_losses), (state, losses) = trained(OffloadConfig()), trained(ALL)
    assert losses == pytest.approx(expected_losses, rel=1e-6)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5, strict=True), state, expected)
    offloaded = jax.tree.leaves((state.params, state.optimizer.mu, state.optimizer.nu))
    assert {leaf.sharding.memory_kind for leaf in offloaded} == {"pinned_host"}


def test_two_processes_resume_across_changes_of_the_switches(cli, tmp_path_factory):
    with Harness(tmp_path_factory.mktemp("unbroken")) as unbroken:
        unbroken.run(LOCAL, *SMALL_MODEL, "run.steps=4")
        expected = dict(unbroken.losses())
    cli.run(LOCAL, *SMALL_MODEL, "run.steps=2", "offload.optimizer=true", "offload.activations=true")
    cli.run(LOCAL, *SMALL_MODEL, "run.steps=4", "offload.master_weights=true")
    assert [step for step, _ in cli.losses()] == [1, 2, 3, 4]
    assert dict(cli.losses()) == pytest.approx(expected, rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("counts", [(0, 3), pytest.param((0, 1, 2, 3), marks=optional)], ids=["together", "one-by-one"])
def test_the_switches_take_their_state_off_a_tpu_and_the_host_holds_one_copy(counts):
    smaller = {"hidden": 512, "heads": 1, "kv_heads": 1, "vocab": 256, "top_k": 1, "expert_hidden": 512, "layers": 32}
    small = [f"trainer.model.{name}={value}" for name, value in smaller.items()]
    small += ["mesh.expert=4", "trainer.data.batch=16", "trainer.data.sequence=256"]
    sizes = state_bytes(grug.load("olmoe-1b-7b", small).config, {"expert": 4})
    switches = ["offload.optimizer=true", "offload.master_weights=true", "offload.activations=true"]
    with ThreadPoolExecutor(2) as pool:
        peaks = list(pool.map(lambda count: step_memory("olmoe-1b-7b", *small, *switches[:count]), counts))
    each = np.array([0, sizes.optimizer, sizes.weights, sizes.activations])
    moved, least = (np.cumsum(amounts)[list(counts)] for amounts in (each, each * [0, 0.85, 0.85, 0.25]))
    saved = -np.diff([peak["device"] for peak in peaks])
    assert all(saved >= np.diff(least)), saved / np.diff(moved)
    assert [peak["host"] for peak in peaks] == pytest.approx(moved.tolist(), rel=0.001)


@pytest.mark.slow
@pytest.mark.usefixtures("absent_cudnn")
def test_a_535b_step_with_everything_offloaded_lowers_for_cuda():
    model = ModelConfig(48, 6144, 48, 12, 128, 128_256, 384, 8, 3072, 3072, 2, remat=False)
    trainer = TrainerConfig(model, DataConfig(batch=11_264, sequence=4096))
    config = LaunchConfig(cluster=ClusterConfig(accelerator="gb200"), offload=ALL, trainer=trainer)
    training = Training(config, AbstractMesh((11, 64), ("data", "expert"), (AxisType.Auto,) * 2))
    text = training.step.trace(*training.abstract_inputs()).lower(lowering_platforms=("cuda",)).as_text()
    to_host = [line for line in text.splitlines() if "annotate_device_placement" in line and "pinned_host" in line]
    for piece in ("1x6x3072x3072xf32", "16x4096x6144xbf16"):
        assert any(piece in line for line in to_host), piece


@pytest.mark.parametrize(("activations", "limit"), [(False, 4), (True, 1)])
def test_offloaded_activations_take_gpu_collectives_one_at_a_time(activations, limit):
    config = LaunchConfig(cluster=ClusterConfig(accelerator="gb200"), offload=replace(ALL, activations=activations))
    assert [entry.value[-2:] for entry in entries_for(config) if "overlap_limit" in entry.value] == [f"={limit}"]


@pytest.mark.parametrize("mesh", [{"data": 1}, {"data": 2, "expert": 2}, {"data": 3, "expert": 4}, {"data": 5}])
def test_sizes_worked_out_without_jax_are_those_of_the_real_shardings(mesh):
    config = LaunchConfig(trainer=TrainerConfig(ModelConfig(vocab=1026, shared_experts=1), DataConfig(batch=12)))
    state, batch = Training(config, AbstractMesh(tuple(mesh.values()), tuple(mesh))).abstract_inputs()

    def per_device(tree):
        return sum(math.prod(a.sharding.shard_shape(a.shape)) * a.dtype.itemsize for a in jax.tree.leaves(tree))

    sizes = state_bytes(config, mesh)
    assert sizes.checkpoint == sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(state))
    assert sizes.weights == per_device(state.params)
    assert sizes.optimizer == per_device((state.optimizer.mu, state.optimizer.nu))
    assert sizes.activations == 2 * 128 * per_device(batch.tokens)
