"""Fails if importing the planner loads a config parser, or if `grug plan` loads JAX, Ray or NumPy."""

import sys

import grug.planning.plan  # noqa: F401

if __name__ == "__main__":
    assert not {"draccus", "yaml", "fsspec"} & set(sys.modules)

    from grug.cli.main import main

    assert main(["plan", "tiny"]) == 0
    assert not {"jax", "ray", "numpy"} & set(sys.modules)
