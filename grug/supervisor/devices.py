"""The accelerators of this node: whether a worker will really use them, and which CPUs are close to them."""

import os
import subprocess
from collections.abc import Mapping
from pathlib import Path

from grug.config.sections.cluster import ClusterConfig
from grug.errors import LaunchError
from grug.planning.plan import WorkerPlan

_BACKENDS = {"gpu": ("cuda", "gpu", "rocm"), "tpu": ("tpu",)}


def platform_warnings(cluster: ClusterConfig, planned: WorkerPlan) -> list[str]:
    """Reasons why JAX would run on the CPU instead. It is an error if the node, not the user, chose that."""
    platform = cluster.profile.platform
    if platform == "cpu":
        return []
    chosen = planned.env.get("JAX_PLATFORMS", "")
    if chosen and chosen.partition(",")[0] not in _BACKENDS[platform]:
        problem = f"JAX_PLATFORMS={chosen} keeps JAX off the {cluster.accelerator} devices"
        if planned.parts["JAX_PLATFORMS"][0].origin == "node":
            raise LaunchError(f"this node's own {problem}. Unset it there, or set env.JAX_PLATFORMS.")
        return [f"{problem}."]
    if platform == "gpu" and not any(map(os.path.exists, ("/dev/nvidiactl", "/dev/dxg"))):
        return ["a node has no NVIDIA driver, so JAX will skip CUDA there. A grug.Worker refuses to run like that."]
    return []


def nearby_cpus(env: Mapping[str, str], sysfs: Path = Path("/sys")) -> list[int] | None:
    """The CPUs that this process may use on the NUMA nodes of the GPUs in the mask, where that is known."""
    query = ["nvidia-smi", "--query-gpu=index,uuid,pci.bus_id", "--format=csv,noheader"]
    try:
        listing = subprocess.run(query, env=env, capture_output=True, text=True, check=True, timeout=60).stdout
        rows = [[field.strip() for field in line.split(",")] for line in listing.splitlines()]
        # nvidia-smi writes the PCI domain with eight digits, and sysfs with four.
        buses = {name: bus.lower()[-12:] for index, uuid, bus in rows for name in (index, uuid)}
        cpus: set[int] = set()
        for gpu in env["CUDA_VISIBLE_DEVICES"].split(","):
            numa_node = int((sysfs / "bus/pci/devices" / buses[gpu] / "numa_node").read_text())
            for span in (sysfs / f"devices/system/node/node{numa_node}/cpulist").read_text().split(","):
                first, _, last = span.partition("-")
                cpus.update(range(int(first), int(last or first) + 1))
        return sorted(cpus & os.sched_getaffinity(0)) or None
    except (OSError, KeyError, ValueError, subprocess.SubprocessError):
        return None
