"""The sidecar process that compiles the training step for absent devices. `grug.fit.asking` sets up its environment."""

import socket
import sys
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

import jax
from jax.experimental.topologies import get_topology_desc

from grug.config.resolved import Resolved
from grug.config.schema import LaunchConfig
from grug.config.sections.cluster import ClusterConfig
from grug.fit.gpu import target_config
from grug.process.channel import Channel
from grug.train.step import Training
from grug.worker.runtime import build_mesh


def absent_devices(cluster: ClusterConfig) -> Sequence[Any]:
    """The devices that `jax.devices()` would list on the cluster."""
    return _absent_gpus(cluster) if cluster.profile.platform == "gpu" else _absent_tpus(cluster)


def _absent_gpus(cluster: ClusterConfig) -> Sequence[Any]:
    # JAX has no public way to start a plugin without its devices.
    from jax._src.lib import xla_client

    jax.devices()
    xla_client.initialize_pjrt_plugin("cuda")
    topology = f"1x{cluster.nodes}x{cluster.devices_per_node}"
    return get_topology_desc(
        cluster.accelerator, "cuda", target_config=target_config(cluster), topology=topology
    ).devices


def opaque_attention() -> AbstractContextManager[Any]:
    """Renames cuDNN's call, so that XLA plans memory for its operands and results and does not look inside.

    With no GPU, XLA either cannot ask cuDNN about the call, or ignores it. So cuDNN's own workspace is left out.
    """
    return mock.patch("jax._src.cudnn.fused_attention_stablehlo.get_custom_call_name", return_value="fused_attention")


def _absent_tpus(cluster: ClusterConfig) -> Sequence[Any]:
    sides = [int(side) for side in str(cluster.topology).split("x")]
    options: dict[str, Any] = {"num_slices": cluster.slices}
    if cluster.nodes == cluster.slices:
        options["chips_per_host_bounds"] = (*sides, 1)[:3]
    if len(sides) == 3:
        # A chip's two cores are one device with all of its memory. For v4, libtpu would otherwise describe two.
        options["chip_config_name"] = "megacore"
        options["wrap"] = (all(side % 4 == 0 for side in sides),) * 3
    return get_topology_desc(f"{cluster.accelerator}:{cluster.topology}", "tpu", **options).devices


def measure(config: LaunchConfig, mesh: Mapping[str, int]) -> dict[str, Any]:
    devices = absent_devices(config.cluster)
    limit = getattr(devices[0], "device_memory_bytes_limit", config.cluster.profile.device_memory)
    training = Training(config, build_mesh(mesh, devices, config.cluster.slices))
    try:
        with opaque_attention():
            sizes: Any = training.step.lower(*training.abstract_inputs()).compile().memory_analysis()
    except jax.errors.JaxRuntimeError as error:
        return {"limit": limit, "refusal": str(error)}
    # The analysis' own peak counts host memory too.
    held = sizes.argument_size_in_bytes + sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    return {"limit": limit, "bytes": held + sizes.temp_size_in_bytes}


if __name__ == "__main__":
    parent = Channel(socket.socket(fileno=int(sys.argv[1])))
    resolved = Resolved.from_json(next(iter(parent)))
    parent.send(measure(resolved.config, resolved.mesh))
