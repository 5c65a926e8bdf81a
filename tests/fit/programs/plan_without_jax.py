"""Runs the `grug` command, and fails if that imports JAX, Ray or libtpu."""

import sys

from grug.cli.main import main

assert not main()
assert not {"jax", "ray", "libtpu"} & set(sys.modules)
