"""A recipe with Levanter's optimizer and model as sections. Its worker builds the optimizer and takes steps with it."""

import os
import sys
from dataclasses import dataclass, field

import levanter.config  # noqa: F401 - registers Levanter's decoders.
from levanter.models.llama import LlamaConfig
from levanter.models.lm_model import LmConfig
from levanter.optim.config import AdamConfig, OptimizerConfig

import grug


@dataclass(frozen=True)
class Recipe(grug.LaunchConfig):
    model: LmConfig = field(default_factory=LlamaConfig)
    optimizer: OptimizerConfig = field(default_factory=AdamConfig)


def train():
    import jax.numpy as jnp

    with grug.Worker.start() as worker:
        config = worker.config
        print("given", type(config.optimizer).__name__, type(config.model).__name__, type(config.model.rope).__name__)
        optimizer = config.optimizer.build(config.run.steps)
        weights = worker.restore_or_init(lambda: {"w": jnp.ones(config.model.hidden_dim)})
        moments = optimizer.init(weights)
        for _ in worker.steps():
            updates, moments = optimizer.update(weights, moments, weights, loss=weights["w"].sum())
            weights = {"w": weights["w"] + updates["w"]}
            worker.finish_step(weights, loss=weights["w"].sum())


if __name__ == "__main__":
    if "GRUG_RANK" in os.environ:
        train()
    else:
        grug.main(Recipe(run=grug.RunConfig(command=(sys.executable, __file__))))
