"""A small real training loop for workers to run. A test steers it with a scenario: a subclass that overrides hooks.

Scenarios live in a `programs/` folder beside the tests, any number to a file:

    # programs/failures.py
    from support.loop import Loop, once

    class RaiseOnce(Loop):
        def before_step(self):
            if (self.rank, self.step) == (1, int(self.args[0])) and once("raised"):
                raise ValueError("boom")

    # test_failures.py
    from support.harness import LOCAL, loop

    FAILURES = Path(__file__).parent / "programs/failures.py"
    cli.run(LOCAL, *loop(FAILURES, "RaiseOnce", 3))
    cli.run(LOCAL, *loop())  # with no scenario

Only workers import this module, because it changes the collector and XLA_FLAGS of its process.
"""

# ruff: noqa: E402
import gc
import os
import time

# Collections during the imports and at exit would be a quarter of each launch.
gc.disable()

import jax
import jax.numpy as jnp
import numpy as np

from grug import Worker

gc.freeze()
gc.enable()

# Compiling would otherwise be a third of each launch.
QUICKLY = "--xla_backend_optimization_level=0"
# Later releases drop this flag, and XLA aborts on one that it does not know.
if jax.__version_info__ < (0, 11, 1):
    QUICKLY += " --xla_cpu_use_fusion_emitters=false"
os.environ["XLA_FLAGS"] = f"{QUICKLY} {os.environ.get('XLA_FLAGS', '')}"


def until(path):
    """Wait for the file to exist. A relative path is in the test's folder, where local workers run."""
    while not os.path.exists(path):
        time.sleep(0.02)


def once(path):
    """True for the first caller with this path, of any rank and attempt. Creates the file."""
    try:
        open(path, "x").close()
        return True
    except FileExistsError:
        return False


def forever():
    """Block until the process is killed."""
    while True:
        time.sleep(1000)


@jax.jit(donate_argnums=0)
def train_step(state, target):
    key, noise = jax.random.split(state["key"])
    error = state["weights"] - target + 0.1 * jax.random.normal(noise, (64,))
    momentum = 0.9 * state["momentum"] + error
    state = {"weights": state["weights"] - 0.05 * momentum, "momentum": momentum, "key": key, "seen": state["seen"] + 1}
    return state, jnp.mean(error**2)


class Loop:
    """Hooks may read and replace `worker`, `rank`, `step`, `target` (the step's batch), `state` and `loss`.

    `args` holds the words after the scenario's name, as strings. Setting `leave` breaks out after the step.
    """

    def __init__(self, *args):
        self.args = args
        self.step = 0
        self.leave = False

    def on_start(self):
        """The gang has joined, and nothing is restored yet."""

    def before_step(self):
        """The batch is drawn, and the step is not computed yet."""

    def before_finish(self):
        """The step is computed, and `worker.finish_step` is next."""

    def after_step(self):
        """`worker.finish_step` has returned."""

    def on_end(self):
        """After the last step, inside the `with` block."""

    def on_teardown(self):
        """After the `with` block."""

    def init_state(self):
        weights = jnp.linspace(0, 1, 64, device=jax.NamedSharding(self.worker.mesh, jax.P("expert")))
        return {"weights": weights, "momentum": jnp.zeros_like(weights), "key": jax.random.key(0), "seen": 0}

    def train(self):
        with Worker.start() as worker:
            self.worker, self.rank = worker, worker.rank
            loader = np.random.default_rng(7)
            bits = loader.bit_generator
            worker.track("loader", lambda: bits.state, lambda state: setattr(bits, "state", state), skip=loader.normal)
            self.on_start()
            self.state = worker.restore_or_init(self.init_state)
            for step in worker.steps():
                self.step, self.target = step, loader.normal()
                self.before_step()
                self.state, self.loss = train_step(self.state, self.target)
                self.before_finish()
                worker.finish_step(self.state, loss=self.loss, target=self.target)
                self.after_step()
                if self.leave:
                    break
            self.on_end()
        self.on_teardown()
        gc.freeze()
