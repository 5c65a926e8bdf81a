"""The layers of a worker's environment, and their merge."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import IntEnum
from typing import TYPE_CHECKING

from grug.config.env import variables

if TYPE_CHECKING:
    pass

_CAPTURED_PREFIXES = ("XLA_", "JAX_", "NCCL_", "MALLOC_")
_CAPTURED = ("LIBTPU_INIT_ARGS", "LD_PRELOAD")

# These describe the launching process: its platform, its devices, and its place in some other job.
_BANNED_PREFIXES = ("GRUG_", "JAX_COORDINATOR_", "OMPI_COMM_WORLD_", "PMI_", "PMIX_")
_BANNED = frozenset(
    {"JAX_PLATFORMS", "JAX_PLATFORM_NAME", "JAX_NUM_CPU_DEVICES", "JAX_LOCAL_DEVICE_IDS"}
    | {"CUDA_VISIBLE_DEVICES", "NVIDIA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"}
    | {"GPU_DEVICE_ORDINAL", "TPU_VISIBLE_CHIPS", "TPU_VISIBLE_DEVICES"}
    | {"JAX_CUDA_VISIBLE_DEVICES", "JAX_ROCM_VISIBLE_DEVICES"}
    | {"RANK", "LOCAL_RANK", "NODE_RANK", "GROUP_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "NNODES"}
    | {"MASTER_ADDR", "MASTER_PORT", "JAX_PROCESS_ID", "JAX_PROCESS_INDEX", "JAX_PROCESS_COUNT", "JAX_NUM_PROCESSES"}
    | {"SLURM_PROCID", "SLURM_LOCALID", "SLURM_NODEID", "SLURM_NTASKS"}
)


class Layer(IntEnum):
    """From weakest to strongest. Run directories store these numbers."""

    DEFAULT = 1
    PROFILE = 2
    NODE = 3
    CONFIG = 4
    SHELL = 5
    COMMAND_LINE = 6


@dataclass(frozen=True)
class EnvSetting:
    """What one source says about one variable."""

    name: str
    value: str | None
    """None removes the variable. The value of a secret is kept elsewhere, and is a mask here."""
    origin: str
    layer: Layer
    policy: bool = False
    """An option of MALLOC_CONF that was given as an `allocator` setting."""


@dataclass(frozen=True)
class Part:
    """A variable's value, or one flag, option or library of a variable that merges."""

    key: str
    """Empty where the variable is replaced whole."""
    value: str | None
    """None where the variable was removed."""
    origin: str
    overrode: tuple[tuple[str | None, str], ...]
    """The different values that lost, with their origins, strongest first."""
    text: str
    layer: Layer


def is_banned(name: str) -> bool:
    return name in _BANNED or name.startswith(_BANNED_PREFIXES)


def is_captured(name: str) -> bool:
    """Whether the shell layer takes this name without being asked."""
    return (name in _CAPTURED or name.startswith(_CAPTURED_PREFIXES)) and not is_banned(name)


def merge_settings(settings: Iterable[EnvSetting]) -> dict[str, tuple[Part, ...]]:
    """The parts of each variable. The settings come weakest first."""
    by_name: dict[str, list[EnvSetting]] = {}
    for setting in settings:
        by_name.setdefault(setting.name, []).append(setting)
    return {name: _merge_variable(name, given) for name, given in by_name.items()}


def _merge_variable(name: str, settings: list[EnvSetting]) -> tuple[Part, ...]:
    parts: dict[str, Part] = {}
    for index, setting in enumerate(settings):
        if setting.value is None:
            lost = tuple((part.text, part.origin) for part in parts.values() if part.value is not None)
            # The allocator policy has settings of its own, and outlives a removal of MALLOC_CONF.
            policy = _merge_variable(name, [earlier for earlier in settings[:index] if earlier.policy]) if index else ()
            parts = {part.key: part for part in policy} or {"": Part("", None, setting.origin, lost, "", setting.layer)}
            continue
        if variables.is_merged(name):
            parts.pop("", None)
        given = {}
        for key, value, text in variables.split(name, setting.value):
            old = parts.get(key)
            beaten = () if old is None else (((old.value, old.origin),) if old.value != value else ()) + old.overrode
            given[key] = Part(key, value, setting.origin, beaten, text, setting.layer)
        # The loader prefers the library that comes first.
        parts = given | parts | given if name == "LD_PRELOAD" else parts | given
    return tuple(parts.values())


def text_of(name: str, parts: Iterable[Part]) -> str | None:
    """The variable's value, or None if it is removed."""
    parts = tuple(parts)
    return None if parts and parts[0].value is None else variables.join(name, (part.text for part in parts))
