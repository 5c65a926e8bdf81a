"""Rank 1 begins its first save only once rank 0 has come to its second."""

import os
import time
from pathlib import Path

import grug

with grug.Worker.start() as worker:
    for step in worker.steps():
        if (worker.rank, step) == (0, 2):
            Path("second").touch()
        if (worker.rank, step) == (1, 1):
            while not os.path.exists("second"):
                time.sleep(0.01)
            # This is the wait that rank 0 is to measure.
            time.sleep(0.5)
        worker.finish_step({"step": step})
