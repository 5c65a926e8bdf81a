"""Settings of the built-in trainer, and the checks that need several of them."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Annotated, Literal

from grug.config.nearest import divisors, either
from grug.config.sections.bounds import KEY, Bounds, Count, Positive

DATA_AXIS = "data"
EXPERT_AXIS = "expert"
BYTE_TOKENIZER = "bytes"
BYTE_VOCAB = 256

AboveZero = Annotated[float, Bounds(above=0)]
AtLeastZero = Annotated[float, Bounds(at_least=0)]
Share = Annotated[float, Bounds(at_least=0, at_most=1)]
Problem = tuple[str, str]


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
class SourceConfig:
    """One named part of a mixture."""

    paths: tuple[str, ...] = ()
    """As `trainer.data.paths`."""
    weight: AtLeastZero = 1.0
    """Its share of the sequences is this over the sum of all weights."""
    weight_from_step: Mapping[int, AtLeastZero] = field(default_factory=dict, hash=False)
    """Later weights, each by the first step that has it, such as {9000: 0.5}."""
    text_key: str | None = None
    """Null takes `trainer.data.text_key`."""

    def weight_at(self, step: int) -> float:
        begun = [first for first in self.weight_from_step if first <= step]
        return self.weight_from_step[max(begun)] if begun else self.weight


@dataclass(frozen=True)
class DataConfig:
    """The text to train on."""

    paths: tuple[str, ...] = ()
    """Text, JSONL, Parquet or token files, by fsspec path, folder or glob. Empty takes Python's own manual."""
    text_key: str = "text"
    """The field of each JSONL record, or the Parquet column, that holds the text."""
    tokenizer: str = BYTE_TOKENIZER
    """`bytes`, the path of a tokenizer.json, or a name on the Hugging Face Hub."""
    batch: Positive = 16
    """Sequences in each step, over all devices. Masked rows pad it to a multiple of their number."""
    sequence: Positive = 128
    """Tokens in each sequence."""
    cache_dir: str | None = None
    """A folder or URL for tokenized corpora. Null means the user's cache folder, or on a cluster `run.dir`."""
    _: KW_ONLY
    sources: Mapping[str, SourceConfig] = field(default_factory=dict, hash=False)
    """A mixture of named sources, in place of `paths`."""
    microbatches: Positive = 1
    """Take each batch in this many parts and add up their gradients, which needs less memory."""
    end_token: int | str | None = None
    """The id or the text of the token after each document. Null takes the tokenizer's own, and "" adds nothing."""
    token_dtype: Literal["uint8", "uint16", "uint32"] | None = None
    """The type of the ids in token files that do not state it."""

    def rows_per_device(self, devices: int) -> int:
        """In a whole step, padding included."""
        return (self.batch + self.padding_rows(devices)) // devices

    def rows_at_once(self, devices: int) -> int:
        """One device's rows of one microbatch."""
        return self.rows_per_device(devices) // self.microbatches

    def padding_rows(self, devices: int) -> int:
        """The masked rows that follow the batch's own, so that each microbatch divides among the devices."""
        return -self.batch % (devices * self.microbatches)

    def stages(self) -> dict[int, dict[str, float]]:
        """The weights above 0, in name order, by the first step of each stretch in which they hold."""
        firsts = sorted({1, *(step for each in self.sources.values() for step in each.weight_from_step if step > 1)})
        named = sorted(self.sources.items())
        return {step: {name: weight for name, each in named if (weight := each.weight_at(step))} for step in firsts}


@dataclass(frozen=True)
class EvalConfig:
    """Validation on held-out files. It drops no tokens, and changes nothing in training."""

    paths: tuple[str, ...] = ()
    """As `trainer.data.paths`. Each validation reads all of them. Empty turns it off."""
    every_steps: Positive | None = None
    """Validate after every this many steps, as well as after the last."""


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
            *_data_problems(self),
            *_mixture_problems(self.data),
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


def _data_problems(trainer: TrainerConfig) -> Iterator[Problem]:
    data = trainer.data
    if data.microbatches > data.batch:
        yield (
            "trainer.data.microbatches",
            f"trainer.data.microbatches={data.microbatches} is more than trainer.data.batch={data.batch}. "
            "Use at most the number of rows that one device has.",
        )
    if isinstance(data.end_token, int) and not 0 <= data.end_token < trainer.model.vocab:
        yield (
            "trainer.data.end_token",
            f"trainer.data.end_token={data.end_token} is no id. "
            f"Use one below trainer.model.vocab={trainer.model.vocab}.",
        )
    if "://" in (data.cache_dir or "") and not str(data.cache_dir).startswith(("s3://", "gs://", "file://")):
        yield "trainer.data.cache_dir", "trainer.data.cache_dir cannot be there. Use a local path, s3:// or gs://."
    if trainer.eval.every_steps and not trainer.eval.paths:
        yield (
            "trainer.eval.every_steps",
            "trainer.eval.every_steps is set, with nothing to validate on. Set trainer.eval.paths to held-out files.",
        )


def _mixture_problems(data: DataConfig) -> Iterator[Problem]:
    if not data.sources:
        return
    if data.paths:
        yield (
            "trainer.data.paths",
            "trainer.data.paths and trainer.data.sources are both set. "
            "Make those paths one of the sources, and set trainer.data.paths=[].",
        )
    for name, source in data.sources.items():
        key = f"trainer.data.sources.{name}"
        if not source.paths:
            yield f"{key}.weight", f"{key} has no files. Set {key}.paths, or correct the name."
        for step in source.weight_from_step:
            if step < 1:
                yield f"{key}.weight_from_step.{step}", f"{key}.weight_from_step has the step {step}. The first is 1."
    for step, weights in data.stages().items():
        if not weights:
            key = f"trainer.data.sources.{next(iter(data.sources))}.weight"
            yield key, f"Every weight in trainer.data.sources is 0 at step {step}. Give one source more."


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
