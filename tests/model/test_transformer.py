"""The sharded model against a dense one that shares no code with it."""

from dataclasses import replace
from functools import cache, partial
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.meshes import mesh_of, run_once
from support.models import loss_and_gradients
from support.ragged import emulated_all_to_all

from grug import shapes
from grug.config.sections.trainer import ModelConfig
from grug.model import blocks
from grug.model.dispatch import capacity, packing
from grug.model.transformer import Batch, Transformer

pytestmark = pytest.mark.slow

PLAIN = ModelConfig(
    layers=2, hidden=24, heads=4, kv_heads=2, head_dim=8, vocab=40, expert_hidden=20, capacity_factor=None
)
FULL = replace(PLAIN, qk_norm="per_head", expert_latent=12, shared_experts=2, rope_theta=50.0, norm_epsilon=1e-2)
UNNORMALIZED = replace(PLAIN, qk_norm="full", renormalize_top_k=False, top_k=3, remat=False, capacity_factor=8.0)


@pytest.fixture(autouse=True)
def shard_small_weights(monkeypatch):
    monkeypatch.setattr(shapes, "MIN_SHARDED_ELEMENTS", 100)


def inputs(model):
    """Weights far from their initial values, a bias that skews the router, and padding at both ends of rows."""
    random = np.random.default_rng(0)
    params = {
        name: random.normal(weight.std is None, 0.3, weight.shape).astype(np.float32)
        for name, weight in shapes.weights(model).items()
    }
    bias = np.zeros((model.layers, model.experts), np.float32)
    bias[0, 5] = 1
    tokens, targets = random.integers(model.vocab, size=(2, 8, 10), dtype=np.int32)
    mask = np.ones((8, 10), bool)
    mask[1, 6:] = mask[4, :3] = mask[7] = False
    return params, bias, Batch(tokens, targets, mask)


def dense_logits(model, params, bias, tokens, mask):
    """Every expert on every token, with rotary positions as complex numbers."""

    def norm(x, gain):
        return gain * x / jnp.sqrt((x**2).mean(-1, keepdims=True) + model.norm_epsilon)

    def turn(x):
        half = model.head_dim // 2
        angles = np.arange(length)[:, None, None] / model.rope_theta ** (np.arange(half) / half)
        turned = (x[..., :half] + 1j * x[..., half:]) * np.exp(1j * angles)
        return jnp.concatenate([turned.real, turned.imag], -1)

    def experts(x, gate, up, down):
        gated = jnp.einsum("bsd,edf->bsef", x, gate)
        return jnp.einsum("bsef,efd->bsed", gated * jax.nn.sigmoid(gated) * jnp.einsum("bsd,edf->bsef", x, up), down)

    rows, length = tokens.shape
    x, imbalance = params["embedding"][tokens], 0
    for index in range(model.layers):
        w = {name: value[index] for name, value in params.items()}
        h = norm(x, w["attention_norm"])
        q, k, v = h @ w["query"], h @ w["key"], h @ w["value"]
        if model.qk_norm == "full":
            q, k = norm(q, w["query_norm"]), norm(k, w["key_norm"])
        q, k, v = (part.reshape(rows, length, -1, model.head_dim) for part in (q, k, v))
        if model.qk_norm == "per_head":
            q, k = norm(q, w["query_norm"]), norm(k, w["key_norm"])
        mixed = jax.nn.dot_product_attention(turn(q), turn(k), v, mask=mask[:, None, None, :], is_causal=True)
        x += mixed.reshape(rows, length, -1) @ w["attention_out"]

        h = norm(x, w["moe_norm"])
        probabilities = jax.nn.softmax(h @ w["router"])
        scores = probabilities + bias[index]
        chosen = (scores[..., None, :] > scores[..., :, None]).sum(-1) < model.top_k
        gates = probabilities * chosen
        if model.renormalize_top_k:
            gates /= gates.sum(-1, keepdims=True)
        latent = h @ w["latent_in"] if model.expert_latent else h
        y = (gates[..., None] * experts(latent, w["expert_gate"], w["expert_up"], w["expert_down"])).sum(2)
        x += y @ w["latent_out"] if model.expert_latent else y
        for start in range(0, model.shared_experts * model.expert_hidden, model.expert_hidden):
            own = slice(start, start + model.expert_hidden)
            one = w["shared_gate"][None, :, own], w["shared_up"][None, :, own], w["shared_down"][None, own]
            x += experts(h, *one)[:, :, 0]
        share, mean = (each.mean((0, 1), where=mask[..., None]) for each in (chosen / model.top_k, probabilities))
        imbalance += model.experts * (share @ mean) / model.layers
    return norm(x, params["final_norm"]) @ params["unembedding"], imbalance


@cache
def dense_loss_and_gradients(model):
    def objective(params, bias, batch):
        logits, imbalance = dense_logits(model, params, bias, batch.tokens, batch.mask)
        picked = jnp.take_along_axis(jax.nn.log_softmax(logits), batch.targets[..., None], -1)[..., 0]
        return imbalance - picked.mean(where=batch.mask)

    return run_once(jax.value_and_grad(objective), *inputs(model))


def assert_matches_dense(model, mesh, dtype=jnp.float32, tolerance=1e-4):
    def objective(*arguments):
        loss, routing = Transformer(model, mesh, dtype).loss(*arguments)
        return loss.cross_entropy + routing.imbalance, routing

    (loss, routing), grads = run_once(jax.value_and_grad(objective, has_aux=True), *inputs(model))
    expected_loss, expected = dense_loss_and_gradients(model)
    assert routing.dropped == 0
    assert loss == pytest.approx(expected_loss, rel=tolerance / 10)
    for name, grad in expected.items():
        assert grads[name].dtype == np.float32
        assert np.linalg.norm(grads[name] - grad) < tolerance * np.linalg.norm(grad), name


@pytest.mark.parametrize("groups", [1, 2, 4])
def test_loss_and_gradients_equal_the_dense_model_at_every_ep_size(groups):
    assert_matches_dense(FULL, mesh_of(data=4 // groups, expert=groups))


def test_ample_capacity_equals_the_dense_model_with_the_mesh_axes_swapped():
    assert_matches_dense(UNNORMALIZED, mesh_of(expert=2, data=2))


@pytest.mark.parametrize("dispatch", ["capacity", "rounds", "ragged"])
def test_an_expert_group_with_only_padding_changes_no_loss_gradient_or_load(dispatch, monkeypatch):
    monkeypatch.setattr(jax.lax, "ragged_all_to_all", emulated_all_to_all)
    # Every slot has room, and they are packed, as on a CPU at a real size.
    monkeypatch.setattr(packing, "SMALLEST_TILE", 1)
    model = replace(FULL, capacity_factor=4.0) if dispatch == "capacity" else replace(FULL, dropless_dispatch=dispatch)
    params, bias, batch = inputs(model)
    padded = Batch(*(np.pad(each, [(0, 12), (0, 0)]) for each in batch))

    def objective(*arguments):
        loss, routing = Transformer(model, mesh_of(data=2, expert=2)).loss(*arguments)
        return loss.cross_entropy + routing.imbalance, routing

    (loss, routing), grads = run_once(jax.value_and_grad(objective, has_aux=True), params, bias, padded)
    expected_loss, expected = dense_loss_and_gradients(FULL)
    assert loss == pytest.approx(expected_loss, rel=1e-5)
    for name, grad in expected.items():
        assert np.linalg.norm(grads[name] - grad) < 1e-4 * np.linalg.norm(grad), name
    assert routing.dropped == 0
    # The bias sends every real token of the first layer to this expert, as one of its two.
    assert routing.load[0, 5] == 0.5


def test_skipping_empty_slots_changes_no_loss_gradient_or_drop(monkeypatch):
    # The skewed router leaves some experts under an even share, and fills every tile of another.
    model, packed = replace(PLAIN, capacity_factor=2.0), mock.Mock(wraps=packing.packed_swiglu)
    monkeypatch.setattr(capacity, "packed_swiglu", packed)
    results = []
    for smallest in (packing.SMALLEST_TILE, 1):
        assert not packed.called
        monkeypatch.setattr(packing, "SMALLEST_TILE", smallest)
        results.append(loss_and_gradients(Transformer(model, mesh_of(data=2, expert=2)), *inputs(model)))
    assert packed.called and results[0][0][1].dropped > 0
    jax.tree.map(partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-6), *results)


def test_attention_and_logits_in_pieces_equal_the_dense_model(monkeypatch):
    monkeypatch.setattr(blocks, "MAX_SCRATCH_ELEMENTS", 600)
    assert_matches_dense(UNNORMALIZED, mesh_of(data=2))


def test_bfloat16_gives_float32_gradients_near_the_dense_model():
    # With every expert chosen, rounding cannot change a route.
    model = replace(PLAIN, layers=1, experts=6, top_k=6, capacity_factor=1.0)
    assert_matches_dense(model, mesh_of(data=2, expert=2), jnp.bfloat16, tolerance=0.1)


def test_the_same_weights_give_the_same_logits_inside_a_longer_sequence():
    params, bias, batch = inputs(PLAIN)
    tokens, mask = np.tile(batch.tokens, 3), np.ones((8, 30), bool)
    logits, _ = run_once(Transformer(PLAIN, mesh_of(expert=4)).logits, params, bias, tokens, mask)
    expected, _ = run_once(partial(dense_logits, PLAIN), params, bias, batch.tokens, mask[:, :10])
    np.testing.assert_allclose(logits[:, :10], expected, atol=1e-4)


def test_evaluation_with_a_skewed_router_reports_the_dropped_share():
    model = replace(PLAIN, capacity_factor=1.0)
    params, bias, batch = inputs(model)
    bias[:, :2] = 5
    _, routing = run_once(
        Transformer(model, mesh_of(expert=4)).logits, params, bias, batch.tokens, np.ones_like(batch.mask)
    )
    # Two of eight experts get every token, and have room for a quarter of them.
    assert routing.dropped == 0.75
    assert routing.load.tolist() == [[0.5, 0.5, 0, 0, 0, 0, 0, 0]] * 2
