"""Metrics as the real TensorBoard and the real client of Weights & Biases, offline, read them."""

import json
import os
import re
import signal
import sys
from pathlib import Path

import psutil
import pytest
from support.harness import ALONE, program
from support.namespaces import ISOLATED, can_isolate
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import grug

WATCH = r"watch.step_pattern=step (?P<step>\d+) loss (?P<loss>\S+)"
PROGRAMS = Path(__file__).parent / "programs"


def test_metrics_reach_both_and_a_restart_replaces_the_steps_that_it_does_again(cli):
    if can_isolate():
        cli.program = [*ISOLATED, *cli.program]
    wandb = ["export.wandb_project=moe", "env.WANDB_MODE=offline", "env.WANDB_ERROR_REPORTING=false"]
    wandb += [f"env.WANDB_{name}_DIR={cli.folder}" for name in ("CACHE", "CONFIG", "DATA")]
    text = cli.run(*ALONE, WATCH, "export.tensorboard=true", *wandb, *program(PROGRAMS / "repeats_two_steps.py"))
    assert "has them all" not in text

    board = EventAccumulator(f"{cli.run_dir}/tensorboard").Reload()
    expected = [(1, 1), (2, 2), (3, 3.5), (4, 4.5), (5, 5.5), (6, 6.5)]
    assert [(event.step, event.value) for event in board.Scalars("train/loss")] == expected

    (stored,) = cli.folder.glob("wandb/offline-run-*/*.wandb")
    assert stored.stem == f"run-grug-{json.loads(Path(cli.run_dir, 'run.json').read_text())['id']}"
    losses = re.findall(rb"train/loss\x82\x01.([\d.]+)", stored.read_bytes())
    assert list(map(float, losses)) == [1, 2, 3, 4, 3.5, 4.5, 5.5, 6.5]


def test_the_run_goes_on_when_the_export_dies(cli):
    run = cli.launch(*ALONE, "export.tensorboard=true", *program(PROGRAMS / "wait_for_go.py"))
    run.expect("read back")
    children = psutil.Process(run.process.pid).children(recursive=True)
    (export,) = [child for child in children if "grug.report.export" in child.cmdline()]
    os.kill(export.pid, signal.SIGKILL)
    run.expect("the process that exports metrics has ended")
    (cli.folder / "go").touch()
    run.finish()


def test_a_missing_package_is_named_before_anything_is_created(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(grug.ConfigError, match=r"grug-launch\[wandb\]"):
        grug.run(grug.load("tiny", [f"run.dir={tmp_path}/run", "export.wandb_project=moe"]))
    assert not list(tmp_path.iterdir())
