"""Settings for where the workers run."""

import re
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Annotated, Any, Literal

from grug.config.profiles import Profile, profile_of
from grug.config.sections.bounds import Bounds, Count, Positive
from grug.config.units import ByteSize
from grug.errors import ConfigError

EXCLUDE_KEY = "cluster.exclude_nodes"


@dataclass(frozen=True)
class AcceleratorProfileConfig:
    """Describes an accelerator that grug does not know, or corrects the profile of one that it does."""

    like: str | None = None
    """For an unknown one, the profile to start from. That gives its platform and its environment."""
    device_memory: Annotated[ByteSize, Bounds(above=0)] | None = None
    """The memory of one device, for `grug plan --fit`. An unknown GPU or TPU needs it."""
    devices_per_node: Positive | None = None
    """The GPUs or TPU chips of a node."""
    nvlink_nodes: Positive | None = None
    """How many nodes one NVLink domain can span."""
    peak_flops: Annotated[float, Bounds(above=0)] | None = None
    """One device's dense bfloat16 operations a second, such as 989e12, from which the built-in trainer reports MFU."""


@dataclass(frozen=True)
class ClusterConfig:
    """Where the workers run."""

    backend: Literal["ray", "local"] = "ray"
    """`local` runs on this machine, without Ray."""
    address: str | None = None
    """As for ray.init. Null starts a private Ray on this machine."""
    accelerator: str = "cpu"
    """The kind of device, which selects a profile: cpu, a100, h100, h200, b200, gb200, v4, v5e, v5p or v6e."""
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
    # Keyword-only, so that the fields of a user's subclass keep their positions.
    _: KW_ONLY
    spare_nodes: Count = 0
    """Nodes to hold in reserve, proven and with standbys ready, for one that is lost or left out."""
    min_nodes: Positive | None = None
    """With no node to take a lost one's place, go on with fewer, down to this. Null waits for a node."""
    exclude_nodes: tuple[str, ...] = ()
    """Nodes to leave out, by host name or address. Through `grug set` it moves a live run off them."""
    slurm: Mapping[str, Any] = field(default_factory=dict)
    """Options of sbatch for `grug submit --slurm`, such as {partition: gpu, time: "24:00:00"}."""
    accelerator_profile: AcceleratorProfileConfig = field(default_factory=AcceleratorProfileConfig)

    @property
    def profile(self) -> Profile:
        if (profile := profile_of(self.accelerator, vars(self.accelerator_profile))) is None:
            raise ConfigError(f"This release of grug has no profile for {self.accelerator}. Install the launcher's.")
        return profile

    def is_accelerator(self, label: str) -> bool:
        """Whether Ray's name for a node's devices, such as A100-80G, is this accelerator. A GB200 is no B200."""
        return re.search(rf"(?<![a-z]){re.escape(self.accelerator)}(?![0-9])", label, re.IGNORECASE) is not None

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
