"""Scenarios for test_hangs.py."""

import contextlib
import ctypes
import os
import signal
from pathlib import Path

import jax
from support.loop import Loop, forever, once, until


class Excused(Loop):
    """Runs inside a long phase, so that a short step deadline cannot fire on a slow machine before the hang.

    The deadline applies once every rank has called `end_excuse`.
    """

    def on_start(self):
        self.excuse = contextlib.ExitStack()
        self.excuse.enter_context(self.worker.phase("before the hang", timeout="1h"))

    def end_excuse(self):
        self.excuse.close()


class HoldTheGil(Excused):
    """Rank 1 blocks with the GIL held, so no Python thread could report for it. Rank 0 waits in a collective."""

    def before_step(self):
        if (self.rank, self.step) == (1, 4):
            self.spin()

    def before_finish(self):
        if self.step == 4:
            self.end_excuse()

    def spin(self):
        libc = ctypes.PyDLL(None)
        self.end_excuse()
        while True:
            libc.sleep(1000)


class FreezeOnce(Excused):
    def before_step(self):
        if self.step == 4 and once(f"reached{self.rank}"):
            self.end_excuse()
            if self.rank == 0:
                until("reached1")
                os.kill(os.getpid(), signal.SIGSTOP)


class StorageNeverAnswersRank1(Excused):
    def before_step(self):
        if self.rank == 1:
            os.fsync = os.fdatasync = lambda _: forever()
            self.end_excuse()

    def after_step(self):
        if self.step == 4:
            self.end_excuse()
            self.worker.wait_for_save()


class EndlessCompile(Excused):
    """Rank 1 never finishes step 2. Rank 0 does, once rank 1 is compiling, and begins a save."""

    def before_finish(self):
        if self.step != 2:
            return
        self.loss.block_until_ready()
        if self.rank == 1:
            jax.jit(self.trace_forever)()
        until("compiling")
        self.end_excuse()

    def trace_forever(self):
        self.end_excuse()
        Path("compiling").touch()
        forever()


class EndlessPhase(Loop):
    def after_step(self):
        if self.rank == 1:
            with self.worker.phase("export", timeout=1):
                forever()
