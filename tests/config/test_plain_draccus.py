"""grug's own classes in draccus itself."""

import json
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

import draccus
import pytest
import yaml
from support.draccus_recipe import Optimizer, Precision, Sgd

import grug
from grug.config.parsing.sources import presets


@dataclass(frozen=True)
class MyRun(grug.RunConfig):
    precision: Precision = Precision.HALF
    optimizer: Optimizer = field(default_factory=Sgd)


@dataclass(frozen=True)
class Mine(grug.LaunchConfig):
    run: MyRun = field(default_factory=MyRun)


def test_flags_take_grugs_units():
    words = ["--checkpoint.every_time=30m", "--checkpoint.staging_per_process", "1.5GiB", "--faults.step_timeout=90s"]
    config = draccus.parse(grug.LaunchConfig, args=[*words, "--trainer.model.layers=3"])
    assert config.checkpoint == grug.CheckpointConfig(every_time=1800, staging_per_process=3 * 2**29)
    assert (type(config.checkpoint.every_time), config.trainer.model.layers) == (grug.Duration, 3)
    with pytest.raises(draccus.ParsingError, match="Give a unit"):
        draccus.parse(grug.LaunchConfig, args=["--checkpoint.every_time=30"])


def test_draccuss_help_lists_the_keys(capsys):
    with pytest.raises(SystemExit):
        draccus.parse(grug.LaunchConfig, args=["--help"])
    assert "--checkpoint.every_time" in capsys.readouterr().out


@pytest.mark.parametrize("name", presets())
def test_a_config_survives_draccus_and_its_dump_is_a_file_for_grug(write, name):
    group = ["workers.a.ranks=[0, 2-3]", "workers.a.allocator.arenas=3", "workers.b.hosts=gpu-*", "workers.b.env.A=1"]
    config = grug.load(name, [*group, "run.time_limit=1h30m"], schema=Mine, shell={}).config
    assert draccus.decode(Mine, json.loads(json.dumps(draccus.encode(config)))) == config
    for omit_defaults in (False, True):
        text = draccus.dump(config, omit_defaults=omit_defaults, sort_keys=False)
        assert "time_limit: 1h30m" in text
        assert grug.load(write(text), schema=Mine, shell={}).config == config
    assert draccus.load(Mine, write(draccus.dump(config))) == config


def test_a_number_that_python_gives_for_a_duration_is_dumped_with_its_unit():
    assert draccus.encode(grug.CheckpointConfig(every_time=1800))["every_time"] == "30m"


def test_a_script_needs_only_to_name_one_of_grugs_classes():
    script = Path(__file__).with_name("programs") / "plain_draccus.py"
    result = subprocess.run([sys.executable, script, "--checkpoint.every_time=90m"], capture_output=True, text=True)
    checkpoint = yaml.safe_load(result.stdout)["checkpoint"]
    assert (checkpoint["every_time"], checkpoint["staging_per_process"]) == ("1h30m", "16GiB"), result.stderr
