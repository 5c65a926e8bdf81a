"""Rank 0 leaves its loop after step 2, and rank 1 after step 3."""

import grug

with grug.Worker.start() as worker:
    for step in worker.steps():
        worker.finish_step({"step": step})
        if step == 2 + worker.rank:
            break
