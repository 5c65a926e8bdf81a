"""Each accelerator's profile: its hardware, and the environment variables that it needs.

Those variables override grug's defaults, and every other layer overrides them.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

GB, MiB, GiB = 10**9, 2**20, 2**30


@dataclass(frozen=True)
class Entry:
    """An environment variable that a profile sets, and why."""

    name: str
    value: str
    """For a variable that merges, one flag."""
    reason: str


@dataclass(frozen=True)
class Profile:
    """What grug assumes about one kind of accelerator and its usual node."""

    platform: Literal["cpu", "gpu", "tpu"]
    entries: tuple[Entry, ...]
    devices_per_node: int = 1
    device_memory: int | None = None
    host_memory: int | None = None
    """Of the usual node. None where that varies too much to say."""
    nvlink_nodes: int = 1
    """How many nodes one NVLink domain can span."""
    ray_name: str | None = None
    """The TPU generation, as Ray's slice placement spells it."""
    topology_axes: int = 0
    """How many dimensions a TPU slice has."""
    largest_slice: tuple[int, ...] | None = None
    """The largest shape that Ray can place. None for a TPU that the user describes, which may have any."""
    ragged_chips: float = math.inf
    """The largest slice for which XLA compiles `ragged_all_to_all`. 0 where it has no kernel."""
    peak_flops: float | None = None
    """Of one device, in dense bfloat16, as its maker states it."""


_CPU = (
    Entry("JAX_PLATFORMS", "cpu", "JAX otherwise claims any accelerator that it finds"),
    Entry("JAX_NUM_CPU_DEVICES", "{grug.config.cluster.devices_per_process}", "a process otherwise has one CPU device"),
    Entry("JAX_CPU_COLLECTIVES_IMPLEMENTATION", "gloo", "collectives have to cross processes"),
)
_GPU = (
    Entry("JAX_PLATFORMS", "cuda,cpu", "a CUDA backend that fails to start is then an error"),
    Entry("CUDA_DEVICE_ORDER", "PCI_BUS_ID", "device masks then count as nvidia-smi does"),
    Entry("XLA_FLAGS", "--xla_gpu_enable_latency_hiding_scheduler=true", "collectives then overlap with compute"),
    Entry(
        "XLA_FLAGS",
        "--xla_gpu_nccl_termination_timeout_seconds=600",
        "a process otherwise waits for ever for one of its own GPUs; across processes, `faults.step_timeout` decides",
    ),
)
PINNED_LIMIT = "XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB"
OVERLAP_LIMIT = "--xla_gpu_experimental_parallel_collective_overlap_limit"
_GB200 = (
    *_GPU,
    Entry("JAX_ENABLE_PGLE", "false", "the step is then never profiled and compiled again in mid-run"),
    Entry(PINNED_LIMIT, "192", "a trainer that states no sizes can then offload more than XLA's default 64 GiB"),
    Entry("XLA_PYTHON_CLIENT_ALLOCATOR", "cuda_async", "CUDA's pool can remap free memory that has fragmented"),
    Entry("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.75", "NCCL and CUDA's libraries allocate outside the pool"),
    Entry("XLA_FLAGS", "--xla_gpu_memory_limit_slop_factor=85", "the scheduler then spends less memory on overlap"),
    Entry("XLA_FLAGS", "--xla_gpu_enable_command_buffer=", "turns CUDA graphs off, as Marin's run on 704 GB200s does"),
    Entry("XLA_FLAGS", f"{OVERLAP_LIMIT}=4", "up to four collectives may then be in flight at once"),
)
_TPU = (Entry("JAX_PLATFORMS", "tpu,cpu", "a TPU backend that fails to start is then an error"),)


def _tpu_with_vmem(kib: int) -> tuple[Entry, ...]:
    reason = "one fused operation may then use more of the chip's vector memory"
    return (*_TPU, Entry("LIBTPU_INIT_ARGS", f"--xla_tpu_scoped_vmem_limit_kib={kib}", reason))


PROFILES = {
    "cpu": Profile("cpu", _CPU, ragged_chips=0),
    "a100": Profile("gpu", _GPU, 8, 80 * GiB, peak_flops=312e12),
    "h100": Profile("gpu", _GPU, 8, 81_559 * MiB, peak_flops=989e12),
    "h200": Profile("gpu", _GPU, 8, 143_771 * MiB, peak_flops=989e12),
    "b200": Profile("gpu", _GPU, 8, 183_359 * MiB, peak_flops=2250e12),
    "gb200": Profile("gpu", _GB200, 4, 189_471 * MiB, 890 * GB, nvlink_nodes=18, peak_flops=2500e12),
    "v4": Profile(
        "tpu", _TPU, 4, 32 * GiB, ray_name="v4", topology_axes=3, largest_slice=(12, 12, 16), peak_flops=275e12
    ),
    "v5e": Profile(
        "tpu",
        _tpu_with_vmem(50_000),
        4,
        16 * GiB,
        192 * GB,
        ray_name="v5litepod",
        topology_axes=2,
        largest_slice=(16, 16),
        ragged_chips=16,
        peak_flops=197e12,
    ),
    "v5p": Profile(
        "tpu",
        _tpu_with_vmem(50_000),
        4,
        95 * GiB,
        448 * GB,
        ray_name="v5p",
        topology_axes=3,
        largest_slice=(16, 16, 24),
        peak_flops=459e12,
    ),
    "v6e": Profile(
        "tpu",
        _tpu_with_vmem(98_304),
        4,
        32 * GiB,
        720 * GB,
        ray_name="v6e",
        topology_axes=2,
        largest_slice=(16, 16),
        peak_flops=918e12,
    ),
}


def profile_of(accelerator: str, described: Mapping[str, Any]) -> Profile | None:
    """`described` has the settings of `cluster.accelerator_profile`. None if they leave the accelerator unknown."""
    profile = PROFILES.get(described.get("like") or accelerator)
    if profile is not None and accelerator not in PROFILES:
        # The other's nodes, slices and speed say nothing about this one's.
        ray_name = profile.ray_name and accelerator
        profile = replace(profile, host_memory=None, ray_name=ray_name, largest_slice=None, peak_flops=None)
    given = {name: value for name, value in described.items() if name != "like" and value is not None}
    return replace(profile, **given) if profile is not None and given else profile
