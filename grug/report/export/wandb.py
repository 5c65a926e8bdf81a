"""One Weights & Biases run for all of a run's launches."""

from collections.abc import Mapping
from typing import Any

import wandb


class WeightsAndBiases:
    """Logs to the W&B run that is named for the grug run's ID, and creates it on the first launch."""

    def __init__(self, config: dict[str, Any], run_id: str) -> None:
        self._run = wandb.init(
            project=config["export"]["wandb_project"],
            id=f"grug-{run_id}",
            name=config["run"]["name"],
            resume="allow",
            config=config,
            allow_val_change=True,
            # It would otherwise describe this process and its node, which do no training.
            settings=wandb.Settings(console="off", x_disable_stats=True, x_disable_meta=True),
        )
        # A restart goes back to an earlier step, which W&B's built-in step counter cannot do.
        self._run.define_metric("*", step_metric="step")

    def begin(self, first_step: int) -> None:
        self._run.summary["first_step_of_attempt"] = first_step

    def log(self, step: int, values: Mapping[str, float]) -> None:
        self._run.log({"step": step, **values})

    def close(self, failed: bool) -> None:
        self._run.finish(exit_code=int(failed))
