"""A real process that speaks a Worker's side of the protocol without JAX, so that 64 of them fit on a small machine."""

import os
import queue
import time

from grug.protocol import Leaving, Offer, SaveEnded, SaveStarted, ShareSaved, StepDone, WantCheckpoint
from grug.worker.link import Link

STEP_SECONDS = 0.1


def main() -> None:
    link, answers = Link(), queue.SimpleQueue()
    link.on(Offer, answers.put)
    link.on(SaveEnded, answers.put)
    config = link.spec.resolved["config"]
    link.send(WantCheckpoint())
    answers.get()
    for step in range(1, config["run"]["steps"] + 1):
        time.sleep(STEP_SECONDS)
        link.send(StepDone(step, STEP_SECONDS, {"loss": 1 / step} if os.environ["GRUG_RANK"] == "0" else {}))
        if step % config["checkpoint"]["every_steps"] == 0:
            print("saving", step)
            link.send(SaveStarted(step))
            link.send(ShareSaved(step, 0.0, 0.0))
            answers.get()
    link.send(Leaving(step))


if __name__ == "__main__":
    main()
