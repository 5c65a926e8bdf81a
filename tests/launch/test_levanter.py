"""What launch/levanter.yaml hands to Levanter. test_levanter_runs.py has the real Levanter."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from support.harness import ROOT

import grug
from grug.planning.unused import unused_settings

PROGRAMS = Path(__file__).parent / "programs"
RECIPE = str(ROOT / "launch" / "levanter.yaml")


def flags_of(worker, folder):
    """Run a worker's command, with a train_lm that prints its arguments."""
    (folder / "launch").symlink_to(ROOT / "launch")
    (folder / "levanter" / "main").mkdir(parents=True)
    (folder / "levanter" / "main" / "train_lm.py").symlink_to(PROGRAMS / "print_arguments.py")
    words = json.loads(subprocess.check_output(worker.command, cwd=folder))
    assert words[:2] == ["--config_path", "train_lm.yaml"]
    return {key.removeprefix("--"): json.loads(value) for key, value in (word.split("=", 1) for word in words[2:])}


def plan(*overrides):
    return grug.plan(grug.load(RECIPE, [f"env.LEVANTER_PYTHON={sys.executable}", *overrides]))


def test_a_gpu_rank_gets_its_place_its_device_and_the_cadence(tmp_path):
    worker = plan(
        *("cluster.accelerator=gb200", "cluster.nodes=2", "run.name=010", "run.dir=gs://bucket/a", "run.steps=5e4"),
        *("run.seed=7", "checkpoint.every_time=1h", "checkpoint.keep_last=1", "checkpoint.keep_every_steps=6000"),
        *("checkpoint.staging_per_process=1GiB", "offload.activations=true"),
    ).workers[5]
    assert worker.env["CUDA_VISIBLE_DEVICES"] == "1"
    assert flags_of(worker, tmp_path) == {
        "trainer.id": "010",
        "trainer.num_train_steps": 50_000,
        "trainer.seed": 7,
        "trainer.require_accelerator": True,
        "trainer.distributed.coordinator_address": "{grug.coordinator}",
        "trainer.distributed.num_processes": 8,
        "trainer.distributed.process_id": 5,
        "trainer.distributed.local_device_ids": [0],
        "trainer.checkpointer.base_path": "gs://bucket/a/levanter",
        "trainer.checkpointer.append_run_id_to_base_path": False,
        "trainer.checkpointer.temporary_base_path": None,
        "trainer.checkpointer.save_interval": "1h",
        "trainer.checkpointer.keep_last_temporary_checkpoints": 1,
        "trainer.checkpointer.keep": [{"every": 6000}],
        "trainer.checkpointer.write.max_staged_host_bytes": 2**30,
        "model.gradient_checkpointing": "offload",
    }


def test_a_tpu_host_is_one_rank_and_a_trigger_can_be_off(tmp_path):
    off = ("checkpoint.every_time=null", "checkpoint.keep_every_steps=null")
    flags = flags_of(plan("cluster.accelerator=v5p", "cluster.nodes=4", *off).workers[3], tmp_path)
    assert (flags["trainer.distributed.process_id"], flags["trainer.distributed.num_processes"]) == (3, 4)
    assert flags["trainer.require_accelerator"] is True
    assert (flags["trainer.checkpointer.save_interval"], flags["trainer.checkpointer.keep"]) == (None, [])
    assert "model.gradient_checkpointing" not in flags


@pytest.mark.parametrize("override", ["checkpoint.every_steps=5", "offload.optimizer=true", "mesh.expert=1"])
def test_a_setting_that_levanter_lacks_is_named(override):
    assert unused_settings(grug.load(RECIPE, [override])) == [override.partition("=")[0]]
