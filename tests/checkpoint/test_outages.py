"""Whole runs whose storage throttles, refuses, fills up or loses a record."""

import contextlib
import os
import signal
import time
from pathlib import Path

import pytest
from support.counting import allow, contents, counted_to, filled, kept
from support.harness import ALONE, LOCAL, eventually
from support.proxy import Proxy
from support.stored import unpack

from grug.storage import open_store

# Longer than a request is retried when it has no deadline of its own.
LONG_SECONDS = 12
ONLY_AT_THE_END = "checkpoint.every_steps=null"


def warning(cli, kind):
    return next((each for each in cli.status()["warnings"] if each["kind"] == kind), None)


def outlast(fault):
    fault.wait()
    began = time.monotonic()
    eventually(lambda: time.monotonic() - began > LONG_SECONDS)


def test_a_stop_during_throttling_keeps_all_the_training(cli, bucket, counter):
    allow(cli, 3)
    run = cli.launch(LOCAL, "run.steps=1000000", ONLY_AT_THE_END, *counter)
    eventually(lambda: "started" in run.text and cli.status()["step"] == 3)
    with bucket.proxy.answer(503, "PUT", "/checkpoints/") as throttled:
        stop = cli.start("stop", cli.run_dir)
        run.expect("all ranks save at the next step")
        allow(cli, 10**6)
        outlast(throttled)
        assert "SlowDown" in eventually(lambda: warning(cli, "saves_failing"))["message"]
    assert "stopped; its newest checkpoint is of step" in stop.finish()
    run.finish(75)
    status = cli.status()
    assert (cli.saved_steps(), status["warnings"], cli.report()["failed_saves"]) == ([status["step"]], [], [])
    assert cli.losses() == counted_to(status["step"])


def test_the_last_save_and_a_request_outlast_an_outage_of_the_whole_bucket(cli, bucket, counter):
    allow(cli, 3)
    run = cli.launch(LOCAL, "run.steps=4", ONLY_AT_THE_END, *counter)
    eventually(lambda: "started" in run.text and cli.status()["step"] == 3)
    with bucket.proxy.answer(503) as throttled:
        save = cli.start("save", cli.run_dir)
        save.expect("waiting for storage")
        outlast(throttled)
        throttled.stop()
        bucket.proxy.wait_for("PUT", "/requests/.*json")
    with bucket.proxy.answer(503) as throttled:
        allow(cli, 4)
        run.expect("waiting for storage")
        outlast(throttled)
    run.finish()
    assert "saved step 4" in save.finish()
    assert (cli.status()["state"], cli.losses()) == ("finished", counted_to(4))


def test_a_restart_waits_for_storage_while_nodes_prepare_and_while_ranks_restore(cli, bucket, counter):
    allow(cli, 2)
    run = cli.launch(LOCAL, "run.steps=4", "checkpoint.every_steps=2", "faults.max_restarts=1", *counter)
    run.expect("saved step 2")
    pid = eventually(lambda: cli.status()["workers"][1]["pid"])
    before = contents(open_store(cli.run_dir), "checkpoints")
    with bucket.proxy.answer(503, "GET", r"/checkpoints/[^?]*$") as restoring:
        with bucket.proxy.answer(503, "GET", "/attempts/0*2/attempt.json") as preparing:
            os.kill(pid, signal.SIGKILL)
            outlast(preparing)
        outlast(restoring)
    run.expect("resumed from step 2")
    assert contents(open_store(cli.run_dir), "checkpoints") == before
    allow(cli, 4)
    assert "DAMAGED" not in run.finish()
    assert (cli.status()["attempts"], cli.losses()) == (2, counted_to(4))


def test_a_restore_that_storage_refuses_is_not_damage(cli, bucket, counter):
    settings = [LOCAL, "checkpoint.every_steps=2"]
    cli.run(*settings, "run.steps=4", *counter)
    before = contents(open_store(cli.run_dir), "checkpoints")

    # Only the workers are refused, so nothing would stop the launcher from wrongly marking a checkpoint corrupt.
    with contextlib.closing(Proxy(bucket.proxy.port)) as route, route.answer(403):
        refused = f"env.WORKERS_ENDPOINT=http://127.0.0.1:{route.port}"
        output = cli.run(*settings, "run.steps=6", refused, *counter, code=1)
    assert "Cannot read s3://" in output
    assert "DAMAGED" not in output and "Traceback" not in output
    assert contents(open_store(cli.run_dir), "checkpoints") == before


def test_status_says_since_when_and_why_saves_are_refused(cli, bucket, counter):
    allow(cli, 0)
    run = cli.launch(LOCAL, "run.steps=3", "checkpoint.every_steps=1", *counter)
    with bucket.proxy.answer(403, "PUT", "/checkpoints/"):
        began = time.time()
        allow(cli, 1)
        run.expect("the save of step 1 failed")
        first = eventually(lambda: warning(cli, "saves_failing"))
        assert began - 1 < first["since"] < time.time() + 1 and "AccessDenied" in first["message"]
        allow(cli, 2)
        run.expect("the save of step 2 failed")
        eventually(lambda: "step 2" in warning(cli, "saves_failing")["message"])
        assert warning(cli, "saves_failing")["since"] == first["since"]
        assert "WARNING saves_failing, since " in cli("status", cli.run_dir)
    allow(cli, 3)
    run.finish()
    assert (cli.saved_steps(), cli.status()["warnings"]) == ([3], [])


def test_an_older_checkpoint_that_has_lost_its_commit_record_is_reported_and_kept(cli, counter):
    settings = [*ALONE, "checkpoint.every_steps=2", "checkpoint.keep_every_steps=2"]
    cli.run(*settings, "run.steps=4", *counter)
    older = Path(cli.status()["checkpoints"][0]["path"])
    (older / "_grug/commit.json").unlink()
    before = contents(open_store(str(older)))
    assert "its commit record is missing" in cli("status", cli.run_dir)

    assert "DAMAGED CHECKPOINT of step 2" in cli.run(*settings, "run.steps=6", *counter)
    assert before.items() <= contents(open_store(str(older))).items()
    assert kept(cli) == [(4, True), (6, True)]
    assert [each["step"] for each in cli.status()["damaged_checkpoints"]] == [2]


@pytest.mark.parametrize("force", [False, True])
def test_a_run_on_a_full_disk_shows_the_truth_and_can_be_stopped(cli, counter, small_disk, force):
    cli.run_dir = str(small_disk / "run")
    allow(cli, 1)
    run = cli.launch(*ALONE, "run.steps=1000000", ONLY_AT_THE_END, *counter)
    eventually(lambda: "started" in run.text and cli.status()["step"] == 1)
    with filled(small_disk):
        allow(cli, 2)
        eventually(lambda: cli.status()["step"] == 2)
        assert cli.status()["state"] == "running"
        assert "No space left on device" in warning(cli, "run_dir_unwritable")["message"]
        stop = cli.start("stop", cli.run_dir, *["--force"] * force)
        if force:
            assert "stopped" in stop.finish()
            assert "with no checkpoint" in run.finish(1)
        else:
            run.expect("all ranks save at the next step")
            allow(cli, 10**6)
            assert "the run failed as it stopped" in stop.finish(1)
            assert "No space left on device" in run.finish(1)
        assert cli.status()["state"] == ("stopped" if force else "failed")


def test_a_checkpoint_is_deleted_from_a_full_disk(cli, small_disk):
    unpack(small_disk)
    cli.run_dir = str(small_disk / "run")
    with filled(small_disk):
        cli("checkpoints", cli.run_dir, "--delete", 4)
    assert cli.saved_steps() == [6, 7]
