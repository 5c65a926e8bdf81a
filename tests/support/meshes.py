import math

import jax
import numpy as np
from jax.sharding import Mesh

from grug.train.compiler import quick_cpu_options


def mesh_of(**sizes):
    devices = jax.devices()[: math.prod(sizes.values())]
    return Mesh(np.reshape(devices, tuple(sizes.values())), tuple(sizes))


def run_once(function, *arguments):
    """Calls `function` under jit, with the least compilation."""
    options = quick_cpu_options(mesh_of(data=1)) | {"xla_backend_optimization_level": 0}
    return jax.device_get(jax.jit(function, compiler_options=options)(*arguments))
