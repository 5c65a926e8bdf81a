"""A trainer whose every loss depends on all of its state: `shuffled_trainer.py [forgetful]`."""

import sys
import time

import jax
import jax.numpy as jnp
import numpy as np

import grug

LAYERS, WIDTH, ROWS = 3, 64, 4


class Loader:
    """Each rank has its own rows and its own length of epoch. Nothing here follows from the step's number."""

    def __init__(self, rank):
        self.random = np.random.default_rng(rank)
        self.batches = self.random.normal(size=(5 + 2 * rank, ROWS, WIDTH)).astype(np.float32)
        self.left = []

    def __next__(self):
        self.left = self.left or self.random.permutation(len(self.batches)).tolist()
        return self.batches[self.left.pop()]

    def get_state(self):
        return {"left": self.left, "random": self.random.bit_generator.state}

    def set_state(self, state):
        self.left, self.random.bit_generator.state = state["left"], state["random"]


def train_step(state, batch):
    key, noise = jax.random.split(state["key"])

    def loss_of(weights):
        x = batch + 0.1 * jax.random.normal(noise, batch.shape)
        for layer in weights:
            x = jnp.tanh(x @ layer)
        return jnp.mean((x - batch) ** 2)

    loss, gradients = jax.value_and_grad(loss_of)(state["weights"])
    count = state["count"] + 1
    momenta = [0.9 * m + g for m, g in zip(state["momenta"], gradients, strict=True)]
    weights = [w - m / jnp.sqrt(count) for w, m in zip(state["weights"], momenta, strict=True)]
    return {"weights": weights, "momenta": momenta, "count": count, "key": key}, loss


with grug.Worker.start() as worker:
    split, whole = (jax.NamedSharding(worker.mesh, spec) for spec in (jax.P("expert"), jax.P()))
    layout = {"weights": [split] * LAYERS, "momenta": [split] * LAYERS, "count": whole, "key": whole}

    def init():
        weights = np.random.default_rng(7).normal(size=(LAYERS, WIDTH, WIDTH)).astype(np.float32) / 8
        return {"weights": list(weights), "momenta": list(0 * weights), "count": 0.0, "key": jax.random.key(7)}

    loader = Loader(worker.rank)
    if "forgetful" not in sys.argv:
        worker.track("loader", loader.get_state, loader.set_state)
    state = worker.restore_or_init(jax.jit(init, out_shardings=layout))
    step_once = jax.jit(train_step, donate_argnums=0, out_shardings=(layout, whole))
    for step in worker.steps():
        state, loss = step_once(state, jax.make_array_from_process_local_data(split, next(loader)))
        worker.finish_step(state, loss=loss)
        # A fault takes a moment to arrive, and must find steps left.
        if worker.config.run.dir.endswith("/broken"):
            time.sleep(0.05 * (step / worker.config.run.steps > 0.8) + 0.01)
