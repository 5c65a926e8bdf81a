"""The config.json of a model of the built-in trainer."""

from collections.abc import Iterator, Mapping
from typing import Any

from grug.config.sections.trainer import ModelConfig
from grug.pretrained.families import FAMILIES, SIZES


def model_type_of(model: ModelConfig) -> str:
    return next(name for name, family in FAMILIES.items() if family.qk_norm == model.qk_norm)


def inexpressible(model: ModelConfig) -> Iterator[str]:
    """The settings that no family of transformers has."""
    if model.shared_experts:
        yield f"trainer.model.shared_experts={model.shared_experts}: none has experts that every token visits"
    if model.expert_latent is not None:
        yield f"trainer.model.expert_latent={model.expert_latent}: none has experts in a latent"
    if model.qk_norm == "none" and not model.renormalize_top_k:
        yield "trainer.model.renormalize_top_k=false: Mixtral, the one with qk_norm=none, always renormalises"
    if model.qk_norm == "full" and model.heads * model.head_dim != model.hidden:
        yield f"trainer.model.head_dim={model.head_dim}: in OLMoE, the one with qk_norm=full, it is hidden / heads"


def model_config(model: ModelConfig, dtype: str, positions: int, token_ids: Mapping[str, Any]) -> dict[str, Any]:
    """It has the spellings of transformers 4 and of 5, and leaves nothing that matters to a release's defaults."""
    model_type = model_type_of(model)
    family = FAMILIES[model_type]
    attention = {"attention_bias": False, "norm_topk_prob": model.renormalize_top_k}
    own: dict[str, dict[str, Any]] = {
        "mixtral": {"sliding_window": None, "router_jitter_noise": 0.0},
        "qwen3_moe": attention | {"use_sliding_window": False, "decoder_sparse_step": 1, "mlp_only_layers": []},
        "olmoe": attention | {"clip_qkv": None},
    }
    return {
        "architectures": [family.architecture],
        "model_type": model_type,
        **{key: getattr(model, setting) for setting, key in SIZES.items()},
        "num_key_value_heads": model.kv_heads,
        "head_dim": model.head_dim,
        family.experts: model.experts,
        family.expert_hidden: model.expert_hidden,
        "hidden_act": "silu",
        "rms_norm_eps": model.norm_epsilon,
        "rope_theta": model.rope_theta,
        "rope_parameters": {"rope_type": "default", "rope_theta": model.rope_theta},
        "max_position_embeddings": positions,
        "router_aux_loss_coef": model.balance_loss,
        "tie_word_embeddings": False,
        **own[model_type],
        **token_ids,
        "dtype": dtype,
        "torch_dtype": dtype,
    }
