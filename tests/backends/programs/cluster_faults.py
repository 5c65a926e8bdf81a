"""Scenarios for submitted runs. Each takes the test's folder, since a submitted worker runs in a copy of it."""

import os
import time
from pathlib import Path

from support.loop import Loop, forever, once


def append(path, value):
    with open(path, "a") as file:
        print(value, file=file)


class HoldRanksToKill(Loop):
    """Holds rank 1 at step 15 and later rank 0 at step 25, so that the peer is inside a collective when each dies."""

    def on_start(self):
        append(Path(self.args[0], "seen"), os.environ["NCCL_DEBUG"])

    def before_step(self):
        if (self.rank, self.step) in [(1, 15), (0, 25)] and once(Path(self.args[0], f"held-{self.rank}")):
            forever()


class SlowUntilGo(Loop):
    """Records its steps, and takes a second for each until the file `go` exists.

    A stop needs the ranks to go on stepping, so they cannot just wait. At this pace 300 steps outlast the test's
    timeout, so the run cannot end before the test lets it.
    """

    def before_step(self):
        append(Path(self.args[0], f"steps-{self.rank}"), self.step)

    def after_step(self):
        if not Path(self.args[0], "go").exists():
            time.sleep(1)
