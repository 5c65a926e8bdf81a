"""Settings for the built-in trainer's data, and the checks that need several of them."""

from collections.abc import Iterator, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Literal

from grug.config.sections.bounds import AtLeastZero, Positive

BYTE_TOKENIZER = "bytes"
BYTE_VOCAB = 256

Problem = tuple[str, str]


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


def data_problems(data: DataConfig, held_out: EvalConfig, vocab: int) -> Iterator[Problem]:
    yield from _mixture_problems(data)
    if data.microbatches > data.batch:
        yield (
            "trainer.data.microbatches",
            f"trainer.data.microbatches={data.microbatches} is more than trainer.data.batch={data.batch}. "
            "Use at most the number of rows that one device has.",
        )
    if isinstance(data.end_token, int) and not 0 <= data.end_token < vocab:
        yield (
            "trainer.data.end_token",
            f"trainer.data.end_token={data.end_token} is no id. Use one below trainer.model.vocab={vocab}.",
        )
    if "://" in (data.cache_dir or "") and not str(data.cache_dir).startswith(("s3://", "gs://", "file://")):
        yield "trainer.data.cache_dir", "trainer.data.cache_dir cannot be there. Use a local path, s3:// or gs://."
    if held_out.every_steps and not held_out.paths:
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
            changed = [f"{n}.weight_from_step.{step}" for n, s in data.sources.items() if step in s.weight_from_step]
            key = "trainer.data.sources." + (changed[0] if changed else f"{next(iter(data.sources))}.weight")
            yield key, f"Every weight in trainer.data.sources is 0 at step {step}. Give one source more."
