"""The step's memory according to XLA's CUDA compiler, which needs neither a GPU nor its driver."""

import importlib.util
from collections.abc import Mapping
from typing import NamedTuple

from grug.config.resolved import Resolved
from grug.config.sections.cluster import ClusterConfig
from grug.errors import ConfigError, GrugError
from grug.fit.asking import ask_compiler, first_line

_PLUGINS = ("jax_cuda13_plugin", "jax_cuda12_plugin")
# Autotuning runs kernels.
_NO_AUTOTUNING = "--xla_gpu_autotune_level=0"
# See `opaque_attention` in grug.fit.compiling.
_OPAQUE_CALLS = "--xla_gpu_mock_custom_calls=true"


class _Gpu(NamedTuple):
    """Nominal figures. They steer the compiler's choice of kernels, and hardly its use of memory."""

    capability: int
    multiprocessors: int
    lanes: int
    """Float32 units in each multiprocessor."""
    shared_kib: int
    l2_mib: int
    terabytes_a_second: float
    gigahertz: float


_GPUS = {
    "a100": _Gpu(8, 108, 64, 164, 40, 2.039, 1.41),
    "h100": _Gpu(9, 132, 128, 228, 50, 3.35, 1.98),
    "h200": _Gpu(9, 132, 128, 228, 50, 4.8, 1.98),
    "b200": _Gpu(10, 148, 128, 228, 126, 8.0, 1.965),
    "gb200": _Gpu(10, 152, 128, 228, 126, 8.0, 2.06),
}


class NotCompiled(Exception):
    """The compiler cannot show this step's memory. The message says why."""


def compiled_bytes(resolved: Resolved, worker_env: Mapping[str, str]) -> int:
    offload = resolved.config.offload
    if offload.optimizer or offload.master_weights or offload.activations:
        raise NotCompiled("without a GPU, the CUDA compiler cannot show offload")
    if not any(map(importlib.util.find_spec, _PLUGINS)):
        raise NotCompiled("for the CUDA compiler's figure, which needs no GPU: pip install 'grug-launch[cuda]'")
    flags = " ".join([worker_env.get("XLA_FLAGS", ""), _NO_AUTOTUNING, _OPAQUE_CALLS])
    try:
        answer = ask_compiler(resolved, worker_env, {"XLA_FLAGS": flags, "CUDA_VISIBLE_DEVICES": ""})
    except ConfigError:
        raise
    except GrugError as error:
        answer = {"refusal": f"{first_line(str(error))} {str(error).splitlines()[-1]}"}
    # Compiling with no device has limits of its own, so a refusal does not prove that the run would fail.
    if "refusal" in answer:
        raise NotCompiled(f"the CUDA compiler failed with no GPU: {first_line(answer['refusal'])}")
    return int(answer["bytes"])


def target_config(cluster: ClusterConfig) -> str:
    """The cluster's GPU as the text of XLA's GpuTargetConfigProto."""
    gpu = _GPUS[cluster.accelerator_profile.like or cluster.accelerator]
    fields = {
        "cuda_compute_capability": f"{{major: {gpu.capability} minor: 0}}",
        "core_count": gpu.multiprocessors,
        "fpus_per_core": gpu.lanes,
        "clock_rate_ghz": gpu.gigahertz,
        "device_memory_size": int(cluster.profile.device_memory or 0),
        "memory_bandwidth": round(gpu.terabytes_a_second * 1e12),
        "l2_cache_size": gpu.l2_mib << 20,
        "shared_memory_per_core": gpu.shared_kib << 10,
        "shared_memory_per_block_optin": (gpu.shared_kib - 1) << 10,
        # The rest is the same on all of them.
        "shared_memory_per_block": 48 << 10,
        "threads_per_warp": 32,
        "threads_per_block_limit": 1024,
        "threads_per_core_limit": 2048,
        "registers_per_core_limit": 2**16,
        "registers_per_block_limit": 2**16,
        "block_dim_limit_x": 2**31 - 1,
        "block_dim_limit_y": 2**16 - 1,
        "block_dim_limit_z": 2**16 - 1,
    }
    device = " ".join(f"{name}: {value}" for name, value in fields.items())
    rest = 'platform_name: "CUDA" dnn_version_info {major: 9 minor: 12}'
    return f'gpu_device_info {{{device}}} device_description_str: "{cluster.accelerator}" {rest}'
