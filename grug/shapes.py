"""One description of each of the model's weights gives its shape, sharding, initialiser and count, without JAX."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import combinations
from typing import Literal

from grug.config.schema import LaunchConfig
from grug.config.sections.trainer import EXPERT_AXIS, ModelConfig

# Below this many elements in one layer, the latency of gathering a weight outweighs the memory that sharding saves.
MIN_SHARDED_ELEMENTS = 2**16
# Replicas do not split a shard into parts smaller than this, in a checkpoint or a snapshot.
SMALLEST_SHARE_BYTES = 4 << 20
# Small embeddings and logits make the first prediction near uniform.
EMBEDDING_STD = 0.02
ITEM_BYTES = {"float32": 4, "bfloat16": 2}
KERNEL_TILE = 128
# The most queries for which cuDNN gets a mask at once.
MASKED_QUERIES = 4096

Kernel = Literal["plain", "cudnn", "splash"]


@dataclass(frozen=True)
class Weight:
    """Describes one trained array. It is float32, and its axes are (layers if stacked, experts if routed, *inner)."""

    inner: tuple[int, ...]
    std: float | None = None
    """Of its random initial values. None marks a norm's gain, which starts at 1 and does not decay."""
    layers: int | None = None
    experts: int | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return (*(size for size in (self.layers, self.experts) if size is not None), *self.inner)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def partition(self, mesh: Mapping[str, int]) -> tuple[tuple[str, ...], ...]:
        """The mesh axes that split each axis of `shape`.

        Experts are split over the expert axis. One inner axis is split over as many of the other devices as divide it.
        """
        free = wide_axes(mesh)
        leading: list[tuple[str, ...]] = [] if self.layers is None else [()]
        if self.experts is not None:
            leading.append((EXPERT_AXIS,) if EXPERT_AXIS in free else ())
            free = tuple(axis for axis in free if axis != EXPERT_AXIS)
        inner: list[tuple[str, ...]] = [()] * len(self.inner)
        if self.size // (self.layers or 1) >= MIN_SHARDED_ELEMENTS:
            splits = [
                (ways, position, axes)
                for count in range(len(free) + 1)
                for axes in combinations(free, count)
                for position, size in enumerate(self.inner)
                if size % (ways := math.prod(mesh[axis] for axis in axes)) == 0
            ]
            _, position, axes = max(splits, key=lambda split: split[0])
            inner[position] = axes
        return (*leading, *inner)

    def shard_size(self, mesh: Mapping[str, int]) -> int:
        return self.size // math.prod(mesh[axis] for axes in self.partition(mesh) for axis in axes)


@dataclass(frozen=True)
class StateBytes:
    """The built-in trainer's sizes, wherever they live. All but `checkpoint` are for one device."""

    checkpoint: int
    """The whole state, once."""
    weights: int
    optimizer: int
    activations: int
    """The layer inputs that are kept for the backward pass."""
    snapshot: int
    """For one process: its share of each large weight, and all that it holds of each small one."""


def wide_axes(mesh: Mapping[str, int]) -> tuple[str, ...]:
    """The axes of more than one device. A collective over an axis of size 1 would only make a needless copy."""
    return tuple(axis for axis, size in mesh.items() if size > 1)


def weights(model: ModelConfig) -> dict[str, Weight]:
    """Every trained array by name. Matrices are (inputs, outputs)."""
    hidden, width = model.hidden, model.expert_hidden
    queries, keys = model.heads * model.head_dim, model.kv_heads * model.head_dim
    latent = model.expert_latent or hidden
    # Each layer adds to the residual stream twice; this keeps the stream's scale independent of depth.
    residual = (2 * model.layers) ** -0.5

    def gain(size: int) -> Weight:
        return Weight((size,), layers=model.layers)

    def matrix(inputs: int, outputs: int, scale: float = 1.0, experts: int | None = None) -> Weight:
        return Weight((inputs, outputs), scale * inputs**-0.5, model.layers, experts)

    described = {
        "embedding": Weight((model.vocab, hidden), EMBEDDING_STD),
        "attention_norm": gain(hidden),
        "query": matrix(hidden, queries),
        "key": matrix(hidden, keys),
        "value": matrix(hidden, keys),
        "attention_out": matrix(queries, hidden, residual),
        "moe_norm": gain(hidden),
        # Small router weights give the chosen experts nearly equal shares at first.
        "router": matrix(hidden, model.experts, 0.1),
        "expert_gate": matrix(latent, width, experts=model.experts),
        "expert_up": matrix(latent, width, experts=model.experts),
        "expert_down": matrix(width, latent, residual, model.experts),
        "final_norm": Weight((hidden,)),
        "unembedding": Weight((hidden, model.vocab), min(EMBEDDING_STD, hidden**-0.5)),
    }
    if model.qk_norm != "none":
        per_head = model.qk_norm == "per_head"
        described["query_norm"] = gain(model.head_dim if per_head else queries)
        described["key_norm"] = gain(model.head_dim if per_head else keys)
    if model.expert_latent is not None:
        described["latent_in"] = matrix(hidden, latent)
        described["latent_out"] = matrix(latent, hidden)
    if model.shared_experts:
        # The sum of several SwiGLU experts is one SwiGLU of their total width.
        shared = model.shared_experts * width
        described["shared_gate"] = matrix(hidden, shared)
        described["shared_up"] = matrix(hidden, shared)
        described["shared_down"] = matrix(shared, hidden, residual)
    return described


def parameter_counts(model: ModelConfig) -> tuple[int, int]:
    """All parameters, and those outside the experts that a token skips. Both counts include both embeddings."""
    described = weights(model).values()
    total = sum(weight.size for weight in described)
    routed = sum(weight.size for weight in described if weight.experts is not None)
    return total, total - routed + routed // model.experts * model.top_k


def flops_per_token(model: ModelConfig, sequence: int) -> int:
    """Of the forward and backward pass, counted as in the PaLM paper: no recomputation, and attention not halved."""
    multiplied = parameter_counts(model)[1] - model.vocab * model.hidden
    return 6 * multiplied + 12 * model.layers * model.heads * model.head_dim * sequence


def attention_kernel(config: LaunchConfig) -> tuple[Kernel, str | None]:
    """The kernel for the config's accelerator and, if the shapes rule out its fused one, what that needs."""
    model, platform = config.trainer.model, config.cluster.profile.platform
    if platform == "cpu" or model.attention == "plain":
        return "plain", None
    if config.trainer.data.sequence % KERNEL_TILE:
        return "plain", f"a sequence that is a multiple of {KERNEL_TILE}"
    if platform == "tpu":
        return (
            ("plain", f"a head_dim that is a multiple of {KERNEL_TILE}")
            if model.head_dim % KERNEL_TILE
            else ("splash", None)
        )
    if compute_dtype_name(config) != "bfloat16":
        return "plain", "bfloat16"
    if model.head_dim % 8 or model.head_dim > 128:
        return "plain", "a head_dim that is a multiple of 8, up to 128"
    return "cudnn", None


def compute_dtype_name(config: LaunchConfig) -> str:
    """It follows the config and not this machine, so that a laptop compiles the step that the cluster runs."""
    name = config.trainer.model.compute_dtype
    if name == "auto":
        return "float32" if config.cluster.profile.platform == "cpu" else "bfloat16"
    return name


def state_bytes(config: LaunchConfig, mesh: Mapping[str, int]) -> StateBytes:
    """`mesh` has its -1 worked out."""
    model, data = config.trainer.model, config.trainer.data
    described = weights(model).values()
    own = 4 * sum(weight.shard_size(mesh) for weight in described)
    tokens = data.rows_at_once(math.prod(mesh.values())) * data.sequence

    def in_snapshot(weight: Weight) -> int:
        if (shard := 4 * weight.shard_size(mesh)) > SMALLEST_SHARE_BYTES:
            return 4 * weight.size // config.cluster.world_size
        return min(shard * config.cluster.devices_per_rank, 4 * weight.size)

    return StateBytes(
        # The weights and two moments, the router's bias, and the count of updates.
        checkpoint=4 * (3 * sum(weight.size for weight in described) + model.layers * model.experts + 1),
        weights=own,
        optimizer=2 * own,
        snapshot=3 * sum(map(in_snapshot, described)),
        activations=model.layers * tokens * model.hidden * ITEM_BYTES[compute_dtype_name(config)],
    )
