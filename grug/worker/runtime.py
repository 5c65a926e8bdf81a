"""Joins this process to the gang's JAX runtime, and builds the mesh."""

import multiprocessing.util
import os
import socket
import time
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import Mesh

from grug.config.hardware import device_order
from grug.config.sections.cluster import ClusterConfig
from grug.errors import LaunchError
from grug.worker.compiler_settings import follow_rank_0

# The launcher's deadlines decide when a rank is too slow, and can say why. JAX's would only abort.
_JAX_TIMEOUT_SECONDS = 7 * 24 * 3600


def has_started() -> bool:
    """Whether the program has joined a gang or opened a device by itself."""
    from jax._src import xla_bridge

    return jax.distributed.is_initialized() or xla_bridge.backends_are_initialized()


def join_gang(cluster: ClusterConfig, rank: int) -> None:
    if cluster.world_size > 1 and not jax.distributed.is_initialized():
        coordinator = os.environ["GRUG_COORDINATOR"]
        # JAX's preemption service would swallow a SIGTERM, which grug handles for the whole gang.
        jax.config.update("jax_enable_preemption_service", False)
        if rank:
            _await_listener(coordinator)
        try:
            jax.distributed.initialize(
                coordinator,
                cluster.world_size,
                rank,
                cluster_detection_method="deactivate",
                coordinator_bind_address=coordinator,
                initialization_timeout=_JAX_TIMEOUT_SECONDS,
                heartbeat_timeout_seconds=_JAX_TIMEOUT_SECONDS,
            )
        except RuntimeError as error:
            if "must be called before" not in str(error):
                raise
            raise LaunchError(f"{error} Call grug.Worker.start() before anything that uses a device.") from None
        follow_rank_0(rank, _JAX_TIMEOUT_SECONDS)
        if cluster.profile.platform == "cpu":
            _bind_cpu_collectives(os.environ["GRUG_NODE_ADDRESS"])
    _check_devices(cluster)


def leave_gang_at_exit() -> None:
    """JAX waits for its peers in an `atexit` handler, which a child that `multiprocessing` has forked never runs.

    Rank 0 would take the coordinator with it, and abort the peers that are still at work.
    """
    if multiprocessing.parent_process() is not None:
        multiprocessing.util.Finalize(None, jax.distributed.shutdown, exitpriority=0)


def build_mesh(sizes: Mapping[str, int], devices: Sequence[Any], slices: int = 1) -> Mesh:
    """The axes keep the config's order, and lie on the hardware with `data` outermost."""
    order = device_order(sizes)
    shape = [sizes[axis] for axis in order]
    if devices[0].platform != "tpu":
        grid = np.array(sorted(devices, key=lambda device: (device.process_index, device.id))).reshape(shape)
    elif slices == 1:
        grid = mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=True)
    else:
        within, across = [shape[0] // slices, *shape[1:]], [slices, *[1] * len(shape[1:])]
        grid = mesh_utils.create_hybrid_device_mesh(within, across, devices, allow_split_physical_axes=True)
    return Mesh(grid.transpose([order.index(axis) for axis in sizes]), tuple(sizes))


def _await_listener(address: str) -> None:
    """JAX backs off for a second or more from a coordinator that is not yet listening."""
    host, _, port = address.rpartition(":")
    while True:
        try:
            socket.create_connection((host.strip("[]"), int(port)), timeout=5).close()
            return
        except OSError:
            time.sleep(0.05)


def _check_devices(cluster: ClusterConfig) -> None:
    try:
        found = (jax.process_count(), jax.local_device_count(), jax.device_count())
    except (RuntimeError, AssertionError) as error:
        raise LaunchError(f"JAX cannot start its {cluster.accelerator} backend: {error}") from None
    if (platform := jax.default_backend()) != (wanted := cluster.profile.platform):
        extra = {"gpu": "cuda", "tpu": "tpu"}.get(wanted)
        install = f", the node's driver, and that grug-launch[{extra}] is installed" if extra else ""
        raise LaunchError(
            f"JAX would run on the {platform.upper()}, and the plan has {cluster.accelerator} devices. "
            f"Check JAX_PLATFORMS={os.environ.get('JAX_PLATFORMS', '')}{install}."
        )
    if found != (cluster.world_size, cluster.devices_per_rank, cluster.devices):
        raise LaunchError(
            f"JAX sees {found[0]} processes and {found[2]} devices, {found[1]} of them here; the plan has "
            f"{cluster.world_size} and {cluster.devices}, with {cluster.devices_per_process} in each process. "
            "Check cluster.devices_per_process, and any variable in `env` that hides or adds devices."
        )


def _bind_cpu_collectives(address: str) -> None:
    """By itself gloo listens wherever the host name points: beyond loopback, or where no peer can reach it.

    JAX has no setting for this, so this uses its internals. If those change, gloo's own choice applies.
    """
    try:
        from jax._src import distributed, xla_bridge
        from jax._src.lib import _jax

        if jax.config.values["jax_cpu_collectives_implementation"] == "gloo":
            collectives = _jax.make_gloo_tcp_collectives(distributed.global_state.client, hostname=address)
            factory = partial(xla_bridge.make_cpu_client, collectives=collectives)
            xla_bridge.register_backend_factory("cpu", factory, priority=0, fail_quietly=False)
    except (ImportError, AttributeError, KeyError, TypeError):
        return
