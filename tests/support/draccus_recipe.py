"""A config as draccus's users write them."""

import enum
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from typing import Generic, Literal, TypeVar

import draccus

import grug

T = TypeVar("T")


@dataclass(frozen=True)
class Schedule(draccus.PluginRegistry, discover_packages_path="support.schedule_plugins"):
    warmup: int | float = 0.01


@Schedule.register_subclass("constant")
@dataclass(frozen=True)
class Constant(Schedule):
    pass


@dataclass(frozen=True)
class Optimizer(draccus.ChoiceRegistry):
    rate: float = 0.1
    """The peak."""
    schedule: Schedule = field(default_factory=Constant)


@Optimizer.register_subclass("adam")
@dataclass(frozen=True)
class Adam(Optimizer):
    beta1: float = 0.9  # the decay of the first moment
    decay: float = 0.01


@Optimizer.register_subclass("sgd")
@dataclass(frozen=True)
class Sgd(Optimizer):
    momentum: float = 0.0
    decay: float = 0.0

    def __post_init__(self):
        if self.momentum >= 1:
            raise ValueError("a momentum of 1 never settles")


class Precision(enum.Enum):
    HALF = "bf16"
    FULL = "f32"


class Level(enum.IntEnum):
    LOW = 1
    HIGH = 2


class Version:
    """It has a decoder, and neither an encoder nor equality."""

    def __init__(self, text):
        self.parts = text.split(".")
        if not all(part.isdigit() for part in self.parts):
            raise ValueError("give numbers with dots between")


@dataclass(frozen=True)
class Window:
    """Its decoder takes a number, or keys."""

    before: int = 0
    after: int = 0


def decode_window(raw):
    if isinstance(raw, dict) and list(raw) != ["both"]:
        return Window(**raw)
    both = raw["both"] if isinstance(raw, dict) else raw
    return Window(both + 0, both)


draccus.decode.register(Version, Version)
draccus.decode.register(Window, decode_window)
draccus.decode.register(timedelta, lambda raw: timedelta(minutes=int(raw.removesuffix("m"))))
draccus.encode.register(timedelta, lambda value: f"{value.seconds // 60}m")


@dataclass(frozen=True)
class Folder:
    path: Path
    weight: float = 1.0


@dataclass(frozen=True)
class Hub:
    name: str
    weight: float = 1.0


@dataclass
class Box(Generic[T]):
    content: T


@dataclass
class Things:
    precision: Precision = Precision.HALF
    level: Level | None = None
    cache: Path = Path("cache")
    batch: int | str = "auto"
    layers: list[str] | str | None = None
    clip: Window | int | bool = False
    mode: Literal["all"] | int = "all"
    pause: grug.Duration | int = 0
    version: Version = field(default_factory=lambda: Version("0.1"))
    window: Window = Window(1, 2)
    interval: timedelta = timedelta(minutes=5)
    source: Folder | Hub | None = None
    shape: tuple[int, str] = (1, "a")
    tags: set[str] = field(default_factory=set)
    batch_at: dict[int, int] = field(default_factory=dict)
    by_precision: dict[Precision, Path] = field(default_factory=dict)
    others: list[Optimizer] = field(default_factory=list)
    by_part: dict[str, Optimizer] = field(default_factory=dict)
    second: Optimizer | None = None
    box: Box[int] | None = None
    steps: int = None
    limit: float = math.inf
    activation: Callable = math.tanh


@dataclass(frozen=True)
class Recipe(grug.LaunchConfig):
    optimizer: Optimizer = field(default_factory=lambda: Adam(rate=0.5))
    things: Things = field(default_factory=Things)
