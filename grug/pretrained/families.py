"""What the config.json of a Mixtral, Qwen3-MoE or OLMoE model means, as transformers 4 and 5 spell it."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from grug.errors import ConfigError


@dataclass(frozen=True)
class Family:
    """One `model_type` of transformers."""

    architecture: str
    qk_norm: str
    experts: str
    """Its key for the number of experts. transformers 5 takes either spelling."""
    expert_hidden: str
    defaults: Mapping[str, Any]
    """What transformers takes for a key that the file lacks."""


SIZES = {
    "layers": "num_hidden_layers",
    "hidden": "hidden_size",
    "heads": "num_attention_heads",
    "vocab": "vocab_size",
    "top_k": "num_experts_per_tok",
}


def _defaults(layers: int, hidden: int, heads: int, vocab: int, top_k: int, **others: Any) -> dict[str, Any]:
    return dict(zip(SIZES.values(), (layers, hidden, heads, vocab, top_k), strict=True)) | others


FAMILIES = {
    "mixtral": Family(
        "MixtralForCausalLM",
        "none",
        "num_local_experts",
        "intermediate_size",
        _defaults(32, 4096, 32, 32000, 2, num_key_value_heads=8, num_local_experts=8, intermediate_size=14336)
        | {"rope_theta": 1e6, "rms_norm_eps": 1e-5, "router_aux_loss_coef": 0.001},
    ),
    "qwen3_moe": Family(
        "Qwen3MoeForCausalLM",
        "per_head",
        "num_experts",
        "moe_intermediate_size",
        _defaults(24, 2048, 32, 151936, 8, num_key_value_heads=4, num_experts=128, moe_intermediate_size=768)
        | {"rope_theta": 1e4, "rms_norm_eps": 1e-6, "router_aux_loss_coef": 0.001, "sliding_window": 4096},
    ),
    "olmoe": Family(
        "OlmoeForCausalLM",
        "full",
        "num_experts",
        "intermediate_size",
        _defaults(16, 2048, 16, 50304, 8, num_experts=64, intermediate_size=2048)
        | {"rope_theta": 1e4, "rms_norm_eps": 1e-5, "router_aux_loss_coef": 0.01},
    ),
}

# For each key, the values that leave its feature off, and the feature.
_LACKING: dict[str, tuple[tuple[Any, ...], str]] = {
    "tie_word_embeddings": ((False,), "tied embeddings"),
    "attention_bias": ((False,), "biases in attention"),
    "mlp_bias": ((False,), "biases in the experts"),
    "hidden_act": (("silu", "swish"), "an activation other than SiLU"),
    "clip_qkv": ((), "clipped queries, keys and values"),
    "mlp_only_layers": (([],), "dense layers"),
    "decoder_sparse_step": ((1,), "dense layers"),
    "shared_expert_intermediate_size": ((0,), "a gated shared expert"),
    "attention_dropout": ((0,), "dropout in attention"),
    "router_jitter_noise": ((0,), "noise in the router"),
    "partial_rotary_factor": ((1,), "rotary positions on a part of each head"),
    "quantization_config": (({},), "quantised weights"),
    "auto_map": (({},), "code of its own"),
}


@dataclass(frozen=True)
class Described:
    """A model that the built-in trainer computes exactly. Its keys are those under `trainer.model`."""

    architecture: dict[str, Any]
    """The settings that say what the weights mean."""
    training: dict[str, Any]
    """How the model was trained, which a user is free to change."""


def describe(content: Mapping[str, Any], place: str, sequence: int | None) -> Described:
    """Raises ConfigError with every feature that the trainer lacks, for sequences of that length."""
    model_type = content.get("model_type")
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise ConfigError(
            f"{place}: the built-in trainer has no model_type={_shown(model_type)}. Use one of {', '.join(FAMILIES)}."
        )
    family = FAMILIES[model_type]
    given = {**family.defaults, **content}
    for spelling in ("num_local_experts", "num_experts"):
        if spelling in content and family.experts not in content:
            given[family.experts] = content[spelling]
    rope = given.get("rope_scaling") or given.get("rope_parameters") or {}
    if isinstance(rope, Mapping) and rope.get("rope_theta") is not None:
        given["rope_theta"] = rope["rope_theta"]
    problems = [f"{place}: {problem}" for problem in _lacking(given, model_type, sequence)]

    def number(key: str, kind: type, otherwise: int | None = None, least: float = 1e-300) -> Any:
        value: Any = otherwise if given.get(key) is None else given[key]
        if type(value) in (int, kind) and least <= value < 2**63:
            return kind(value)
        noun = "whole number" if kind is int else "number"
        problems.append(f"{place}: {key}={_shown(value)} is not a positive {noun}. Correct the file.")
        return 1

    sizes = {setting: number(key, int) for setting, key in SIZES.items()}
    architecture = sizes | {
        "kv_heads": number("num_key_value_heads", int, sizes["heads"]),
        "head_dim": number("head_dim", int, max(1, sizes["hidden"] // sizes["heads"])),
        "experts": number(family.experts, int),
        "expert_hidden": number(family.expert_hidden, int),
        "expert_latent": None,
        "shared_experts": 0,
        "renormalize_top_k": model_type == "mixtral" or bool(given.get("norm_topk_prob")),
        "qk_norm": family.qk_norm,
        "rope_theta": number("rope_theta", float),
        "norm_epsilon": number("rms_norm_eps", float),
    }
    # None of these families drops a token.
    training = {"capacity_factor": None, "balance_loss": number("router_aux_loss_coef", float, 0, least=0)}
    if problems:
        raise ConfigError(*problems)
    return Described(architecture, training)


def _lacking(given: Mapping[str, Any], model_type: str, sequence: int | None) -> Iterator[str]:
    def lacks(key: str, feature: str, fix: str = "Use a model without it.") -> str:
        return f"{key}={_shown(given[key])} asks for {feature}, which the built-in trainer lacks. {fix}"

    for key, (harmless, feature) in _LACKING.items():
        if given.get(key) is not None and given[key] not in harmless:
            yield lacks(key, feature)
    for key in ("rope_scaling", "rope_parameters"):
        if not _is_plain_rope(given.get(key) or {}):
            yield lacks(key, "scaled or partial rotary positions")
    if (classes := given.get("architectures")) and classes != [FAMILIES[model_type].architecture]:
        yield lacks("architectures", "a head other than a language model's")
    has_window = model_type == "mixtral" or (model_type == "qwen3_moe" and given.get("use_sliding_window"))
    window = given.get("sliding_window") if has_window else None
    if window is not None and sequence is not None and not (type(window) is int and window >= sequence):
        fix = f"It changes nothing if trainer.data.sequence, now {sequence}, is at most as long."
        yield lacks("sliding_window", "a sliding window", fix)


def _is_plain_rope(rope: Any) -> bool:
    return (
        isinstance(rope, Mapping)
        and rope.get("rope_type", rope.get("type", "default")) == "default"
        and rope.get("partial_rotary_factor") in (None, 1)
        # Otherwise it has settings for each kind of layer.
        and not any(isinstance(value, Mapping) for value in rope.values())
    )


def _shown(value: Any) -> str:
    text = json.dumps(value)
    return text if len(text) <= 100 else f"{text[:97]}..."
