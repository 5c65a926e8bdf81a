"""Makes every rank compile the program that rank 0 does, whatever its own node's environment says."""

import json
import os
import sys

import jax
import jaxlib
from jax._src import distributed

from grug.config.env.compilation import FLAG_VARIABLES, JAX_OPTIONS, program_flags, with_program_flags
from grug.errors import LaunchError

_KEY = "grug/compiler_settings"


def follow_rank_0(rank: int, timeout_seconds: int) -> None:
    """Call it after `jax.distributed.initialize` and before the backend starts, which is when XLA reads its flags."""
    # JAX's public ways to share a value are collectives, which need the backend.
    store = distributed.global_state.client
    assert store is not None
    version = f"jax {jax.__version__} and jaxlib {jaxlib.__version__}"
    flags = {name: program_flags(name, os.environ.get(name)) for name in FLAG_VARIABLES}
    options = {name: jax.config.values[name] for name in JAX_OPTIONS}
    if rank == 0:
        store.key_value_set(_KEY, json.dumps([version, flags, options]))
        return

    its_version, its_flags, its_options = json.loads(store.blocking_key_value_get(_KEY, 1000 * timeout_seconds))
    if its_version != version:
        raise LaunchError(
            f"this node has {version}, and rank 0's has {its_version}. They would compile different programs, "
            "which can hang. Install the same JAX on every node."
        )
    for name in FLAG_VARIABLES:
        if flags[name] != its_flags[name]:
            os.environ[name] = with_program_flags(name, os.environ.get(name), its_flags[name])
            print(f"grug: compiling as rank 0 does, with {name}={os.environ[name]!r}", file=sys.stderr)
    for name, value in its_options.items():
        if options[name] != value:
            jax.config.update(name, value)
            print(f"grug: compiling as rank 0 does, with {name}={value!r}", file=sys.stderr)
