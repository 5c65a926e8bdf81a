"""The smallest worker: it reports steps and has no state."""

import grug

with grug.Worker.start() as worker:
    for step in worker.steps():
        worker.finish_step(None, loss=1 / step, tokens=100)
