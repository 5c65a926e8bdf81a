"""Ragged dispatch on CPU, with the one collective that CPU lacks emulated, and compiled for real accelerators."""

import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AbstractMesh, PartitionSpec
from support.meshes import mesh_of, run_once
from support.ragged import emulated_all_to_all
from support.tpu import compile_step, dropless_training

from grug.config.env.profiles import uses_ragged_dispatch
from grug.config.loading import load
from grug.config.profiles import PROFILES
from grug.config.schema import LaunchConfig
from grug.config.sections.cluster import ClusterConfig
from grug.config.sections.data import DataConfig
from grug.config.sections.trainer import ModelConfig, TrainerConfig
from grug.model.dispatch import ragged
from grug.model.routing import Routes
from grug.train.step import Training

EXPERTS, TOKENS, TOP_K, WIDTH = 8, 48, 2, 6


def test_the_emulation_gives_the_result_of_the_example_in_jaxs_documentation():
    def on_device(*arguments):
        operand, *indices = (each[0] for each in arguments)
        return emulated_all_to_all(operand[:, None], jnp.zeros((4, 1)), *indices, axis_name="expert").T

    split = PartitionSpec("expert")
    sharded = jax.shard_map(on_device, mesh=mesh_of(expert=2), in_specs=split, out_specs=split)
    arguments = [[1.0, 2, 2], [3, 4, 0]], [[0, 1], [0, 1]], [[1, 2], [1, 1]], [[0, 0], [1, 2]], [[1, 1], [2, 1]]
    assert run_once(sharded, *map(np.array, arguments)).tolist() == [[1, 3, 0, 0], [2, 2, 4, 0]]


def routings():
    """[case, tokens, top_k]. Expert 8 is padding."""
    random = np.random.default_rng(0)

    def drawn(bias):
        return np.argsort(random.gumbel(size=(TOKENS, EXPERTS)) + bias)[:, -TOP_K:]

    even = np.arange(TOKENS * TOP_K).reshape(TOKENS, TOP_K) % EXPERTS
    padded = np.where(random.random((TOKENS, 1)) < 0.4, EXPERTS, drawn(np.arange(EXPERTS)))
    all_to_one_device = np.tile([5, 4], (TOKENS, 1))
    # On a mesh with two expert groups, one of them then needs more rounds than the other.
    half_skewed = np.concatenate([even[: TOKENS // 2], all_to_one_device[TOKENS // 2 :]])
    skewed = [drawn(random.normal(0, spread, EXPERTS)) for spread in (0, 1, 2, 4, 8)]
    return np.array([even, padded, all_to_one_device, half_skewed, np.full_like(even, EXPERTS), *skewed], np.int32)


def dense(x, shares, weights, experts):
    gate, up, down = weights
    everywhere = (jax.nn.silu(x @ gate) * (x @ up)) @ down
    return jnp.einsum("etw,tke,tk->tw", everywhere, jax.nn.one_hot(experts, EXPERTS), shares)


@pytest.mark.slow
@pytest.mark.parametrize(("groups", "as_on_tpus"), [(1, False), (2, False), (4, False), (1, True), (2, True)])
def test_results_and_gradients_equal_the_dense_layer_however_skewed_the_router(groups, as_on_tpus, monkeypatch):
    if as_on_tpus:
        monkeypatch.setattr(jax.lax, "platform_dependent", lambda *arguments, tpu, default: tpu(*arguments))
    monkeypatch.setattr(jax.lax, "ragged_all_to_all", emulated_all_to_all)
    mesh = mesh_of(**{axis: size for axis, size in (("data", 4 // groups), ("expert", groups)) if size > 1})
    split, own = PartitionSpec(mesh.axis_names), PartitionSpec("expert" if groups > 1 else None)

    @jax.shard_map(mesh=mesh, in_specs=(split, split, own, split), out_specs=split)
    def sharded(x, shares, weights, experts):
        if groups < 4:
            weights = jax.lax.pcast(weights, "data", to="varying")
        counts = jnp.sum(experts[:, :, None] == jnp.arange(EXPERTS), axis=(0, 1))
        return ragged.dispatch(x, Routes(experts, shares, counts, None), weights)[0]

    random = np.random.default_rng(1)
    shapes = [(TOKENS, WIDTH)] * 2 + [(TOKENS, TOP_K)] + [(EXPERTS, WIDTH, 5)] * 2 + [(EXPERTS, 5, WIDTH)]
    x, grad, shares, *weights = (random.normal(size=shape).astype(np.float32) for shape in shapes)

    def outcomes(layer):
        def of_case(experts):
            y, pull_back = jax.vjp(lambda *inputs: layer(*inputs, experts), x, shares, tuple(weights))
            return y, pull_back(grad)

        return jax.tree.leaves(run_once(lambda cases: jax.lax.map(of_case, cases), routings()))

    for ours, expected in zip(outcomes(sharded), outcomes(dense), strict=True):
        np.testing.assert_allclose(ours, expected, rtol=1e-4, atol=1e-3, equal_nan=False)


@pytest.mark.slow
@pytest.mark.both_ends
@pytest.mark.usefixtures("absent_cudnn")
def test_a_535b_step_lowers_for_cuda_with_a_buffer_near_the_size_of_a_devices_own_choices():
    model = ModelConfig(48, 6144, 48, 12, 128, 128_256, 384, 8, 3072, 3072, 2, capacity_factor=None)
    trainer = TrainerConfig(model, DataConfig(batch=11_264, sequence=4096))
    config = LaunchConfig(cluster=ClusterConfig(accelerator="gb200"), trainer=trainer)
    training = Training(config, AbstractMesh((11, 64), ("data", "expert")))
    text = training.step.trace(*training.abstract_inputs()).lower(lowering_platforms=("cuda",)).as_text()
    results = {line.rpartition("-> ")[2] for line in text.splitlines() if "@ragged_all_to_all" in line}
    choices = 16 * 4096 * 8
    assert results == {f"tensor<{rows}x3072xbf16>" for rows in (choices, choices * 5 // 4)}
    assert "ragged_dot" not in text


@pytest.mark.parametrize(
    ("accelerator", "groups", "is_ragged"), [("h100", 8, True), ("h100", 16, False), ("gb200", 16, True)]
)
def test_on_gpus_auto_is_ragged_within_an_nvlink_domain(accelerator, groups, is_ragged):
    words = [f"cluster.accelerator={accelerator}", f"mesh.expert={groups}", "trainer.model.capacity_factor=null"]
    assert uses_ragged_dispatch(load("qwen3-30b-a3b", words, shell={}).config) == is_ragged


TPU_SLICES = pytest.mark.parametrize(
    ("accelerator", "topology", "is_ragged"), [("v5p", "2x2x2", True), ("v6e", "2x4", True), ("v5e", "4x8", False)]
)


@pytest.mark.slow
@pytest.mark.both_ends
@TPU_SLICES
def test_jax_hands_the_tpu_compiler_ragged_collectives_where_the_slice_has_them(accelerator, topology, is_ragged):
    chips = math.prod(map(int, topology.split("x")))
    training = dropless_training(accelerator, topology, AbstractMesh((chips // 4, 4), ("data", "expert")))
    text = training.step.trace(*training.abstract_inputs()).lower(lowering_platforms=("tpu",)).as_text()
    assert ("@ragged_all_to_all(" in text, "stablehlo.all_to_all" in text) == (is_ragged, not is_ragged)


@pytest.mark.slow
@TPU_SLICES
def test_the_step_compiles_for_tpus_with_their_profiles_flags(accelerator, topology, is_ragged):
    flags = " ".join(entry.value for entry in PROFILES[accelerator].entries if entry.name == "LIBTPU_INIT_ARGS")
    child = compile_step(accelerator, topology, expert=4, flags=flags)
    assert child.returncode == 0, child.stderr
    # A collective that the compiler makes asynchronous is printed as a -start and a -done.
    found = set(re.findall(r" ((?:ragged-)?all-to-all)(?:-start)?\(", child.stdout))
    assert found == {"ragged-all-to-all" if is_ragged else "all-to-all"}
