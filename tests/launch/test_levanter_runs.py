"""The real Levanter through launch/levanter.yaml, on CPU. `scripts/test-optional levanter` runs these."""

import json
import os
import shutil
import signal
import subprocess

import pytest
from support.harness import eventually
from support.peers import MOE, assert_a_worker_starts_with, digests_by, launch_levanter

PYTHON = os.environ.get("GRUG_TEST_LEVANTER_PYTHON")

pytestmark = [
    pytest.mark.skipif(not PYTHON, reason="needs Levanter: scripts/test-optional levanter"),
    pytest.mark.timeout(900),
]


def test_a_killed_rank_and_a_stopped_run_both_resume_from_the_newest_checkpoint(cli):
    without_grug = subprocess.run([PYTHON, "-I", "-m", "grug"], capture_output=True, text=True)
    assert without_grug.returncode == 1 and without_grug.stderr.endswith("No module named grug\n")
    run = launch_levanter(
        cli, PYTHON, MOE, "cluster.processes_per_node=2", "run.steps=1e6", "checkpoint.keep_every_steps=10"
    )
    run.expect(r"\[rank 0\] train: 1/")
    saved = eventually(cli.saved_steps, "a checkpoint")[-1]
    workers = cli.status()["workers"]
    policy = {"kind": "jemalloc", "dirty_decay_ms": 10000, "arenas": 2, "reuse_large": True}
    assert [{key: worker["allocator"][key] for key in policy} for worker in workers] == [policy] * 2
    os.kill(workers[1]["pid"], signal.SIGKILL)

    # Levanter's step-N holds N + 1 steps.
    (done,) = map(int, set(run.expect(r"Resuming training from step (\d+)", times=2)))
    assert done > saved
    eventually(lambda: cli.saved_steps()[-1] > done, "a checkpoint of the second attempt")
    assert (cli.status()["attempts"], cli.status()["resumed_from"]) == (2, done - 1)
    assert [(failure["rank"], failure["kind"]) for failure in cli.report()["failures"]] == [(1, "killed")]
    cli("stop", cli.run_dir)
    run.finish(75)

    newest = cli.saved_steps()[-1]
    text = cli("resume", cli.run_dir, f"run.steps={newest + 5}")
    assert text.count(f"Resuming training from step {newest + 1}\n") == 2
    assert (cli.status()["state"], cli.status()["step"], cli.saved_steps()[-1]) == ("finished", newest + 5, newest + 4)
    assert [step for step, _ in cli.losses()] == list(range(1, newest + 6))


def test_levanter_saves_by_time_and_takes_the_other_settings(cli):
    run = launch_levanter(
        cli,
        PYTHON,
        {"type": "llama"},
        *("run.name=010", "run.steps=6", "run.seed=7", "offload.activations=true", "checkpoint.every_time=1ms"),
        *("checkpoint.keep_last=3", "checkpoint.staging_per_process=1GiB"),
        tracker="json_logger",
    )
    run.expect(r"\[rank 0\] train: 1/")
    text = run.finish()
    parsed = json.loads(run.expect(r'\{"tracker": "json_logger", "event": "hparams".*')[0])["hparams"]
    trainer = parsed["trainer"]
    assert (trainer["id"], trainer["seed"], trainer["num_train_steps"]) == ("010", 7, 6)
    assert trainer["checkpointer"]["keep_last_temporary_checkpoints"] == 3
    assert trainer["checkpointer"]["write"]["max_staged_host_bytes"] == 2**30
    assert parsed["model"]["gradient_checkpointing"]["save_carries"] == "offload"
    assert "Saving temporary checkpoint at step 2." in text
    assert cli.saved_steps()[-1] == 5


def test_a_checkpoint_of_levanters_starts_a_worker_or_goes_on_under_the_recipe(cli):
    launch_levanter(cli, PYTHON, MOE, "cluster.processes_per_node=2", "run.steps=4").finish()
    step = cli.folder / "run/levanter/step-3"
    assert_a_worker_starts_with(cli, digests_by(PYTHON, "levanter", step), cli.folder / "run/levanter", 4)

    cli.run_dir = str(cli.folder / "moved")
    shutil.copytree(step, cli.folder / "moved/levanter/step-3")
    assert "Resuming training from step 4" in launch_levanter(cli, PYTHON, MOE, "run.steps=6").finish()
    assert [step for step, _ in cli.losses()] == [5, 6]
