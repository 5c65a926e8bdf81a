"""Scenarios for test_rollback.py."""

import os
import signal

from support.loop import Loop, once


class Spike(Loop):
    """The batch of step 5 is bad. After a rollback, step 8 runs out of memory, and step 10 is killed once."""

    def before_step(self):
        if self.step == 5:
            self.target = 1e6
        if os.path.exists("rolled-back"):
            if self.step == 8:
                raise MemoryError
            if self.step == 10 and once("killed"):
                os.kill(os.getpid(), signal.SIGKILL)
