"""Scenarios for test_states.py."""

import functools
import os
import signal

import jax
import jax.numpy as jnp
import numpy as np
import optax
from support.loop import Loop, once


class Beside(Loop):
    """Keeps `self.extra` in the state, beside the arrays that the jitted step takes."""

    def init_state(self):
        return super().init_state() | {"extra": self.init_extra()}

    def before_step(self):
        self.extra = self.state.pop("extra")

    def before_finish(self):
        self.update()
        self.state["extra"] = self.extra

    def update(self):
        pass


class ShardedMask(Beside):
    """Half of the mask is -inf, all of it on rank 0. At step 6 an entry on rank 1 follows."""

    def init_extra(self):
        return jax.device_put(
            np.repeat(np.float32([-np.inf, 0]), 32), jax.NamedSharding(self.worker.mesh, jax.P("expert"))
        )

    def update(self):
        if self.step == 6:
            self.extra = jnp.where(np.arange(64) == 63, -jnp.inf, self.extra)


@functools.cache
def table():
    return jnp.arange(3.0)


class WideningWithCachedTable(Beside):
    """Tracing this `init_state` would leave a tracer in the cache. The process is killed once, after step 3."""

    optimizer = optax.inject_hyperparams(optax.adamw, hyperparam_dtype=jnp.float32)(0.1)

    def init_extra(self):
        weights = table().astype(self.args[0])
        return weights, self.optimizer.init(weights)

    def update(self):
        weights, moments = self.extra
        updates, moments = self.optimizer.update(jnp.sin(weights + table().astype(weights.dtype)), moments, weights)
        self.extra = optax.apply_updates(weights, updates), moments
        self.loss += moments.inner_state[0].nu.sum() + weights.sum()

    def after_step(self):
        if self.step == 3 and once("killed"):
            self.worker.wait_for_save()
            os.kill(os.getpid(), signal.SIGKILL)


class FilledInLater(Beside):
    def init_extra(self):
        return None

    def update(self):
        self.extra = jnp.zeros(3)


class MaskMadeLater(Beside):
    def init_extra(self):
        return jnp.zeros(3)

    def update(self):
        self.extra = jnp.full(3, -jnp.inf)


class TrackedLater(Loop):
    def before_step(self):
        if self.step == 3:
            self.worker.track("eval", lambda: {"files": [object()]}, print)
