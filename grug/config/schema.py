"""`LaunchConfig`, the root of the sections. Stored runs name this module, so the class must stay here."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from grug.config.sections.alerts import AlertsConfig
from grug.config.sections.checkpoint import CheckpointConfig
from grug.config.sections.cluster import ClusterConfig
from grug.config.sections.faults import FaultsConfig, WatchConfig
from grug.config.sections.memory import AllocatorConfig, MemoryConfig, OffloadConfig
from grug.config.sections.recovery import RecoveryConfig
from grug.config.sections.run import ExportConfig, RunConfig
from grug.config.sections.trainer import TrainerConfig
from grug.config.sections.workers import WorkerGroupConfig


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
    # Keyword-only, so that the fields of a user's subclass keep their positions.
    recovery: RecoveryConfig = field(default_factory=RecoveryConfig, kw_only=True)
    alerts: AlertsConfig = field(default_factory=AlertsConfig, kw_only=True)
    workers: Mapping[str, WorkerGroupConfig | None] = field(default_factory=dict, kw_only=True)
    """Named groups of workers with an `env` and an `allocator` of their own. Null removes a group."""


def recovery_of(config: LaunchConfig) -> RecoveryConfig:
    """A user's subclass may have had a `recovery` of its own before grug did. That stays theirs."""
    return config.recovery if isinstance(config.recovery, RecoveryConfig) else RecoveryConfig()


def alerts_of(config: LaunchConfig) -> AlertsConfig:
    """As `recovery_of`."""
    return config.alerts if isinstance(config.alerts, AlertsConfig) else AlertsConfig()


def workers_of(config: LaunchConfig) -> dict[str, WorkerGroupConfig]:
    """As `recovery_of`."""
    groups = config.workers if isinstance(config.workers, Mapping) else {}
    return {name: group for name, group in groups.items() if isinstance(group, WorkerGroupConfig)}
