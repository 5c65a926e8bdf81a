"""Scenarios for a launcher whose output or storage does not keep up."""

import time

from support.loop import Loop, until


class Chatty(Loop):
    """Prints about 100 KB in each step, more than a pipe holds."""

    def before_step(self):
        print("\n".join(f"step {self.step} line {line} {'.' * 980}" for line in range(100)))
        time.sleep(0.01)

    def after_step(self):
        if self.step == int(self.args[0]):
            until("go")
            if self.args[1:]:
                raise ValueError("boom")


class NestedPhases(Loop):
    """Every inner phase ends in time, and the outer one never does."""

    def before_step(self):
        with self.worker.phase("eval", timeout=2):
            while True:
                with self.worker.phase("batch", timeout="1h"):
                    time.sleep(0.05)
