"""Scenarios for test_resume.py."""

import os

from support.loop import Loop


class TrackOwnRank(Loop):
    def on_start(self):
        self.worker.track("shard", lambda: self.rank, lambda was: print("has the shard of", was))


class ShowSurroundings(Loop):
    def after_step(self):
        print(self.step, os.environ["NCCL_DEBUG"], os.path.basename(os.getcwd()), self.state["momentum"].sharding.spec)


class ShowStepsSeen(Loop):
    def after_step(self):
        print("step", self.step, "has seen", self.state["seen"])


class StepWithoutRestoring(Loop):
    def on_start(self):
        next(self.worker.steps())
