"""Each preset, shrunk, against its family in `transformers`. `scripts/test-optional transformers` runs these."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from support.meshes import mesh_of, run_once

from grug.config.loading import load
from grug.model.transformer import Transformer
from grug.shapes import weights

pytestmark = pytest.mark.slow

REASON = "optional: run scripts/test-optional transformers"
torch = pytest.importorskip("torch", reason=REASON)
transformers = pytest.importorskip("transformers", reason=REASON)
samples = pytest.importorskip("support.write_sample", reason=REASON)

TOLERANCE = 2e-5
TOKENS = np.random.default_rng(0).integers(0, 256, (4, 24))
SMALL = {"layers": 2, "hidden": 64, "heads": 4, "vocab": 256, "experts": 8, "expert_hidden": 48}
THEIR_SMALL = {"num_hidden_layers": 2, "hidden_size": 64, "num_attention_heads": 4, "vocab_size": 256}


def published(theta, epsilon, **rest):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": theta}, "rms_norm_eps": epsilon, **rest}


# Our side gives only sizes, so every other setting is the preset's. Their side has the published values.
FAMILIES = {
    "mixtral-8x7b": (
        "mixtral",
        {"kv_heads": 2, "head_dim": 16, "top_k": 2},
        published(1e6, 1e-5, num_local_experts=8, intermediate_size=48),
    ),
    "qwen3-30b-a3b": (
        "qwen3_moe",
        {"kv_heads": 2, "head_dim": 32, "top_k": 3},
        published(1e6, 1e-6, num_experts=8, moe_intermediate_size=48, head_dim=32, norm_topk_prob=True),
    ),
    "olmoe-1b-7b": (
        "olmoe",
        {"kv_heads": 4, "head_dim": 16, "top_k": 3},
        published(1e4, 1e-5, num_experts=8, intermediate_size=48, norm_topk_prob=False, eos_token_id=None),
    ),
}


@cache
def theirs(preset):
    """Random weights under our names, and the logits that `transformers` gets from them."""
    family, sizes, settings = FAMILIES[preset]
    shared = {"num_key_value_heads": sizes["kv_heads"], "num_experts_per_tok": sizes["top_k"]}
    config = transformers.AutoConfig.for_model(family, **THEIR_SMALL, **shared, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager").eval()
    samples.randomize(model)
    with torch.no_grad():
        logits = model(torch.from_numpy(TOKENS)).logits.numpy()
    return renamed({name: value.numpy() for name, value in model.state_dict().items()}), logits


def renamed(state):
    def stacked(name):
        layers = np.stack([state.pop(f"model.layers.{layer}.{name}") for layer in range(SMALL["layers"])])
        return layers if layers.ndim == 2 else layers.swapaxes(-1, -2)

    gate, up = np.split(stacked("mlp.experts.gate_up_proj"), 2, axis=-1)
    params = {
        "embedding": state.pop("model.embed_tokens.weight"),
        "attention_norm": stacked("input_layernorm.weight"),
        "query": stacked("self_attn.q_proj.weight"),
        "key": stacked("self_attn.k_proj.weight"),
        "value": stacked("self_attn.v_proj.weight"),
        "attention_out": stacked("self_attn.o_proj.weight"),
        "moe_norm": stacked("post_attention_layernorm.weight"),
        "router": stacked("mlp.gate.weight"),
        "expert_gate": gate,
        "expert_up": up,
        "expert_down": stacked("mlp.experts.down_proj"),
        "final_norm": state.pop("model.norm.weight"),
        "unembedding": state.pop("lm_head.weight").T,
    }
    if "model.layers.0.self_attn.q_norm.weight" in state:
        params |= {"query_norm": stacked("self_attn.q_norm.weight"), "key_norm": stacked("self_attn.k_norm.weight")}
    assert not state
    return params


def shrunk(preset):
    return replace(load(preset).config.trainer.model, **SMALL, **FAMILIES[preset][1], capacity_factor=None)


def largest_error(preset, model, mesh):
    params, expected = theirs(preset)
    params = {name: params[name] for name in weights(model)}
    bias, mask = np.zeros((model.layers, model.experts), np.float32), np.ones(TOKENS.shape, bool)
    logits, _ = run_once(Transformer(model, mesh).logits, params, bias, TOKENS, mask)
    return np.abs(logits - expected).max()


@pytest.mark.parametrize("mesh", [{"data": 2}, {"data": 2, "expert": 2}], ids=["whole", "expert-parallel"])
@pytest.mark.parametrize("preset", FAMILIES)
def test_logits_equal_those_of_transformers(preset, mesh):
    model = shrunk(preset)
    assert {name: w.shape for name, w in weights(model).items()} == {n: v.shape for n, v in theirs(preset)[0].items()}
    assert largest_error(preset, model, mesh_of(**mesh)) < TOLERANCE


@pytest.mark.parametrize(
    ("preset", "wrong"),
    [
        ("mixtral-8x7b", {"rope_theta": 1e4}),
        ("mixtral-8x7b", {"renormalize_top_k": False}),
        ("qwen3-30b-a3b", {"norm_epsilon": 1e-5}),
        ("qwen3-30b-a3b", {"qk_norm": "none"}),
        ("olmoe-1b-7b", {"renormalize_top_k": True}),
    ],
    ids=str,
)
def test_one_wrong_setting_breaks_the_match(preset, wrong):
    assert largest_error(preset, replace(shrunk(preset), **wrong), mesh_of(data=2)) > 100 * TOLERANCE
