import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from grug.cli.arguments import Arguments, parse
from grug.cli.commands import COMMANDS
from grug.cli.main import main
from grug.config.env.layers import is_captured


@pytest.fixture(autouse=True)
def clean_shell(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    for name in filter(is_captured, list(os.environ)):
        monkeypatch.delenv(name)


def test_flags_and_overrides_come_in_any_order():
    argv = "a.b=1 --json --mesh.data -1 --config_path tiny --diff 2 --env.XLA_FLAGS --xla_a=1 -- python --json a.b=2"
    arguments = parse(COMMANDS["plan"], argv.split())
    assert arguments == Arguments(
        positionals=["tiny"],
        overrides=["a.b=1", "mesh.data=-1", "env.XLA_FLAGS=--xla_a=1"],
        worker_command=("python", "--json", "a.b=2"),
        flag_values={"--json": [True], "--diff": ["2"]},
    )
    assert arguments.flags == {"--json": True, "--diff": "2"}


def test_a_path_with_an_equals_sign_is_not_an_override(tmp_path):
    (tmp_path / "lr=0.1.yaml").touch()
    assert parse(COMMANDS["plan"], ["lr=0.1.yaml", "runs/lr=0.1"]).positionals == ["lr=0.1.yaml", "runs/lr=0.1"]


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        ("tiny --jsno", "Did you mean --json?"),
        ("tiny --steps 5", "Did you mean --run.steps?"),
        ("tiny --run.name --json", "--run.name needs a value"),
        ("tiny --run.name --run.seed=1", "--run.name needs a value"),
        ("tiny --json=no", "takes no value"),
        ("tiny --", "Nothing follows"),
        ("tiny python train.py", "put a command after `--`"),
        ("--json", "No config is given"),
        ("tinny", "Did you mean tiny?"),
    ],
)
def test_bad_usage_says_what_to_type(argv, message, capsys):
    assert main(["plan", *argv.split()]) == 2
    assert message in capsys.readouterr().err


def test_a_plan_shows_each_part_once_with_its_origin(monkeypatch, capsys):
    monkeypatch.setenv("MALLOC_CONF", "dirty_decay_ms:0")
    assert main(["plan", "tiny", "--env.WANDB_API_KEY=abc123"]) == 0
    out = capsys.readouterr().out
    assert out.startswith("2 workers on 1 cpu node, mesh data=1 expert=4\n")
    assert re.search(r"dirty_decay_ms:0 +shell \(over 10000, default\)", out)
    assert len(re.findall(r"narenas:2 +default", out)) == 1
    assert "WANDB_API_KEY" in out and "abc123" not in out


def test_json_is_alone_on_stdout_and_nothing_is_created(capsys, tmp_path):
    main(["plan", "tiny", "--json", "checkpoint.every_steps=7", "cluster.backend=local", "cluster.address=auto"])
    out, err = capsys.readouterr()
    document = json.loads(out)
    assert document["config"]["checkpoint"]["every_steps"] == 7
    assert document["origins"]["checkpoint.every_steps"] == "command line"
    assert document["model"]["parameters"] > document["model"]["active_parameters"] > 0
    assert [(worker["rank"], worker["node"]) for worker in document["workers"]] == [(0, 0), (1, 0)]
    assert err.startswith("warning: command line: cluster.address is not used")
    assert not list(tmp_path.iterdir())


def test_planning_imports_neither_jax_nor_ray_and_a_supervisor_imports_no_parser():
    subprocess.run([sys.executable, Path(__file__).with_name("plan_imports.py")], check=True)


def test_a_plan_and_a_diff_show_sizes_and_durations_as_people_write_them(capsys):
    words = ["checkpoint.staging_per_process=1610612736", "cluster.host_memory_per_node=890GB", "run.time_limit=48h"]
    words += ["checkpoint.every_time=5400s", "faults.node_timeout=0.25s"]
    for more in ([], ["--diff", "tiny"]):
        assert main(["plan", "tiny", *words, *more]) == 0
        assert {"1.5GiB", "890GB", "2d", "1h30m", "250ms"} <= set(capsys.readouterr().out.split())
    main(["plan", "tiny", *words, "--json"])
    checkpoint = json.loads(capsys.readouterr().out)["config"]["checkpoint"]
    assert (checkpoint["staging_per_process"], checkpoint["every_time"]) == (1610612736, "90m")


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["tiny"], []),
        (["hero"], ["sample text", "relative path"]),
        (["tiny", "cluster.address=auto", "run.dir=s3://bucket/a"], ["sample text"]),
        (["tiny", "cluster.address=auto", "--", "train"], ["relative path"]),
        (["hero", "run.dir=/shared/a", "trainer.data.paths=s3://bucket/text"], []),
    ],
)
def test_a_plan_for_a_cluster_warns_of_what_only_suits_a_trial(capsys, words, expected):
    assert main(["plan", *words]) == 0
    assert re.findall("sample text|relative path", capsys.readouterr().err) == expected
