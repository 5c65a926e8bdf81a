import os

import jax
import jax.numpy as jnp
from support.loop import Loop


class SaysItsSettings(Loop):
    def on_start(self):
        print(f"rank {self.rank} has {jnp.zeros(()).dtype} and {os.environ['XLA_FLAGS']}")


class AnotherJax(Loop):
    def train(self):
        if os.environ["GRUG_RANK"] == "1":
            jax.__version__ = "0.1.2"
        super().train()
