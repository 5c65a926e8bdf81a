"""What one device holds during a step of the built-in trainer, worked out from shapes alone.

The numbers of copies are fitted to the CUDA compiler's figures. `scripts/test-optional cuda` holds them to those.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from grug.config.env.profiles import uses_ragged_dispatch
from grug.config.schema import LaunchConfig
from grug.config.sections.trainer import EXPERT_AXIS, ModelConfig
from grug.shapes import ITEM_BYTES, MASKED_QUERIES, attention_kernel, compute_dtype_name, state_bytes, weights

# As in grug.model, which cannot be imported without JAX.
SCRATCH_ELEMENTS = 2**28
ROUND_FACTOR = 1.25
TILES_PER_EXPERT = 4


@dataclass(frozen=True)
class Item:
    """One named part of the estimate."""

    name: str
    bytes: int
    shrink: tuple[str, ...]
    """The changes that would make it smaller."""


def estimate(config: LaunchConfig, mesh: Mapping[str, int]) -> list[Item]:
    """Largest first. Their sum stands for the peak, which comes in the backward pass."""
    model, data, offload = config.trainer.model, config.trainer.data, config.offload
    state, width = state_bytes(config, mesh), ITEM_BYTES[compute_dtype_name(config)]
    devices, groups = math.prod(mesh.values()), mesh.get(EXPERT_AXIS, 1)
    sequences = data.rows_at_once(devices)
    tokens = sequences * data.sequence

    nodes = "a larger cluster.topology" if config.cluster.topology else "more cluster.nodes"
    fewer = f"trainer.data.microbatches={2 * data.microbatches}" if sequences > 1 else "a shorter trainer.data.sequence"
    half = ["trainer.model.compute_dtype=bfloat16"] if width == 4 else []
    wider = ["a larger mesh.expert"] if groups < math.gcd(devices, model.experts) else []
    tighter = ["a lower trainer.model.capacity_factor"] if (model.capacity_factor or 0) > 1 else []

    described = weights(model).values()
    layer = sum(w.size // w.layers // (groups if w.experts else 1) for w in described if w.layers)
    # Dropless dispatch adds up its experts' gradients over the rounds, in a copy of their own.
    layer *= 4 + width * (2 if model.capacity_factor else 4)
    is_tiled = uses_ragged_dispatch(config) and config.cluster.profile.platform == "gpu"
    working = _layer_activations(model, tokens, width, TILES_PER_EXPERT * model.experts // groups if is_tiled else 1)
    # The compiler casts the shards of all layers before the loop over them, unless they come from the host one by one.
    cast = 7 * state.weights // 8 if width == 2 and not offload.master_weights else 0
    layers_kept = 1 if model.remat or offload.activations else model.layers + 1
    remat = ["trainer.model.remat=true"] if layers_kept > 1 else []
    items = [
        Item("weights", 0 if offload.master_weights else state.weights, ("offload.master_weights=true", nodes)),
        Item("optimizer state", 0 if offload.optimizer else state.optimizer, ("offload.optimizer=true", nodes)),
        Item("gradients", state.weights * (2 if data.microbatches > 1 else 1), (nodes,)),
        Item("weights in the compute type", cast, ("offload.master_weights=true", nodes)),
        Item("whole embeddings and their gradients", model.vocab * model.hidden * (3 + width), tuple(half)),
        Item("layer inputs", 0 if offload.activations else state.activations, ("offload.activations=true", fewer)),
    ]
    name = "one layer's activations" if layers_kept == 1 else "every layer's activations"
    activations = Item(name, working * layers_kept, (*remat, fewer, *tighter, *half))
    scores = Item("attention scores", _scores(config, sequences, width), ("a shorter trainer.data.sequence",))
    in_layers = [Item("one whole layer and its gradient", layer, (*wider, *half)), *_largest([activations], [scores])]
    # Logits, their gradient and a part of the unembedding's are gone when the backward pass reaches a layer.
    logit_bytes = _piece(tokens, model.vocab) * (8 + width) + 7 * model.vocab * model.hidden // 2
    logits = Item("logits", logit_bytes, (fewer,) if tokens * model.vocab <= SCRATCH_ELEMENTS else ())
    items += _largest(in_layers, [logits, *([activations] if layers_kept > 1 else [])])
    return sorted((item for item in items if item.bytes), key=lambda item: -item.bytes)


def _largest(*moments: list[Item]) -> list[Item]:
    """Of lists that are never alive together."""
    return max(moments, key=lambda items: sum(item.bytes for item in items))


def _layer_activations(model: ModelConfig, tokens: int, width: int, tiles: int) -> int:
    """What a layer holds in its backward pass. Its experts work on one of `tiles` parts of their rows at a time."""
    slots = min(tokens * model.experts, math.ceil((model.capacity_factor or ROUND_FACTOR) * tokens * model.top_k))
    attention = 2 * (model.heads + model.kv_heads) * model.head_dim
    dense = 4 * model.hidden + attention + 3 * model.shared_experts * model.expert_hidden
    routed = (4.75 + (tiles > 1)) * (model.expert_latent or model.hidden) + 2.3 * model.expert_hidden / tiles
    return round(width * (1.25 * tokens * dense + slots * routed))


def _scores(config: LaunchConfig, sequences: int, width: int) -> int:
    model, length = config.trainer.model, config.trainer.data.sequence
    kernel, _ = attention_kernel(config)
    if kernel == "plain":
        return min(sequences * model.heads * length**2, SCRATCH_ELEMENTS) * (4 + width)
    is_masked = kernel == "cudnn" and not model.attend_across_documents
    return sequences * min(length, MASKED_QUERIES) * length * width if is_masked else 0


def _piece(rows: int, elements_per_row: int) -> int:
    return min(rows, max(1, SCRATCH_ELEMENTS // elements_per_row)) * elements_per_row
