import json
import os
import re
import subprocess
import sys

import pytest

from grug.cli.arguments import Arguments, parse
from grug.cli.plan import main
from grug.config.env.layers import is_captured
from grug.errors import ConfigError

FLAGS = {"--json": False, "--rank": True}


@pytest.fixture(autouse=True)
def clean_shell(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    for name in filter(is_captured, list(os.environ)):
        monkeypatch.delenv(name)


def test_flags_and_overrides_come_in_any_order():
    argv = "a.b=1 --json --mesh.data -1 --config_path tiny --rank 2 --env.XLA_FLAGS --xla_a=1 -- python --json a.b=2"
    assert parse(argv.split(), flags=FLAGS) == Arguments(
        positionals=["tiny"],
        overrides=["a.b=1", "mesh.data=-1", "env.XLA_FLAGS=--xla_a=1"],
        command=("python", "--json", "a.b=2"),
        flags={"--json": True, "--rank": "2"},
        every={"--rank": ["2"]},
    )


def test_a_path_with_an_equals_sign_is_not_an_override(tmp_path):
    (tmp_path / "lr=0.1.yaml").touch()
    assert parse(["lr=0.1.yaml", "runs/lr=0.1"], flags={}).positionals == ["lr=0.1.yaml", "runs/lr=0.1"]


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
def test_bad_usage_says_what_to_type(argv, message):
    with pytest.raises(ConfigError, match=re.escape(message)):
        main(argv.split())


def test_a_plan_shows_each_part_once_with_its_origin(monkeypatch, capsys):
    monkeypatch.setenv("MALLOC_CONF", "dirty_decay_ms:0")
    assert main(["tiny", "--env.WANDB_API_KEY=abc123"]) == 0
    out = capsys.readouterr().out
    assert out.startswith("2 workers on 1 cpu node, mesh data=1 expert=4\n")
    assert re.search(r"dirty_decay_ms:0 +shell \(over 10000, default\)", out)
    assert len(re.findall(r"narenas:2 +default", out)) == 1
    assert "WANDB_API_KEY" in out and "abc123" not in out


def test_json_is_alone_on_stdout_and_nothing_is_created(capsys, tmp_path):
    main(["tiny", "--json", "checkpoint.every_steps=7", "cluster.backend=local", "cluster.address=auto"])
    out, err = capsys.readouterr()
    document = json.loads(out)
    assert document["config"]["checkpoint"]["every_steps"] == 7
    assert document["origins"]["checkpoint.every_steps"] == "command line"
    assert document["model"]["parameters"] > document["model"]["active_parameters"] > 0
    assert [(worker["rank"], worker["node"]) for worker in document["workers"]] == [(0, 0), (1, 0)]
    assert err.startswith("warning: command line: cluster.address is not used")
    assert not list(tmp_path.iterdir())


def test_planning_imports_neither_jax_nor_ray_and_a_supervisor_imports_no_parser(request):
    script = """
import sys, grug.planning.plan
assert not {"draccus", "yaml", "fsspec"} & set(sys.modules)
from grug.cli.plan import main
main(["tiny"])
assert not {"jax", "ray", "numpy"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=request.config.rootpath)
