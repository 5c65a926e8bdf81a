"""The process that `grug.launcher.metrics` starts. It reads events from a socket, and answers with any warnings."""

import socket
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from grug.process.channel import Channel
from grug.report.export.scalars import scalars
from grug.report.history import first_step


def main() -> None:
    launcher = Channel(socket.socket(fileno=int(sys.argv[1])))
    events = iter(launcher)
    start = next(events)
    config = start["config"]
    sinks: dict[str, Any] = {}

    def attempt(name: str, work: Callable[[], object]) -> None:
        """One tool's failure must not end the other's export."""
        try:
            work()
        except Exception as error:
            sinks.pop(name, None)
            launcher.send(f"metrics do not reach {name}: {str(error).strip()[:400]} `grug report` has them all.")

    def open_tensorboard() -> None:
        from grug.report.export.tensorboard import TensorBoard

        sinks["TensorBoard"] = TensorBoard(config["run"]["dir"])

    def open_wandb() -> None:
        from grug.report.export.wandb import WeightsAndBiases

        sinks["Weights & Biases"] = WeightsAndBiases(config, start["run_id"])

    if config["export"]["tensorboard"]:
        attempt("TensorBoard", open_tensorboard)
    if config["export"]["wandb_project"]:
        attempt("Weights & Biases", open_wandb)
    step, failed = 0, False
    while (event := next(events, None)) is not None:
        step = event["step"] if event["event"] == "step" else step
        failed = event["state"] == "failed" if event["event"] == "ended" else failed
        for name, sink in list(sinks.items()):
            if event["event"] == "began":
                attempt(name, partial(sink.begin, first_step(event)))
            elif values := scalars(event):
                attempt(name, partial(sink.log, event.get("step", step), values))
    for name, sink in list(sinks.items()):
        attempt(name, partial(sink.close, failed))
    launcher.send(None)


if __name__ == "__main__":
    main()
