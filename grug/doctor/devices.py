"""The devices that JAX sees on this node. It never opens a device that something else is using."""

import contextlib
import glob
import importlib.util
import json
import os
import subprocess
import sys

from grug.config.resolved import Resolved
from grug.doctor.findings import Finding
from grug.doctor.host import first_worker
from grug.errors import GrugError
from grug.supervisor.devices import platform_warnings
from grug.text import count

_SECONDS = 45
_LISTING = "import jax, json; print('devices', json.dumps([[d.platform, d.device_kind] for d in jax.local_devices()]))"
_TPU_BOUNDS = {1: "1,1,1", 4: "2,2,1", 8: "2,4,1"}
_ADVICE = {
    "cpu": "Check that JAX imports here, and JAX_PLATFORMS, JAX_NUM_CPU_DEVICES and XLA_FLAGS in `grug plan`.",
    "gpu": "Check nvidia-smi on the node, CUDA_VISIBLE_DEVICES, and that grug-launch[cuda] is installed.",
    "tpu": "Check that the container has the node's TPU devices, and that grug-launch[tpu] is installed.",
}


def check_devices(resolved: Resolved, reserved: bool) -> Finding:
    """Compare what JAX sees with the plan. `reserved` says that Ray has allocated some of the node's accelerators."""
    cluster = resolved.config.cluster
    platform = cluster.profile.platform
    gpus = os.environ.get("CUDA_VISIBLE_DEVICES") or ",".join(map(str, range(cluster.devices_per_node)))
    planned = first_worker(resolved, gpus)
    try:
        platform_warnings(cluster, planned)
    except GrugError as error:
        return Finding("devices", "failed", str(error))
    if reserved or (platform == "gpu" and _gpus_are_busy()) or (platform == "tpu" and _tpus_are_busy()):
        return Finding("devices", "skipped", f"the {platform.upper()}s are in use, so JAX was not started on them.")
    if resolved.config.run.command and importlib.util.find_spec("jax") is None:
        return Finding("devices", "skipped", "grug's Python has no JAX, and your command's own is out of its sight.")
    if platform == "tpu" and not _tpu_files():
        return _failed(platform, f"the node has no TPU under /dev, and the plan has {cluster.accelerator}")

    # One process checks the GPUs of all the node's workers, unless the user sets CUDA_VISIBLE_DEVICES for each.
    whole_node = platform == "gpu" and planned.env.get("CUDA_VISIBLE_DEVICES") == gpus
    wanted = cluster.devices_per_node if whole_node else cluster.devices_per_rank
    env = planned.env | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    try:
        done = subprocess.run(
            [sys.executable, "-P", "-c", _LISTING],
            env=_single_host_env(env, wanted) if platform == "tpu" else env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return _failed(platform, f"JAX did not list its devices in {_SECONDS} s")
    listings = [line.removeprefix("devices ") for line in done.stdout.splitlines() if line.startswith("devices [")]
    if not listings:
        lines = done.stderr.strip().splitlines() or [f"exit {done.returncode}"]
        cause = next((line for line in reversed(lines) if "Error" in line), lines[-1])
        return _failed(platform, f"JAX does not start: {cause[:400].rstrip('.')}")
    seen = json.loads(listings[0])
    detail = f"JAX sees {count(len(seen), f'{seen[0][1]} device')}"
    enough = len(seen) >= wanted if whole_node else len(seen) == wanted
    if seen[0][0] != platform or not enough:
        return _failed(platform, f"{detail}, and the plan has {count(wanted, f'{cluster.accelerator} device')}")
    return Finding("devices", "ok", detail if whole_node else f"{detail} in each worker")


def _failed(platform: str, cause: str) -> Finding:
    return Finding("devices", "failed", f"{cause}. {_ADVICE[platform]}")


def _single_host_env(env: dict[str, str], chips: int) -> dict[str, str]:
    """Make libtpu start on this host alone. It otherwise waits for every other host of the slice."""
    alone = {name: text for name, text in env.items() if not name.startswith("MEGASCALE_")}
    return alone | {
        "TPU_PROCESS_BOUNDS": "1,1,1",
        "TPU_CHIPS_PER_PROCESS_BOUNDS": _TPU_BOUNDS[chips],
        "TPU_VISIBLE_CHIPS": ",".join(map(str, range(chips))),
    }


def _gpus_are_busy() -> bool:
    query = ["nvidia-smi", "--query-compute-apps=pid", "--format=csv,noheader"]
    try:
        return bool(subprocess.run(query, capture_output=True, check=True, timeout=10).stdout.strip())
    except (OSError, subprocess.SubprocessError):
        return False


def _tpu_files() -> set[str]:
    return {*glob.glob("/dev/accel[0-9]*"), *glob.glob("/dev/vfio/[0-9]*")}


def _tpus_are_busy() -> bool:
    files = _tpu_files()
    for descriptor in glob.iglob("/proc/[0-9]*/fd/*") if files else ():
        with contextlib.suppress(OSError):
            if os.readlink(descriptor) in files:
                return True
    return False
