"""Launch expert-parallel JAX training on Ray.

`load` resolves a config, `plan` shows what it would run, and `run` or `submit` starts it. A training script
uses `Worker` for its steps and checkpoints, and any script can `restore` one. Only the names in `__all__` are public.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from grug.cli.recipe import main as main
    from grug.config.loading import load as load
    from grug.config.reference import json_schema as json_schema
    from grug.config.schema import LaunchConfig as LaunchConfig
    from grug.config.sections.alerts import AlertsConfig as AlertsConfig
    from grug.config.sections.checkpoint import CheckpointConfig as CheckpointConfig
    from grug.config.sections.cluster import AcceleratorProfileConfig as AcceleratorProfileConfig
    from grug.config.sections.cluster import ClusterConfig as ClusterConfig
    from grug.config.sections.data import DataConfig as DataConfig
    from grug.config.sections.data import EvalConfig as EvalConfig
    from grug.config.sections.data import SourceConfig as SourceConfig
    from grug.config.sections.faults import FaultsConfig as FaultsConfig
    from grug.config.sections.faults import WatchConfig as WatchConfig
    from grug.config.sections.memory import AllocatorConfig as AllocatorConfig
    from grug.config.sections.memory import MemoryConfig as MemoryConfig
    from grug.config.sections.memory import OffloadConfig as OffloadConfig
    from grug.config.sections.recovery import RecoveryConfig as RecoveryConfig
    from grug.config.sections.run import ExportConfig as ExportConfig
    from grug.config.sections.run import RunConfig as RunConfig
    from grug.config.sections.trainer import ModelConfig as ModelConfig
    from grug.config.sections.trainer import OptimizerConfig as OptimizerConfig
    from grug.config.sections.trainer import TrainerConfig as TrainerConfig
    from grug.config.sections.workers import GroupAllocatorConfig as GroupAllocatorConfig
    from grug.config.sections.workers import WorkerGroupConfig as WorkerGroupConfig
    from grug.config.units import ByteSize as ByteSize
    from grug.config.units import Duration as Duration
    from grug.errors import ConfigError as ConfigError
    from grug.errors import LaunchError as LaunchError
    from grug.errors import RunFailed as RunFailed
    from grug.launcher.launch import run as run
    from grug.launcher.submission import submit as submit
    from grug.offload.memory import on_host as on_host
    from grug.offload.pieces import update_in_pieces as update_in_pieces
    from grug.offload.reference import Reference as Reference
    from grug.planning.plan import plan as plan
    from grug.reading.entry import restore as restore
    from grug.worker.worker import Worker as Worker

# Each name is imported on first use, so that planning loads neither JAX nor Ray.
_EXPORTS = {
    "grug.cli.recipe": ["main"],
    "grug.config.loading": ["load"],
    "grug.config.reference": ["json_schema"],
    "grug.config.schema": ["LaunchConfig"],
    "grug.config.sections.alerts": ["AlertsConfig"],
    "grug.config.sections.checkpoint": ["CheckpointConfig"],
    "grug.config.sections.cluster": ["AcceleratorProfileConfig", "ClusterConfig"],
    "grug.config.sections.data": ["DataConfig", "EvalConfig", "SourceConfig"],
    "grug.config.sections.faults": ["FaultsConfig", "WatchConfig"],
    "grug.config.sections.memory": ["AllocatorConfig", "MemoryConfig", "OffloadConfig"],
    "grug.config.sections.recovery": ["RecoveryConfig"],
    "grug.config.sections.run": ["ExportConfig", "RunConfig"],
    "grug.config.sections.trainer": ["ModelConfig", "OptimizerConfig", "TrainerConfig"],
    "grug.config.sections.workers": ["GroupAllocatorConfig", "WorkerGroupConfig"],
    "grug.config.units": ["ByteSize", "Duration"],
    "grug.errors": ["ConfigError", "LaunchError", "RunFailed"],
    "grug.launcher.launch": ["run"],
    "grug.launcher.submission": ["submit"],
    "grug.offload.memory": ["on_host"],
    "grug.offload.pieces": ["update_in_pieces"],
    "grug.offload.reference": ["Reference"],
    "grug.planning.plan": ["plan"],
    "grug.reading.entry": ["restore"],
    "grug.worker.worker": ["Worker"],
}
_MODULE_OF = {name: module for module, names in _EXPORTS.items() for name in names}

__all__ = sorted(_MODULE_OF)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'grug' has no attribute {name!r}")
    if _MODULE_OF[name].startswith("grug.config."):
        # Not with the classes themselves, since the command line and the supervisors start faster without draccus.
        importlib.import_module("grug.config.draccus_codecs")
    return getattr(importlib.import_module(_MODULE_OF[name]), name)


def __dir__() -> list[str]:
    return __all__
