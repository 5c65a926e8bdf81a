"""The settings of a run. Each docstring is the setting's text in `--help`, the reference and the JSON Schema."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from grug.config.bounds import Bounds, Count, Positive
from grug.config.faults import FaultsConfig, Timeout
from grug.config.offload import MemoryConfig, OffloadConfig
from grug.config.profiles import PROFILES, Profile
from grug.config.trainer import TrainerConfig
from grug.config.units import ByteSize
from grug.config.watch import WatchConfig

DecayMs = Annotated[int, Bounds(at_least=-1)]


@dataclass(frozen=True)
class RunConfig:
    """What to run, and where its state lives."""

    name: str = "run"
    """A label for the run."""
    dir: str | None = None
    """The run directory. Null means runs/NAME."""
    steps: Positive = 100
    """Train until this step."""
    seed: Count = 0
    """Seeds the weights and the order of the data."""
    command: tuple[str, ...] | None = None
    """What each worker runs instead of the built-in trainer, with no shell."""
    time_limit: Timeout | None = None
    """Save and stop in time to be gone this long after the launch."""
    init_from: str | None = None
    """Start at step 0 from the state of another run's checkpoint: its path, or a run directory for its newest."""
    gc_every_steps: Positive | None = 100
    """Run Python's garbage collector only at multiples of this step, on all ranks together. Null leaves it alone."""


@dataclass(frozen=True)
class ClusterConfig:
    """Where the workers run."""

    backend: Literal["ray", "local"] = "ray"
    """`local` runs on this machine, without Ray."""
    address: str | None = None
    """As for ray.init. Null starts a private Ray on this machine."""
    accelerator: str = "cpu"
    """The kind of device, which selects a profile: cpu, a100, h100, gb200, v4, v5e, v5p or v6e."""
    nodes: Positive = 1
    """How many nodes."""
    processes_per_node: Positive | None = None
    """Workers on each node. Null means one for each GPU, and otherwise one."""
    devices_per_process: Positive | None = None
    """Devices that each worker drives. Null shares out a whole node's."""
    topology: str | None = None
    """The shape of a TPU slice, such as 4x4. Null takes the most compact one that has `nodes` hosts."""
    slices: Positive = 1
    """How many TPU slices."""
    host_memory_per_node: ByteSize | None = None
    """A run whose forecast is above this does not start. Null takes the profile's, or else the node's own."""
    runtime_env: Mapping[str, Any] = field(default_factory=dict)
    """Ray's runtime environment for a run on a cluster, such as {pip: [einops]}."""

    @property
    def profile(self) -> Profile:
        return PROFILES[self.accelerator]

    @property
    def ranks_per_node(self) -> int:
        """`processes_per_node`, which loading fills in."""
        return self.processes_per_node or 1

    @property
    def devices_per_rank(self) -> int:
        """`devices_per_process`, which loading fills in."""
        return self.devices_per_process or 1

    @property
    def devices_per_node(self) -> int:
        return self.ranks_per_node * self.devices_per_rank

    @property
    def on_this_machine(self) -> bool:
        return self.backend == "local" or self.address in (None, "local")

    @property
    def world_size(self) -> int:
        return self.nodes * self.ranks_per_node

    @property
    def devices(self) -> int:
        return self.nodes * self.devices_per_node


@dataclass(frozen=True)
class AllocatorConfig:
    """Each worker's host memory allocator."""

    kind: Literal["jemalloc", "system"] = "jemalloc"
    """`system` preloads nothing."""
    path: str | None = None
    """The jemalloc library on each node. Null takes the system's, then the copy in Ray's wheel."""
    dirty_decay_ms: DecayMs = 10_000
    """How long freed pages stay ready for reuse. 0 returns them at once, and -1 never."""
    muzzy_decay_ms: DecayMs = 0
    """How long purged pages stay lazily freed before they are given up."""
    arenas: Positive = 2
    """How many arenas. Fewer strand less memory."""
    background_thread: bool = True
    """Purge in jemalloc's own threads, not inside the trainer's calls."""
    reuse_large: bool = True
    """Apply the decay to buffers over 8 MiB too, which jemalloc otherwise returns at once."""


@dataclass(frozen=True)
class CheckpointConfig:
    """When to save, and what to keep."""

    every_steps: Positive | None = 20
    """Save at multiples of this step. Null turns this trigger off."""
    every_time: Timeout | None = None
    """Save when this long has passed since the last save began. Null turns this trigger off."""
    at_end: bool = True
    """Save the last step. Turn it off only for a run whose result you do not need."""
    keep_last: Positive = 2
    """How many of the newest checkpoints stay, permanent ones included."""
    keep_every_steps: Positive | None = None
    """Save at multiples of this step too, and keep those checkpoints for good."""
    staging_per_process: ByteSize = ByteSize(16 * 2**30)
    """The most host memory that a save in flight takes in each process."""


@dataclass(frozen=True)
class ExportConfig:
    """Where the launcher sends metrics, besides the run directory."""

    tensorboard: bool = False
    """Write event files under RUN_DIR/tensorboard. It needs the extra `tensorboard`."""
    wandb_project: str | None = None
    """Log to this project of Weights & Biases. It needs the extra `wandb`."""


@dataclass(frozen=True)
class LaunchConfig:
    """Everything about a run. Subclass it to add a section for your own trainer."""

    run: RunConfig = field(default_factory=RunConfig)
    cluster: ClusterConfig = field(default_factory=ClusterConfig)
    mesh: Mapping[str, int] = field(default_factory=lambda: {"data": -1, "expert": 1})
    """Ordered axes and their sizes. One may be -1, and takes the devices that are left."""
    allocator: AllocatorConfig = field(default_factory=AllocatorConfig)
    env: Mapping[str, str | None] = field(default_factory=dict)
    """Variables for every worker, as text. Null removes a variable."""
    env_from_shell: tuple[str, ...] = ()
    """More names to take from the launching shell."""
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    offload: OffloadConfig = field(default_factory=OffloadConfig)
    memory: MemoryConfig = field(default_factory=MemoryConfig)
    faults: FaultsConfig = field(default_factory=FaultsConfig)
    watch: WatchConfig = field(default_factory=WatchConfig)
    export: ExportConfig = field(default_factory=ExportConfig)
    trainer: TrainerConfig = field(default_factory=TrainerConfig)
