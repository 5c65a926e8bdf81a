"""Each kernel against the plain one. Splash runs in Pallas's interpreter. cuDNN has none, so XLA takes its calls."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AbstractMesh
from support.meshes import mesh_of, run_once
from support.models import loss_and_gradients

import grug
from grug.config.sections.trainer import ModelConfig
from grug.model import blocks
from grug.model.kernels import cudnn, plain, splash
from grug.model.transformer import Batch, Transformer
from grug.shapes import attention_kernel, weights
from grug.train.step import Training

MODEL = ModelConfig(1, 16, 4, 2, 128, vocab=40, experts=2, top_k=2, expert_hidden=8, remat=True)
END = 7


@pytest.fixture
def interpreted(monkeypatch):
    from jax.experimental.pallas.ops.tpu import splash_attention

    make = partial(splash_attention.make_splash_mha_single_device, interpret=True)
    monkeypatch.setattr(splash_attention, "make_splash_mha_single_device", make)


def inputs(rows, sequence):
    random = np.random.default_rng(0)
    params = {name: random.normal(w.std is None, 0.2, w.shape).astype("f4") for name, w in weights(MODEL).items()}
    tokens, targets = random.integers(MODEL.vocab, size=(2, rows, sequence), dtype=np.int32)
    mask = np.ones((rows, sequence), bool)
    mask[0, sequence - 5 :] = False
    return params, np.zeros((1, 2), np.float32), Batch(tokens, targets, mask)


@pytest.mark.slow
def test_a_document_gets_the_logits_that_it_has_alone():
    params, bias, _ = inputs(1, 8)
    first, second = [1, 2, 3, END], [4, 5, 6, END, END]
    tokens = np.array([[*first, *second], [*second, *first]], np.int32)

    def logits(end_token):
        model = Transformer(MODEL, mesh_of(data=1), end_token=end_token)
        return run_once(model.logits, params, bias, tokens, np.ones_like(tokens, bool))[0]

    apart, across = logits(END), logits(None)
    np.testing.assert_allclose(apart[0, 4:8], across[1, :4], atol=1e-4)
    np.testing.assert_allclose(apart[1, 5:], across[0, :4], atol=1e-4)
    assert abs(across[0, 4:8] - across[1, :4]).max() > 0.01


@pytest.mark.slow
@pytest.mark.both_ends
def test_a_model_with_splash_has_the_loss_and_gradients_of_the_plain_one(interpreted, monkeypatch):
    monkeypatch.setattr(splash, "BLOCK", 128)
    # The kernel changes how gradients are summed over devices, so both axes are wide and weights are sharded.
    monkeypatch.setattr("grug.shapes.MIN_SHARDED_ELEMENTS", 1000)
    model = Transformer(replace(MODEL, capacity_factor=None), mesh_of(data=2, expert=2), end_token=END)
    ours, theirs = (loss_and_gradients(replace(model, kernel=each), *inputs(4, 256)) for each in ("splash", "plain"))
    jax.tree.map(partial(np.testing.assert_allclose, rtol=1e-3, atol=1e-6), ours, theirs)


@pytest.mark.slow
@pytest.mark.parametrize("with_documents", [False, True])
def test_each_way_of_computing_attention_agrees_with_a_dense_mask(with_documents, interpreted, monkeypatch):
    random = np.random.default_rng(0)
    queries, grad, keys, values = (random.normal(size=(2, 256, n, 128)).astype("f4") for n in (4, 4, 2, 2))
    documents = np.cumsum(random.random((2, 256)) < 0.02, axis=1, dtype=np.int32) if with_documents else None
    same = (documents[:, None, :, None] == documents[:, None, None, :]) if with_documents else None

    def outcome(attend):
        def both(*inputs):
            result, pull_back = jax.vjp(attend, *inputs)
            return result, pull_back(grad)

        return run_once(both, queries, keys, values)

    expected = outcome(partial(jax.nn.dot_product_attention, mask=same, is_causal=True))
    monkeypatch.setattr(cudnn, "_fused", jax.nn.dot_product_attention)
    found = [outcome(partial(cudnn.attend, documents=documents))]
    monkeypatch.setattr(cudnn, "MASKED_QUERIES", 200)
    monkeypatch.setattr(blocks, "MAX_SCRATCH_ELEMENTS", 50_000)
    found.append(outcome(partial(cudnn.attend, documents=documents)))
    found.append(outcome(partial(plain.attend, documents=documents, mask=np.ones((2, 256), bool))))
    if not with_documents:
        found.append(outcome(partial(splash.attend, documents=None)))
    for each in found:
        jax.tree.map(partial(np.testing.assert_allclose, atol=1e-4), each, expected)


@pytest.mark.slow
def test_plain_attentions_memory_does_not_grow_with_the_square_of_the_sequence():
    def scratch(sequence):
        def total(queries, keys):
            return plain.attend(queries, keys, keys, None, jnp.ones((1, sequence), bool)).sum()

        arrays = (jax.ShapeDtypeStruct((1, sequence, heads, 8), "f4") for heads in (4, 1))
        return jax.jit(jax.grad(total, (0, 1))).lower(*arrays).compile().memory_analysis().temp_size_in_bytes

    assert scratch(2**16) < 2 * scratch(2**15)


@pytest.mark.slow
@pytest.mark.both_ends
@pytest.mark.usefixtures("absent_cudnn")
@pytest.mark.parametrize(
    ("accelerator", "platform", "call"), [("h100", "cuda", "cudnn$fmha"), ("v5p", "tpu", "tpu_custom_call")]
)
def test_an_accelerators_step_calls_its_kernel_and_has_no_array_of_the_sequence_squared(accelerator, platform, call):
    model = "trainer.model={layers: 1, attend_across_documents: false}"
    resolved = grug.load(
        "olmoe-1b-7b", [f"cluster.accelerator={accelerator}", model, "trainer.data.sequence=12288"], shell={}
    )
    training = Training(resolved.config, AbstractMesh(tuple(resolved.mesh.values()), tuple(resolved.mesh)))
    text = training.step.trace(*training.abstract_inputs()).lower(lowering_platforms=(platform,)).as_text()
    assert call in text and "12288x12288" not in text and "CustomSPMDPartitioning" not in text


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ([], "splash"),
        (["trainer.model.head_dim=64"], "plain"),
        (["trainer.model.attention=plain"], "plain"),
        (["cluster.accelerator=h100", "trainer.model.head_dim=64"], "cudnn"),
        (["cluster.accelerator=h100", "trainer.model.head_dim=256"], "plain"),
        (["cluster.accelerator=h100", "trainer.model.compute_dtype=float32"], "plain"),
        (["cluster.accelerator=h100", "trainer.data.sequence=1000"], "plain"),
    ],
)
def test_the_kernel_follows_the_accelerator_and_the_shapes(words, expected):
    assert attention_kernel(grug.load("olmoe-1b-7b", words, shell={}).config)[0] == expected
