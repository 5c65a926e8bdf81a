"""Checkpoints: when to save (`cadence`), what a run has (`catalog`), and their records in storage (`manager`).

Only `arrays` needs JAX, so the launcher and `grug status` can use the rest.
"""
