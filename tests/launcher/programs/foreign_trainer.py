"""A trainer that knows nothing of grug: `foreign_trainer.py SCENARIO`.

Rank 0 prints the steps, and writes a commit marker at every second one and on SIGTERM.
"""

import importlib.util
import os
import signal
import sys
import time
from pathlib import Path

RANK = int(os.environ["GRUG_RANK"])
FOLDER = Path(os.environ["GRUG_RUN_DIR"])


def once(name):
    """True the first time in any attempt."""
    first = not os.path.exists(name)
    Path(name).touch()
    return first


class Trainer:
    last_step = 8

    def __init__(self):
        self.step = max((int(path.parent.name.removeprefix("v2-")) for path in FOLDER.glob("v2-*/DONE")), default=0)

    def on_start(self):
        """`step` is that of the newest checkpoint."""

    def before_step(self):
        """`step` is the last one finished."""

    def on_sigterm(self, *_):
        self.save()
        sys.exit(0)

    def save(self):
        if RANK == 0:
            (FOLDER / f"v2-{self.step}").mkdir(exist_ok=True)
            (FOLDER / f"v2-{self.step}/DONE").touch()

    def train(self):
        signal.signal(signal.SIGTERM, self.on_sigterm)
        self.on_start()
        while self.step < self.last_step:
            time.sleep(0.02)
            self.before_step()
            self.step += 1
            if RANK == 0:
                print(f"step {self.step} loss={1 / self.step}")
            if self.step % 2 == 0:
                self.save()


class CrashTwice(Trainer):
    def on_start(self):
        print("pid", RANK, os.getpid())

    def before_step(self):
        if RANK == 0 and self.step in (3, 5) and once(f"crashed{self.step}"):
            sys.exit(9)


class HangAfterStep1(Trainer):
    """The step deadline begins with the first step printed, so rank 0 prints it only once rank 1 is up."""

    def on_start(self):
        Path(f"up{RANK}").touch()
        while not os.path.exists("up1"):
            time.sleep(0.02)

    def before_step(self):
        if self.step == 1:
            time.sleep(1000)


class Endless(Trainer):
    last_step = 10**6

    def on_start(self):
        print(f"rank {RANK} is process {os.getpid()}.")


class ForgetCheckpoints(Trainer):
    """Crashes after step 5, and begins its restart at step 1."""

    def on_start(self):
        self.step = 0
        self.restarted = not once(f"started{RANK}")

    def before_step(self):
        if self.restarted and self.step:
            time.sleep(1000)
        if RANK == 0 and self.step == 5:
            sys.exit(1)


class SaveAfterWrapperDies(Endless):
    def on_start(self):
        self.wrapper = os.getppid()
        print("ready")

    def on_sigterm(self, *_):
        while os.getppid() == self.wrapper:
            time.sleep(0.02)
        # A save that takes a while, so that being killed along with the wrapper would show.
        time.sleep(1)
        Path(f"saved{RANK}").touch()
        sys.exit(0)


if __name__ == "__main__":
    assert importlib.util.find_spec("grug") is None
    globals()[sys.argv[1]]().train()
