import os
import re
import shutil
from pathlib import Path

import jax
from support.harness import ALONE, LOCAL, loop, program

from grug.checkpoint.arrays.reader import restore
from grug.storage import open_store

PROGRAMS = Path(__file__).with_name("programs")
SCENARIOS = PROGRAMS / "saving.py"
NO_STEP_CADENCE = ["checkpoint.every_steps=null", "run.steps=100000"]


def seen(checkpoint):
    """How many steps the saved state has been through."""
    vector = jax.ShapeDtypeStruct((64,), "float32")
    like = {"weights": vector, "momentum": vector, "key": jax.random.key(0), "seen": jax.ShapeDtypeStruct((), "int32")}
    folder, _, name = checkpoint["path"].rpartition("/")
    return int(restore(open_store(folder), name, like, staging_bytes=1 << 20)["seen"])


def test_all_ranks_save_one_step_by_time_and_on_request_whatever_their_clocks(cli):
    command = loop(SCENARIOS, "SkewedClocks")
    run = cli.launch(LOCAL, *NO_STEP_CADENCE, "checkpoint.every_time=1s", "checkpoint.keep_last=1000", *command)
    run.expect("saved step", 2)
    step, path = re.search(r"saved step (\d+) in (.*)", cli("save", cli.run_dir)).groups()
    assert {"step": int(step), "path": path, "permanent": False} in cli.status()["checkpoints"]
    (cli.folder / "go").touch()

    assert "failed" not in run.finish()
    checkpoints = cli.status()["checkpoints"]
    assert len(checkpoints) >= 4
    assert [seen(each) for each in checkpoints] == cli.saved_steps()
    assert checkpoints[-1]["step"] == int(os.readlink(cli.folder / "last"))
    assert "is not running" in cli("save", cli.run_dir, code=2)


def test_retention_holds_across_launches_and_spares_what_is_not_the_runs_own(cli):
    cadence = ["checkpoint.every_steps=2", "checkpoint.keep_every_steps=5", "checkpoint.keep_last=2"]
    cli.run(*ALONE, *cadence, "run.steps=7", *loop())
    assert cli.saved_steps() == [5, 6, 7]
    newest = cli.status()["checkpoints"][-1]["path"]
    theirs = [f"{newest}-backup", f"{newest[:-8]}00000000"]
    for copy in theirs:
        shutil.copytree(newest, copy)
    abandoned = Path(newest.replace("00000007", "00000009"))
    (abandoned / "weights").mkdir(parents=True)

    cli("resume", cli.run_dir, "run.steps=11")

    assert [(each["step"], each["permanent"]) for each in cli.status()["checkpoints"]] == [
        (5, True),
        (10, True),
        (11, False),
    ]
    assert all(map(os.path.exists, theirs)) and not abandoned.exists()


def test_a_save_that_comes_due_during_another_waits_and_the_wait_is_reported(cli):
    command = program(PROGRAMS / "overlapping_saves.py")
    assert "for the save before" in cli.run(LOCAL, "run.steps=2", "checkpoint.every_steps=1", *command)
    first, second = cli.report()["saves"]
    assert first["queued_seconds"] < second["queued_seconds"] <= second["blocked_seconds"]


def test_moving_the_optimizer_off_the_device_after_a_save_frees_it(cli):
    command = program(PROGRAMS / "offload_after_save.py")
    cli.run(*ALONE, "run.steps=1", "allocator.dirty_decay_ms=0", *command)


def test_garbage_is_collected_on_all_ranks_at_the_same_steps_and_no_others(cli):
    output = cli.run(LOCAL, "run.steps=7", "run.gc_every_steps=3", *loop(SCENARIOS, "ShowCollections"))
    assert sorted(re.findall(r"rank (\d)\] gc at (\d)", output)) == [("0", "3"), ("0", "6"), ("1", "3"), ("1", "6")]


def test_a_state_that_is_not_finite_never_replaces_a_sound_checkpoint(cli):
    poison = loop(SCENARIOS, "InfiniteMomentum")
    output = cli.run(LOCAL, "run.steps=4", "checkpoint.every_steps=2", "checkpoint.keep_last=1", *poison, code=1)
    assert "holds NaN or infinity, in ['momentum']" in output
    assert cli.saved_steps() == [2]


def test_what_cannot_be_saved_is_refused_at_the_first_step(cli):
    output = cli.run(*ALONE, "checkpoint.every_steps=300", *loop(SCENARIOS, "TextInState"), code=2)
    assert "Cannot save the leaf ['name']" in output
    assert cli.status()["step"] <= 1


def test_ranks_that_leave_at_different_steps_fail_instead_of_hanging(cli):
    command = program(PROGRAMS / "leave_at_different_steps.py")
    assert "Every rank must leave its loop at the same step" in cli.run(LOCAL, *command, code=1)
    assert cli.saved_steps() == []
