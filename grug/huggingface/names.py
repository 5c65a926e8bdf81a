"""What Hugging Face calls each of the built-in trainer's weights."""

_LAYER = "model.layers.{layer}."
_SHARED = {
    "embedding": "model.embed_tokens.weight",
    "attention_norm": _LAYER + "input_layernorm.weight",
    "query": _LAYER + "self_attn.q_proj.weight",
    "key": _LAYER + "self_attn.k_proj.weight",
    "value": _LAYER + "self_attn.v_proj.weight",
    "attention_out": _LAYER + "self_attn.o_proj.weight",
    "query_norm": _LAYER + "self_attn.q_norm.weight",
    "key_norm": _LAYER + "self_attn.k_norm.weight",
    "moe_norm": _LAYER + "post_attention_layernorm.weight",
    "final_norm": "model.norm.weight",
    "unembedding": "lm_head.weight",
}
_EXPERTS = ("expert_gate", "expert_up", "expert_down")
MIXTRAL_BLOCK = "block_sparse_moe"
MIXTRAL_PROJECTIONS = ("w1", "w3", "w2")
BLOCK = "mlp"
PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
# transformers 5 can save a layer's experts as one tensor, in which each has its gate's rows and then its up's.
FUSED = ("gate_up_proj", "gate_up_proj", "down_proj")


def templates(block: str, projections: tuple[str, ...]) -> dict[str, str]:
    """For each weight, the name of its tensors, with `{layer}` and `{expert}` to fill in."""
    each = "{}" if projections == FUSED else "{{expert}}.{}.weight"
    experts = (f"{_LAYER}{block}.experts.{each.format(projection)}" for projection in projections)
    return _SHARED | {"router": f"{_LAYER}{block}.gate.weight"} | dict(zip(_EXPERTS, experts, strict=True))


def published_templates(model_type: str) -> dict[str, str]:
    """As the family's published models have them. Every release of transformers reads these."""
    return templates(MIXTRAL_BLOCK, MIXTRAL_PROJECTIONS) if model_type == "mixtral" else templates(BLOCK, PROJECTIONS)


def tensor_name(template: str, index: tuple[int, ...]) -> str:
    """`index` has the layer and the expert, as far as the weight has those axes."""
    return template.format(**dict(zip(("layer", "expert"), index, strict=False)))


def is_transposed(name: str, inner: tuple[int, ...]) -> bool:
    return len(inner) == 2 and name != "embedding"
