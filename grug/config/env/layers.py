"""The layers of a worker's environment, which variables the shell may contribute, and the merge of the layers."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

from grug.config.env import variables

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
    group: str | None = None
    """The group of `workers` that it is for, if not for all."""
    level: int = 0
    """For a group, the number of the file or the command line that gave it. Two groups with one number are equals."""

    def to_json(self) -> dict[str, Any]:
        row = vars(self) | {"layer": int(self.layer)}
        return row if self.group is not None else {key: row[key] for key in row if key not in ("group", "level")}

    @staticmethod
    def from_json(row: Mapping[str, Any]) -> "EnvSetting":
        given = row["name"], row["value"], row["origin"], Layer(row["layer"]), row["policy"]
        return EnvSetting(*given, row.get("group"), row.get("level", 0))


@dataclass(frozen=True)
class Part:
    """A variable's value, or one flag, option or library of a variable that merges."""

    key: str
    """Empty where the variable is replaced whole."""
    value: str | None
    """None where the variable was removed."""
    origin: str
    overrode: tuple[tuple[str | None, str], ...]
    """The other values that weaker layers gave, with their origins, strongest first."""
    text: str
    layer: Layer
    group: str | None = None


def is_banned(name: str) -> bool:
    """Whether this variable never passes from the launching shell to the workers."""
    return name in _BANNED or name.startswith(_BANNED_PREFIXES)


def is_captured(name: str) -> bool:
    """Whether this variable passes from the launching shell to the workers without being in `env_from_shell`."""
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
            # Removing MALLOC_CONF keeps the options that were given as `allocator` settings.
            policy = _merge_variable(name, [earlier for earlier in settings[:index] if earlier.policy]) if index else ()
            removal = Part("", None, setting.origin, lost, "", setting.layer, setting.group)
            parts = {part.key: part for part in policy} or {"": removal}
            continue
        if variables.is_merged(name):
            parts.pop("", None)
        given = {}
        for key, value, text in variables.split(name, setting.value):
            old = parts.get(key)
            overrode = old.overrode if old else ()
            if old and old.value != value:
                overrode = ((old.value, old.origin), *overrode)
            given[key] = Part(key, value, setting.origin, overrode, text, setting.layer, setting.group)
        # The loader prefers the library that comes first, so in LD_PRELOAD the stronger layer goes in front.
        parts = given | parts | given if name == "LD_PRELOAD" else parts | given
    return tuple(parts.values())


def text_of(name: str, parts: Iterable[Part]) -> str | None:
    """The variable's value, or None if it is removed."""
    parts = tuple(parts)
    return None if parts and parts[0].value is None else variables.join(name, (part.text for part in parts))
