"""Compiler options that shorten the wait for the first step on CPU."""

import os
from typing import Any

import jax
from jax.sharding import AbstractMesh, Mesh

# Most of a CPU step is matrix products and collectives in libraries, so optimising the glue between them buys little.
QUICK_CPU_OPTIONS: dict[str, bool | int] = {
    "xla_cpu_use_fusion_emitters": False,
    "xla_backend_optimization_level": 1,
    "xla_llvm_disable_expensive_passes": True,
    "xla_cpu_parallel_codegen_split_count": 1,
}


def is_on_cpu(mesh: Mesh | AbstractMesh) -> bool:
    return isinstance(mesh, Mesh) and mesh.devices.flat[0].platform == "cpu"


def quick_cpu_options(mesh: Mesh | AbstractMesh) -> dict[str, bool | int] | None:
    """The options for `jax.jit`, less any that XLA_FLAGS sets or that this XLA lacks. None on accelerators."""
    if not is_on_cpu(mesh):
        return None
    flags = os.environ.get("XLA_FLAGS", "")
    return {name: value for name, value in QUICK_CPU_OPTIONS.items() if name not in flags and _accepted(name, value)}


def _accepted(name: str, value: Any) -> bool:
    try:
        jax.jit(lambda: None).lower().compile({name: value})
    except jax.errors.JaxRuntimeError:
        return False
    return True
