"""Restores and verifies a checkpoint, and prints whether that imported JAX."""

import sys

import grug
from grug.checkpoint.arrays.verifying import verify
from grug.storage import open_store

run, key = sys.argv[1:]
print(grug.restore(run)["half"].dtype, verify(open_store(run), key, lambda *_: None), "jax" in sys.modules)
