"""The loss on held-out files. It reads the state, and changes nothing in it or in the order of the training data."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager

import numpy as np

from grug.checkpoint.cadence import passes_multiple
from grug.config.sections.trainer import TrainerConfig
from grug.train.data.batches import Batches
from grug.train.data.opening import Data
from grug.train.data.sources import EVAL_KEY
from grug.train.step import Training, TrainState


def is_due(trainer: TrainerConfig, previous: int, step: int, last_step: int) -> bool:
    """If a step of the cadence is skipped, the next one stands in for it."""
    return bool(trainer.eval.paths) and (step == last_step or passes_multiple(previous, step, trainer.eval.every_steps))


def validate(
    training: Training, state: TrainState, data: Data, working: Callable[[], AbstractContextManager[None]]
) -> dict[str, float]:
    """Predicts each token but the first, once. Each batch runs inside `working`."""
    corpus, (rows, sequence) = data.corpora[EVAL_KEY], training.validation_shape
    evaluate, nats = training.evaluate, 0.0

    def read(number: int, row: int) -> np.ndarray:
        return corpus.read(((number - 1) * rows + row) * sequence, sequence + 1)

    with Batches(read, (rows, sequence), training.batch_sharding, is_remote=corpus.is_remote) as batches:
        for number in range(1, math.ceil((corpus.tokens - 1) / (rows * sequence)) + 1):
            with working():
                nats += float(evaluate(state.params, state.router_bias, batches.take(number)))
    metrics = {"eval_loss": nats / (corpus.tokens - 1)}
    if text_bytes := data.text_bytes[EVAL_KEY]:
        metrics["eval_bits_per_byte"] = metrics["eval_loss"] / math.log(2) * corpus.tokens / text_bytes
    return metrics
