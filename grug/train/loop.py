"""The built-in trainer. It drives the run only through the interface that `grug.Worker` gives to any trainer."""

import math
from contextlib import AbstractContextManager
from functools import partial
from typing import TYPE_CHECKING

from grug.errors import NonFinite
from grug.train import validation
from grug.train.data.batches import training_batches
from grug.train.data.gang import Gang
from grug.train.data.opening import DataOpener, Record
from grug.train.program_cache import compiled_step
from grug.train.step import Training
from grug.worker.exchange import exchange

if TYPE_CHECKING:
    from grug.worker.worker import Worker


def train(worker: "Worker", source: str | None = None) -> None:
    """With `source`, the digest of the code, the step can come from the compile cache without being traced."""
    config, trainer = worker.config, worker.config.trainer
    tokenizing = partial(worker.phase, "tokenizing", timeout=config.faults.start_timeout)
    opener = DataOpener(
        config, Gang(worker.rank, worker.world_size, config.cluster.ranks_per_node, exchange, tokenizing)
    )
    training = Training(config, worker.mesh)
    # The checkpoint's record of the data, if there is one, and then this attempt's.
    records: list[Record] = []
    worker.track("corpus", lambda: records[-1], records.append, skip=lambda: None)
    state = worker.restore_or_init(training.init_state, like=training.abstract_inputs()[0])
    with (
        opener.open(records[0] if records else None) as data,
        training_batches(data.corpora, trainer.data, config.run.seed, training.batch_sharding) as batches,
    ):
        records.append(data.record)
        if not trainer.model.attend_across_documents:
            training = Training(config, worker.mesh, data.separator.ids[0])

        def validating() -> AbstractContextManager[None]:
            return worker.phase("validation", timeout=worker.config.faults.step_timeout)

        train_step, previous = None, None
        for step in worker.steps():
            # Inside the first step, so that a compile's errors and its time count as they do under `jit`.
            train_step = train_step or (
                compiled_step(training, config, worker.mesh, source) if source else training.step
            )
            state, metrics = train_step(state, batches.take(step))
            if validation.is_due(trainer, previous or step - 1, step, worker.last_step):
                metrics |= validation.validate(training, state, data, validating)
            worker.finish_step(state, tokens=trainer.data.batch * trainer.data.sequence, **metrics)
            previous = step
            if not math.isfinite(norm := float(metrics["grad_norm"])):
                raise NonFinite(
                    f"training diverged at step {step}: the gradient's norm is {norm}. "
                    "Lower trainer.optimizer.learning_rate, or raise trainer.optimizer.warmup_steps."
                )
