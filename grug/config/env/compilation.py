"""The variables that decide what program XLA compiles.

Each rank compiles for itself, and the collectives of two different programs need not match up. Then the gang hangs,
with no error: on CPUs with JAX 0.12, one node's --xla_cpu_enable_fast_math is enough.
"""

import re
from collections.abc import Mapping

from grug.config.env import variables

FLAG_VARIABLES = ("XLA_FLAGS", "LIBTPU_INIT_ARGS")
# Each is also a variable, in capitals.
JAX_OPTIONS = (
    "jax_default_matmul_precision",
    "jax_default_prng_impl",
    "jax_disable_most_optimizations",
    "jax_enable_pgle",
    "jax_enable_x64",
    "jax_memory_fitting_level",
    "jax_optimization_level",
    "jax_threefry_partitionable",
    "jax_use_shardy_partitioner",
)
# Dumps and paths are a node's own business. So are libtpu's flags that are not for XLA, such as its ports.
_OF_THE_NODE = re.compile(r"(?!--xla_).*|.*dump.*|.*_(dir|path|file|from)")


def program_flags(name: str, text: str | None) -> dict[str, str]:
    """The flags in a variable that every rank must share, each as it is written, by key."""
    return {flag.key: flag.text for flag in variables.split(name, text or "") if not _OF_THE_NODE.fullmatch(flag.key)}


def with_program_flags(name: str, text: str | None, flags: Mapping[str, str]) -> str:
    """The variable with the node's own flags kept, and `flags` in place of the rest."""
    own = [flag.text for flag in variables.split(name, text or "") if _OF_THE_NODE.fullmatch(flag.key)]
    return variables.join(name, [*own, *flags.values()])


def differences(one: Mapping[str, str | None], other: Mapping[str, str | None]) -> list[str]:
    """The flags and variables with which two environments would compile different programs."""
    found = [name for name in map(str.upper, JAX_OPTIONS) if one.get(name) != other.get(name)]
    for name in FLAG_VARIABLES:
        if one.get(name) != other.get(name):
            unshared = program_flags(name, one.get(name)).items() ^ program_flags(name, other.get(name)).items()
            found += [f"{name} {key}" for key in sorted({key for key, _ in unshared})]
    return found
