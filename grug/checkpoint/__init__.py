"""Checkpoints. The catalog, cadence and retention need no JAX, so the launcher and `grug status` use them too."""
