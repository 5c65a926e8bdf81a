"""How much host memory a run will need on each node. It follows from the config, and on CPUs from the JAX here."""

import functools
import importlib.util
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from grug import shapes
from grug.config.schema import LaunchConfig, recovery_of, workers_of
from grug.config.sections.cluster import ClusterConfig
from grug.config.sections.memory import AllocatorConfig
from grug.config.units import size

MiB = 2**20

# Python, JAX, the compiler and the data loader. The CPU's is measured; the others are assumptions.
_RUNTIME = {"cpu": 290 * MiB, "gpu": 4096 * MiB, "tpu": 8192 * MiB}
# The built-in trainer's imports alone.
_STANDBY = {"cpu": 170 * MiB, "gpu": 512 * MiB, "tpu": 512 * MiB}
# From this release on, XLA compiles every CPU kernel through MLIR, which needs this much more for a few seconds.
_MLIR_JAXLIB = (0, 11, 1)
# From 85 MiB for one layer in one process, to 160 MiB for several in several.
_MLIR_BYTES = 130 * MiB
_RESTORE_WINDOW = 256 * MiB
# The allocator keeps some freed pages that the next save does not reuse. This is their share of the staging buffers.
_STRANDED_SHARE = 0.1
# Without purging, or under glibc, about one more round of buffers stays resident across saves.
_UNPURGED_SHARE = 1.0


@dataclass(frozen=True)
class Forecast:
    """The predicted host memory of a node, item by item, and its limit."""

    per_process: Mapping[str, int] | None
    """None where the user's own trainer has not stated its sizes."""
    processes: int
    limit: int | None

    @property
    def peak(self) -> int | None:
        return None if self.per_process is None else sum(self.per_process.values()) * self.processes

    @property
    def problem(self) -> str | None:
        if self.peak is None or self.limit is None or self.peak <= self.limit:
            return None
        first = "Lower checkpoint.staging_per_process"
        if "snapshots" in (self.per_process or ()):
            first = "Set recovery.snapshot_every_steps=null"
        advice = (
            f"{first}, offload less, or use more nodes. "
            f"To run all the same, set cluster.host_memory_per_node={-(-self.peak // 2**30)}GiB."
        )
        return "\n".join(["The run would exhaust host memory.", *self.lines(), advice])

    def lines(self) -> list[str]:
        if self.per_process is None or self.peak is None:
            return ["Host memory: unknown for your own command. Set memory.checkpoint for a forecast."]
        limit = "" if self.limit is None else f", of {size(self.limit)}"
        rows = [*self.per_process.items(), (f"in each process, times {self.processes}", self.peak // self.processes)]
        return [f"Host memory forecast: {size(self.peak)} on each node{limit}"] + [
            f"  {size(amount):>10}  {name.replace('_', ' ')}" for name, amount in rows
        ]

    def to_json(self) -> dict[str, Any]:
        return {"peak_bytes_per_node": self.peak, "limit_bytes_per_node": self.limit, "per_process": self.per_process}


def forecast(config: LaunchConfig, mesh: Mapping[str, int], node_memory: int | None = None) -> Forecast:
    """`node_memory` is the node's own, where there is a node to ask."""
    cluster = config.cluster
    limit = cluster.host_memory_per_node or _usual_host_memory(cluster) or node_memory
    return Forecast(_per_process(config, mesh), cluster.ranks_per_node, limit)


def _usual_host_memory(cluster: ClusterConfig) -> int | None:
    profile = cluster.profile
    # A TPU host with eight chips has the memory of two with four.
    hosts = max(cluster.devices_per_node // profile.devices_per_node, 1) if profile.platform == "tpu" else 1
    return profile.host_memory and profile.host_memory * hosts


def offloaded_bytes(config: LaunchConfig, mesh: Mapping[str, int]) -> int:
    """What each process keeps in pinned host memory."""
    if config.run.command is not None:
        return int(config.memory.offloaded_per_process or 0)
    state, offload = shapes.state_bytes(config, mesh), config.offload
    return config.cluster.devices_per_rank * (
        (state.weights if offload.master_weights else 0)
        + (state.optimizer if offload.optimizer else 0)
        + (state.activations if offload.activations else 0)
    )


def snapshot_slots(cluster: ClusterConfig) -> int:
    """For each rank: the newest snapshot, the next, one that is being saved, and the first two of another node's."""
    return 3 if cluster.nodes == 1 else 5


def _per_process(config: LaunchConfig, mesh: Mapping[str, int]) -> dict[str, int] | None:
    cluster, stated = config.cluster, config.memory
    items, step_scratch = {"offloaded_state": offloaded_bytes(config, mesh)}, 0
    runtime = int(stated.runtime_per_process or _RUNTIME[cluster.profile.platform])
    if config.run.command is not None:
        if stated.checkpoint is None:
            return None
        checkpoint = restored = int(stated.checkpoint)
        own = checkpoint // cluster.world_size
    else:
        state = shapes.state_bytes(config, mesh)
        checkpoint, restored = state.checkpoint, (state.weights + state.optimizer) * cluster.devices_per_rank
        own = state.snapshot
        if cluster.profile.platform == "cpu":
            held = (state.weights + state.optimizer + state.activations) * cluster.devices_per_rank
            items["cpu_device_arrays"] = held - items["offloaded_state"]
            step_scratch = items["cpu_step_scratch"] = _cpu_scratch(config, state) * cluster.devices_per_rank

    staging = min(checkpoint // cluster.world_size, config.checkpoint.staging_per_process)
    window = min(_RESTORE_WINDOW, config.checkpoint.staging_per_process, restored)
    if cluster.profile.platform == "cpu" and not stated.runtime_per_process and _compiles_through_mlir():
        # The compiler frees it before the first step, but only an allocator with no decay returns it that soon.
        returned = config.allocator.kind == "jemalloc" and config.allocator.dirty_decay_ms == 0
        items["cpu_compiler"] = max(_MLIR_BYTES - staging - step_scratch, 0) if returned else _MLIR_BYTES
    if recovery_of(config).standby:
        # A user's code runs up to `Worker.start()`, and may load anything.
        items["standby"] = runtime if config.run.command is not None else _STANDBY[cluster.profile.platform]
    if recovery_of(config).snapshot_every_steps is not None:
        # A save is then written from a snapshot, and needs no buffers of its own.
        items["snapshots"], staging = own * snapshot_slots(cluster), 0
    return items | {
        "save_staging": staging,
        "kept_by_allocator": int(staging * max(map(_kept_share, _allocators(config)))),
        # A restore has ended before the first save or step begins, so only what it needs beyond them counts.
        "restore": max(window - staging - step_scratch, 0),
        "runtime": runtime,
    }


@functools.cache
def _compiles_through_mlir() -> bool:
    """Importing JAX takes seconds, and even importlib.metadata a tenth of a plan. If in doubt, the larger need."""
    spec = importlib.util.find_spec("jaxlib")
    installed = Path(spec.origin).parents[1].glob("jaxlib-*.dist-info") if spec and spec.origin else ()
    return all(tuple(map(int, re.findall(r"\d+", folder.name)[:3])) >= _MLIR_JAXLIB for folder in installed)


def _cpu_scratch(config: LaunchConfig, state: shapes.StateBytes) -> int:
    """For one device: the gradients and the update, both embeddings whole, and what the backward pass needs."""
    model, data = config.trainer.model, config.trainer.data
    visits = model.top_k * (model.capacity_factor or 1.25) + model.shared_experts
    in_a_layer = (
        10 * model.hidden + 3 * model.heads * data.sequence + visits * (5 * model.expert_hidden + 3 * model.hidden)
    )
    per_token = in_a_layer * (1.5 if model.remat else model.layers) + 2 * model.vocab
    # The peak grows by two to three float32 copies of each, whatever the batch.
    embeddings = int(2.5 * 2 * 4 * model.vocab * model.hidden)
    tokens = data.rows_at_once(config.cluster.devices) * data.sequence
    return (2 + (data.microbatches > 1)) * state.weights + embeddings + int(4 * per_token * tokens)


def _allocators(config: LaunchConfig) -> Iterator[AllocatorConfig]:
    """The general one, and that of each group of workers. The forecast is for the node that needs most."""
    yield config.allocator
    for group in workers_of(config).values():
        yield replace(config.allocator, **{key: own for key, own in vars(group.allocator).items() if own is not None})


def _kept_share(allocator: AllocatorConfig) -> float:
    if allocator.kind == "system" or allocator.dirty_decay_ms < 0:
        return _UNPURGED_SHARE
    return _STRANDED_SHARE if allocator.dirty_decay_ms and allocator.reuse_large else 0
