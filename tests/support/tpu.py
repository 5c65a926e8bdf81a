"""Compiles for absent TPUs. libtpu is loaded only in a child, since it reads its flags once and may abort."""

import importlib.util
import json
import os
import subprocess
import sys
import tempfile

import pytest

# Without these libtpu asks the cloud's metadata service and locks a file in /tmp.
OFFLINE = {
    "JAX_PLATFORMS": "cpu",
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_ACCELERATOR_TYPE": "v4-8",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_WORKER_ID": "0",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
}
HAS_LIBTPU = importlib.util.find_spec("libtpu") is not None
needs_libtpu = pytest.mark.skipif(not HAS_LIBTPU, reason="libtpu is not installed")


def with_libtpu(*arguments, flags=""):
    """Runs Python with these arguments, and returns the finished child."""
    if not HAS_LIBTPU:
        pytest.skip("libtpu is not installed")
    with tempfile.TemporaryDirectory() as logs:
        env = os.environ | OFFLINE | {"LIBTPU_INIT_ARGS": flags, "TPU_LOG_DIR": logs, "TMPDIR": logs}
        return subprocess.run([sys.executable, *arguments], env=env, capture_output=True, text=True, timeout=300)


def compile_step(accelerator, topology, expert, *, flags="", **model):
    """The child prints the compiled training step of a small model that drops nothing."""
    return with_libtpu(__file__, json.dumps([accelerator, topology, expert, model]), flags=flags)


def step_memory(preset, *overrides):
    """What the compiler gives one chip for the step of this config: {"device": bytes, "host": bytes}."""
    child = with_libtpu(__file__, "--memory", preset, *overrides)
    assert child.returncode == 0, child.stderr
    return json.loads(child.stdout)


def analysed_step(preset, *overrides):
    import numpy as np
    from jax.experimental.topologies import get_topology_desc
    from jax.sharding import Mesh

    import grug
    from grug.config.hardware import mesh_sizes
    from grug.train.step import Training

    config = grug.load(preset, overrides).config
    devices = get_topology_desc(f"{config.cluster.accelerator}:{config.cluster.topology}", "tpu").devices
    sizes = mesh_sizes(config.mesh, len(devices))
    training = Training(config, Mesh(np.reshape(devices, tuple(sizes.values())), tuple(sizes)))
    return peaks(training.step.lower(*training.abstract_inputs()).compile())


def peaks(compiled):
    """The analysis has a peak of its own, but that counts both memories together."""
    analysis = compiled.memory_analysis()
    signs = {"argument": 1, "output": 1, "temp": 1, "alias": -1}
    return {
        memory: sum(sign * getattr(analysis, f"{prefix}{part}_size_in_bytes") for part, sign in signs.items())
        for memory, prefix in (("device", ""), ("host", "host_"))
    }


def dropless_training(accelerator, topology, mesh, **model):
    from grug.config.schema import LaunchConfig
    from grug.config.sections.cluster import ClusterConfig
    from grug.config.sections.data import DataConfig
    from grug.config.sections.trainer import ModelConfig, TrainerConfig
    from grug.train.step import Training

    cluster = ClusterConfig(accelerator=accelerator, nodes=mesh.size // 4, devices_per_process=4, topology=topology)
    small = {"layers": 1, "experts": 2 * mesh.shape["expert"], "expert_hidden": 128, "capacity_factor": None}
    trainer = TrainerConfig(ModelConfig(**small | model), DataConfig(batch=mesh.size))
    return Training(LaunchConfig(cluster=cluster, trainer=trainer), mesh)


def compiled_step(accelerator, topology, expert, model):
    import numpy as np
    from jax.experimental.topologies import get_topology_desc
    from jax.sharding import Mesh

    devices = get_topology_desc(f"{accelerator}:{topology}", "tpu").devices
    mesh = Mesh(np.reshape(devices, (-1, expert)), ("data", "expert"))
    training = dropless_training(accelerator, topology, mesh, **model)
    return training.step.lower(*training.abstract_inputs()).compile()


if __name__ == "__main__":
    if sys.argv[1] == "--memory":
        print(json.dumps(analysed_step(*sys.argv[2:])))
    else:
        print(compiled_step(*json.loads(sys.argv[1])).as_text())
