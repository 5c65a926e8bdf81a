"""Scenarios for test_lease.py."""

from support.loop import Loop, until


class WaitBeforeStep3(Loop):
    def before_step(self):
        if self.step == 3:
            until("go")
