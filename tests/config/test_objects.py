import json
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import pytest

from grug.config.loading import load
from grug.config.resolved import Resolved
from grug.config.schema import LaunchConfig
from grug.config.sections.checkpoint import CheckpointConfig
from grug.config.sections.memory import AllocatorConfig
from grug.config.sections.run import RunConfig
from grug.config.units import Duration
from grug.worker.config import worker_config


@dataclass(frozen=True)
class Source:
    path: str
    weight: float = 1.0


@dataclass(frozen=True)
class Mine:
    rate: float = 0.1
    pause: Duration | None = None
    sources: tuple[Source, ...] = ()
    held_out: Source | None = None
    options: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self):
        if self.rate == 13:
            raise ValueError("a rate of 13 diverges")


@dataclass(frozen=True)
class MyConfig(LaunchConfig):
    run: RunConfig = field(default_factory=lambda: RunConfig(steps=7))
    mine: Mine = field(default_factory=Mine)


def stored(resolved):
    return json.loads(json.dumps(resolved.to_json()))


def test_an_object_takes_the_shell_and_overrides_like_a_file():
    config = LaunchConfig(allocator=AllocatorConfig(arenas=4, dirty_decay_ms=5), run=RunConfig(command=["true"]))
    resolved = load(config, ["run.seed=3"], shell={"MALLOC_CONF": "dirty_decay_ms:0"})
    assert resolved.config.allocator == AllocatorConfig(arenas=4, dirty_decay_ms=0)
    assert resolved.config.run.command == ("true",)
    keys = ("allocator.arenas", "allocator.dirty_decay_ms", "allocator.muzzy_decay_ms", "run.seed")
    assert [resolved.origins[key] for key in keys] == ["config object", "shell", "default", "command line"]


def test_an_object_may_give_units_as_text():
    config = load(MyConfig(checkpoint=CheckpointConfig(staging_per_process="1GiB"), mine=Mine(pause="30m")), shell={})
    assert (config.config.checkpoint.staging_per_process, config.config.mine.pause) == (2**30, 1800)


def test_an_object_is_checked_as_strictly_as_a_file(refusal):
    lines = refusal(LaunchConfig(run=RunConfig(steps=0, seed=False), env={"A": 1})).splitlines()
    assert [line.split()[2] for line in lines] == ["run.steps=0", "run.seed=False", "env.A=1"]


def test_a_subclass_gets_files_overrides_and_origins(write):
    name = write("mine:\n  sources: [{path: a}, {path: b, weight: 2}]\n  options: {a.b: 1, c: {d: 010, e: no}}")
    resolved = load(
        name, ["mine.held_out.path=c", "mine.options.c.f=[1.5, true]", "run.seed=1"], schema=MyConfig, shell={}
    )
    options = {"a.b": 1, "c": {"d": "010", "e": "no", "f": [1.5, True]}}
    assert resolved.config.mine == Mine(sources=(Source("a"), Source("b", 2)), held_out=Source("c"), options=options)
    assert resolved.config.run.steps == 7
    assert resolved.origins["mine.sources"] == "my.yaml:2"
    assert Resolved.from_json(stored(resolved), schema=MyConfig) == resolved
    assert load(write(json.dumps(stored(resolved)["config"])), schema=MyConfig, shell={}).config == resolved.config


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("mine.rate=13", "a rate of 13 diverges"),
        ("mine.pause=30", "Give a unit"),
        ("mine.rat=1", "Did you mean mine.rate?"),
        ("mine.held_out.weight=1", "mine.held_out.path has no default"),
        ("mine.sources=[{weight: 1}]", "mine.sources.0.path has no default"),
    ],
)
def test_a_subclass_gets_clear_errors(refusal, override, message):
    (line,) = refusal(MyConfig(), [override]).splitlines()
    assert message in line


def test_a_subclass_that_cannot_be_read_says_why(refusal):
    class Undecorated(LaunchConfig):
        rate: float = 0.1

    @dataclass(frozen=True)
    class Untyped(LaunchConfig):
        hook: object = None

    assert "@dataclass(frozen=True)" in refusal(Undecorated())
    assert "Untyped.hook: a setting cannot have the type" in refusal(Untyped())


def test_a_users_section_survives_a_resume_without_their_class():
    data = stored(load(MyConfig(mine=Mine(rate=0.5)), shell={}))
    assert Resolved.from_json(data).to_json() == data
    assert load(Resolved.from_json(data), shell={}).to_json() == data


def test_a_stored_config_outlives_changes_to_the_settings():
    data = stored(load("tiny", shell={}))
    del data["config"]["checkpoint"]["keep_last"]
    data["config"]["checkpoint"]["from_a_later_release"] = 1
    resumed = load(Resolved.from_json(data), shell={})
    assert resumed.config.checkpoint.keep_last == CheckpointConfig().keep_last
    assert resumed.to_json()["config"]["checkpoint"]["from_a_later_release"] == 1


def test_a_worker_finds_the_users_class_or_stands_in_for_it(monkeypatch):
    data = stored(load(MyConfig(mine=Mine(rate=0.5, sources=[Source("a")], options={"items": 2})), shell={}))
    assert type(worker_config(data)) is MyConfig

    data["schema"]["module"] = "a_script_on_the_users_laptop"
    config = worker_config(data)
    assert isinstance(config, LaunchConfig) and not isinstance(config, MyConfig)
    assert (config.mine.rate, config.mine.sources[0].path, config.mine.options.items) == (0.5, "a", 2)

    monkeypatch.setattr(sys.modules["__main__"], "MyConfig", MyConfig, raising=False)
    assert type(worker_config(data)) is MyConfig


@dataclass(frozen=True)
class Quiet:
    rate: float = field(default=0.1, repr=False)


@dataclass(frozen=True)
class WithQuiet(LaunchConfig):
    quiet: Quiet = field(default_factory=Quiet)


def test_a_value_that_a_repr_leaves_out_is_not_taken_for_the_default():
    assert load(WithQuiet(quiet=Quiet(0.5)), shell={}).config.quiet.rate == 0.5
