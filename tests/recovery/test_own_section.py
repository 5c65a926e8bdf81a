"""A user's config class that had a `recovery` of its own before grug did."""

from dataclasses import dataclass, field

import pytest
from support.harness import ALONE, loop

import grug
from grug.config.resolved import Resolved


@dataclass(frozen=True)
class Retries:
    tries: int = 3


@dataclass(frozen=True)
class WithSection(grug.LaunchConfig):
    recovery: Retries = field(default_factory=Retries)


@dataclass(frozen=True)
class WithText(grug.LaunchConfig):
    recovery: str = "fast"


@pytest.mark.parametrize(("config", "stored"), [(WithSection(), {"tries": 3}), (WithText(), "fast")])
def test_it_is_planned_and_stored_as_before(config, stored):
    resolved = grug.load(config, shell={})
    assert grug.plan(resolved).to_json()["config"]["recovery"] == stored
    again = Resolved.from_json(resolved.to_json())
    assert Resolved.from_json(again.to_json(), schema=type(config)).config.recovery == config.recovery


@pytest.mark.slow
def test_it_runs(tmp_path):
    resolved = grug.load(
        WithText(),
        [*ALONE, "cluster.devices_per_process=2", f"run.dir={tmp_path}", "run.steps=2"],
        command=tuple(loop()[1:]),
    )
    assert grug.run(resolved).step == 2
