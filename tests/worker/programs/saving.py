"""Scenarios for test_saving.py."""

import gc
import os
import time

import jax.numpy as jnp
from support.loop import Loop


class SkewedClocks(Loop):
    """Rank 1's clock runs 51 times as fast. Once `go` exists, the ranks leave together at a step that rank 0 names."""

    def on_start(self):
        real = time.monotonic
        time.time = time.monotonic = lambda: real() * (1 + 50 * self.rank)

    def after_step(self):
        # A symlink appears together with its content.
        if self.rank == 0 and os.path.exists("go") and not os.path.lexists("last"):
            os.symlink(str(self.step + 5), "last")
        self.leave = os.path.lexists("last") and self.step == int(os.readlink("last"))
        time.sleep(0.01)


class ShowCollections(Loop):
    """The ranks make different amounts of garbage, so automatic collections would fall on different steps."""

    def on_start(self):
        gc.callbacks.append(self.show)

    def show(self, phase, _):
        if phase == "stop" and self.step:
            print("gc at", self.step)

    def before_step(self):
        self.litter = [[] for _ in range(50_000 * (self.rank + 1))]

    def on_end(self):
        gc.callbacks.remove(self.show)


class InfiniteMomentum(Loop):
    def before_finish(self):
        if self.step == 4:
            self.state["momentum"] = self.state["momentum"].at[63].set(jnp.inf)


class TextInState(Loop):
    def before_finish(self):
        self.state["name"] = "text"
