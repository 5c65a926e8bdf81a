"""Starts XLA or libtpu, which then reads its flags from the environment and aborts on an unknown one."""

import sys

import jax
from jax.experimental.topologies import get_topology_desc

if __name__ == "__main__":
    if sys.argv[1] == "libtpu":
        get_topology_desc("v5e:2x2", "tpu")
    else:
        jax.jit(abs)(1)
