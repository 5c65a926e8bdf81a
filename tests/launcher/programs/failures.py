"""Scenarios for test_failures.py."""

import os
import signal

import jax.numpy as jnp
import numpy as np
from support.loop import Loop, once

# More than the address space. jemalloc maps anything smaller without reserving it, and filling that would succeed
# until the kernel steps in.
TOO_MANY_BYTES = 2**50


def exhaust_device():
    return jnp.ones(TOO_MANY_BYTES, "int8").block_until_ready()


class RaiseThenDie(Loop):
    def before_step(self):
        if (self.rank, self.step) == (1, 3) and once("raised"):
            raise ValueError("boom")
        if (self.rank, self.step) == (0, 6) and once("died"):
            self.worker.wait_for_save()
            os.kill(os.getpid(), signal.SIGKILL)


class OutOfDeviceMemory(Loop):
    def before_step(self):
        if (self.rank, self.step) == (1, 3):
            exhaust_device()


class OutOfHostMemory(Loop):
    def before_step(self):
        if (self.rank, self.step) == (1, 3):
            np.ones(TOO_MANY_BYTES, "int8")


class OutOfMemoryOnBatches(Loop):
    """The arguments are the batches that are too large for rank 1."""

    def before_step(self):
        if self.rank == 1 and self.target in map(float, self.args):
            exhaust_device()


class HugeMetric:
    def __array__(self, *_, **__):
        return exhaust_device()


class CatchErrorOfFinishStep(Loop):
    def before_step(self):
        if self.step == 3:
            try:
                self.worker.finish_step(self.state, loss=HugeMetric())
            except BaseException:
                print("swallowed")


class NanLoss(Loop):
    def before_finish(self):
        if self.step == 4:
            self.loss *= jnp.nan


class RaiseAfterLastStep(Loop):
    def on_end(self):
        if self.rank == 1:
            raise ZeroDivisionError


class AbortInTeardown(Loop):
    def on_teardown(self):
        if self.rank == 1:
            os.abort()
