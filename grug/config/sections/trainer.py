"""Settings of the built-in trainer, and the checks that need several of them."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Annotated, Literal

from grug.config.nearest import divisors, either
from grug.config.sections.bounds import KEY, AtLeastZero, Bounds, Count, Positive
from grug.config.sections.data import BYTE_TOKENIZER, BYTE_VOCAB, DataConfig, EvalConfig, Problem, data_problems

DATA_AXIS = "data"
EXPERT_AXIS = "expert"

AboveZero = Annotated[float, Bounds(above=0)]
Share = Annotated[float, Bounds(at_least=0, at_most=1)]


@dataclass(frozen=True)
class ModelConfig:
    """A decoder in which every layer has a mixture of experts."""

    layers: Positive = 2
    """How many layers."""
    hidden: Positive = 128
    """The width of the residual stream."""
    heads: Positive = 4
    """Query heads."""
    kv_heads: Positive = 4
    """Key and value heads. Fewer than `heads` gives grouped-query attention."""
    head_dim: Positive = 32
    """The width of each head."""
    vocab: Positive = 256
    """Rows of the embedding. At least the tokenizer's size."""
    experts: Positive = 8
    """Routed experts in each layer."""
    top_k: Positive = 2
    """Routed experts that each token visits."""
    expert_hidden: Positive = 256
    """The inner width of each expert, routed or shared."""
    expert_latent: Positive | None = None
    """Project tokens to this width for the routed experts, which shrinks the all-to-all. Null keeps `hidden`."""
    shared_experts: Count = 0
    """Experts that every token visits."""
    capacity_factor: AboveZero | None = 1.25
    """The most tokens that a device sends to one expert, as a multiple of an even share. Null drops none."""
    renormalize_top_k: bool = True
    """Scale the weights of a token's chosen experts to sum to 1."""
    qk_norm: Literal["none", "per_head", "full"] = "none"
    """RMSNorm on queries and keys, over each head or over all heads together."""
    rope_theta: AboveZero = 10_000.0
    """The base of the rotary frequencies."""
    norm_epsilon: AboveZero = 1e-5
    """Added to the mean square in every RMSNorm."""
    balance_loss: AtLeastZero = 0.01
    """The weight of the auxiliary loss that evens out the load on experts. 0 turns it off."""
    router_bias_rate: AtLeastZero = 0.0
    """How far each step moves a bias that steers tokens to idle experts, such as 1e-3. 0 leaves it still."""
    compute_dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """The type of activations; weights stay float32. `auto` is bfloat16 on accelerators and float32 on CPU."""
    remat: bool = True
    """Keep only each layer's input, and compute the layer again in the backward pass."""
    dropless_dispatch: Literal["auto", "ragged", "rounds"] = "auto"
    """How tokens travel when `capacity_factor` is null. `auto` is `ragged` where the hardware has it."""
    # Keyword-only, so that the fields of a user's subclass keep their positions.
    _: KW_ONLY
    from_: str | None = field(default=None, metadata={KEY: "from"})
    """A Hugging Face folder, URL or name, whose config.json gives the architecture. In Python it is `from_`."""
    z_loss: AtLeastZero = 0.0
    """The weight of a loss on the squared log-sum-exp of the logits, such as 1e-4. 0 turns it off."""
    router_z_loss: AtLeastZero = 0.0
    """The same for the routers' logits, such as 1e-3."""
    attention: Literal["auto", "plain"] = "auto"
    """`auto` takes the accelerator's fused kernel where the shapes allow. `plain` is ordinary XLA."""
    attend_across_documents: bool = True
    """False stops attention at each end-of-document token."""


@dataclass(frozen=True)
class OptimizerConfig:
    """AdamW. The schedule does not depend on `run.steps`, so a finished run can be extended."""

    learning_rate: AboveZero = 3e-3
    """The peak learning rate."""
    warmup_steps: Count = 10
    """The rate rises linearly until this step."""
    decay_until_step: Positive | None = None
    """The rate falls until this step. Null holds the peak."""
    final_rate_share: Share = 0.1
    """The rate after the decay, as a share of the peak."""
    beta1: Share = 0.9
    """The decay of Adam's first moment."""
    beta2: Share = 0.95
    """The decay of Adam's second moment."""
    weight_decay: AtLeastZero = 0.1
    """Decoupled weight decay, on everything but the norms."""
    clip_norm: AboveZero | None = 1.0
    """Scale gradients down to this global norm. Null does not clip."""
    _: KW_ONLY
    decay_from_step: Count | None = None
    """The rate holds its peak until this step, and then falls. Null begins the decay when the warm-up ends."""
    decay_shape: Literal["cosine", "linear"] = "cosine"
    """The curve of the decay."""


@dataclass(frozen=True)
class TrainerConfig:
    """The built-in trainer. It is neither checked nor used with `run.command`."""

    model: ModelConfig = field(default_factory=ModelConfig)
    data: DataConfig = field(default_factory=DataConfig)
    optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)
    eval: EvalConfig = field(default_factory=EvalConfig, kw_only=True)

    def problems(self, mesh: Mapping[str, int]) -> list[Problem]:
        """What is wrong with these settings on a mesh of these sizes, as (dotted key at fault, message)."""
        return [
            *_mesh_problems(self, mesh),
            *_model_problems(self),
            *data_problems(self.data, self.eval, self.model.vocab),
            *_optimizer_problems(self.optimizer),
        ]


def _mesh_problems(trainer: TrainerConfig, mesh: Mapping[str, int]) -> Iterator[Problem]:
    for axis in mesh:
        if axis not in (DATA_AXIS, EXPERT_AXIS):
            yield (
                f"mesh.{axis}",
                f"mesh.{axis} is not an axis of the built-in trainer, which has {DATA_AXIS} and {EXPERT_AXIS}. "
                "Remove it, or run your own trainer with -- COMMAND.",
            )
    devices = math.prod(mesh.values())
    experts, groups = trainer.model.experts, mesh.get(EXPERT_AXIS, 1)
    if experts % groups:
        yield (
            "mesh.expert",
            f"mesh.expert={groups} does not divide trainer.model.experts={experts}. "
            f"With {devices} devices, use {either(divisors(math.gcd(devices, experts)))}.",
        )


def _model_problems(trainer: TrainerConfig) -> Iterator[Problem]:
    model = trainer.model
    if model.heads % model.kv_heads:
        yield (
            "trainer.model.kv_heads",
            f"trainer.model.kv_heads={model.kv_heads} does not divide trainer.model.heads={model.heads}. "
            f"Use {either(divisors(model.heads))}.",
        )
    if model.head_dim % 2:
        yield (
            "trainer.model.head_dim",
            f"trainer.model.head_dim={model.head_dim} is odd, and rotary positions turn pairs. "
            f"Use an even width, such as {model.head_dim + 1}.",
        )
    if model.top_k > model.experts:
        yield (
            "trainer.model.top_k",
            f"trainer.model.top_k={model.top_k} is more than trainer.model.experts={model.experts}. "
            f"Use at most {model.experts}.",
        )
    if trainer.data.tokenizer == BYTE_TOKENIZER and model.vocab < BYTE_VOCAB:
        yield (
            "trainer.model.vocab",
            f"trainer.model.vocab={model.vocab} is too small for the byte tokenizer. Use at least {BYTE_VOCAB}.",
        )


def _optimizer_problems(optimizer: OptimizerConfig) -> Iterator[Problem]:
    first, last = optimizer.decay_from_step, optimizer.decay_until_step
    if first is not None and (last is None or first < optimizer.warmup_steps):
        fix = f"Use trainer.optimizer.warmup_steps={optimizer.warmup_steps} or later."
        cause = "has no end. Set trainer.optimizer.decay_until_step." if last is None else f"is in the warm-up. {fix}"
        yield "trainer.optimizer.decay_from_step", f"The decay from trainer.optimizer.decay_from_step={first} {cause}"
    name, first = ("warmup_steps", optimizer.warmup_steps) if first is None else ("decay_from_step", first)
    if last is not None and last <= first:
        yield (
            "trainer.optimizer.decay_until_step",
            f"trainer.optimizer.decay_until_step={last} leaves no step to decay in. "
            f"Use a step after trainer.optimizer.{name}={first}, or null.",
        )
    for name, beta in (("beta1", optimizer.beta1), ("beta2", optimizer.beta2)):
        if beta == 1:
            key = f"trainer.optimizer.{name}"
            yield key, f"{key}=1 makes Adam divide by zero. Use a value below 1."
