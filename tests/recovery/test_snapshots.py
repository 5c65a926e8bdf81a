"""Standbys and snapshots, with real processes on one node."""

import json
import os
import re
import signal
from pathlib import Path

import psutil
import pytest
from support.harness import ALONE, LOCAL, Harness, eventually, loop, program

PROGRAMS = Path(__file__).parent / "programs"
SCENARIOS = PROGRAMS / "scenarios.py"
SNAPSHOTS = [LOCAL, "run.steps=30", "checkpoint.every_steps=10", "recovery.snapshot_every_steps=2"]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    with Harness(tmp_path_factory.mktemp("unbroken")) as cli:
        cli.run(LOCAL, "run.steps=30", *loop())
        return cli.losses()


def held(cli, step, snapshot):
    """The status, once both ranks are held before this step and that snapshot is kept."""
    eventually(lambda: len(list(cli.folder.glob(f"held-{step}-*"))) == 2, f"step {step}")
    return eventually(lambda: ((now := cli.status())["snapshot"] or {}).get("step") == snapshot and now, "the snapshot")


def standbys(cli):
    return eventually(lambda: all(pids := [each["standby_pid"] for each in cli.status()["workers"]]) and pids)


def slots(pid):
    """The blocks of snapshot memory that a process has open, each as a path."""
    paths = (path for path in Path(f"/proc/{pid}/fd").iterdir() if "grug-snapshot" in os.path.realpath(path))
    return list({path.stat().st_ino: path for path in paths}.values())


def starts(cli, rank):
    return [json.loads(line) for line in (cli.folder / f"starts-{rank}").read_text().splitlines()]


@pytest.mark.both_ends
def test_a_standby_takes_over_from_memory_and_storage_stands_behind_a_damaged_snapshot(cli, unbroken):
    run = cli.launch(*SNAPSHOTS, "recovery.standby=true", *loop(SCENARIOS, "Held", 8, 16, 26))

    status, waiting = held(cli, 8, snapshot=6), standbys(cli)
    assert "standbys: 2 of 2 ready" in cli("status", cli.run_dir)
    os.kill(status["workers"][1]["pid"], signal.SIGKILL)
    run.expect("resumed from step 6, in memory")

    status = held(cli, 16, snapshot=14)
    assert [worker["pid"] for worker in status["workers"]] == waiting
    assert all(worker["allocator"]["kind"] == "jemalloc" for worker in status["workers"])
    first, second = (start["env"] for start in starts(cli, 1))
    assert {name for name in first | second if first.get(name) != second.get(name)} <= {
        *("GRUG_COORDINATOR", "GRUG_COORDINATOR_PORT", "GRUG_SUPERVISOR")
    }
    stored = json.loads(Path(cli.run_dir, "attempts/0002/environment.json").read_text())["workers"][1]["env"]
    assert stored.items() <= second.items()
    os.kill(standbys(cli)[0], signal.SIGKILL)
    run.expect("rank 0 has no standby, so the next restart will be slower: it was killed")
    assert len(slots(run.process.pid)) <= 6
    for slot in slots(run.process.pid):
        with slot.open("r+b") as memory:
            memory.seek(4096)
            memory.write(b"rot")
    os.kill(status["workers"][1]["pid"], signal.SIGKILL)
    run.expect(r"the snapshot of step 14 cannot be used: .*fails its checksum[\s\S]*resumed from step 10\n")

    assert held(cli, 26, snapshot=24)["compile_cache"]["hits"] > 0
    (cli.folder / "go-26").touch()
    run.finish()
    report = cli.report()
    assert cli.losses() == unbroken
    assert report["damaged_checkpoints"] == [] and report["snapshot"] is None
    assert [(row["source"], row["redone_steps"]) for row in report["recoveries"]] == [("memory", 1), ("storage", 5)]
    assert 0 < report["goodput"] < 1 and report["suggested_snapshots"]["measured"]


def test_a_run_that_ends_without_its_workers_stores_its_snapshot_and_resumes_from_that(cli, unbroken):
    words = [*SNAPSHOTS, "checkpoint.keep_last=1", "faults.max_restarts=0", *loop(SCENARIOS, "Held", 18)]
    run = cli.launch(*words)
    status = held(cli, 18, snapshot=16)
    eventually(lambda: cli.saved_steps() == [10])
    os.kill(status["workers"][0]["pid"], signal.SIGKILL)

    assert "saved step 16 from its snapshot" in run.finish(1)
    assert cli.saved_steps() == [10, 16]
    assert "resumed from step 16\n" in cli.run(*words)
    assert cli.losses() == unbroken


def test_with_like_a_resume_does_not_enter_init_state_and_a_wrong_one_shows_at_once(cli, unbroken):
    output = cli.run(*ALONE, *loop(SCENARIOS, "Described", 32), code=2)
    assert "['weights']: float32[32] in like, and float32[64] from init_state" in output
    assert "in init_state" in cli.run(LOCAL, "run.steps=3", *loop(SCENARIOS, "Described", 64))
    assert "in init_state" not in cli.run(LOCAL, "run.steps=6", *loop(SCENARIOS, "Described", 64))
    assert cli.losses() == unbroken[:6]


def test_a_state_that_is_not_finite_is_never_restored(cli, unbroken):
    output = cli.run(*SNAPSHOTS, "checkpoint.every_steps=null", *loop(SCENARIOS, "NotFinite"))
    assert re.search(r"the snapshot of step 8 is not kept: rank \d: the state holds NaN .*\['momentum'\]", output)
    assert "resumed from step 6, in memory" in output
    assert cli.losses() == unbroken and cli.status()["warnings"] == []


@pytest.mark.both_ends
def test_large_replicas_are_held_once_and_gathered_and_a_save_shares_the_snapshots_copy(cli):
    settings = ["run.steps=10", "checkpoint.every_steps=4", "recovery.snapshot_every_steps=2", "mesh.expert=2"]
    output = cli.run(LOCAL, *settings, *loop(SCENARIOS, "Replicated"))
    assert re.search("resumed from step [46], in memory", output)
    report = cli.report()
    assert report["snapshots"]["bytes"] < 1.01 * report["saves"][-1]["bytes"]
    copied = {step: sum(map(int, re.findall(f"step {step} copied (\\d+)", output))) for step in (2, 3, 4)}
    assert copied[2] == copied[4] >= 18 and copied[3] == 0


def test_grug_set_turns_snapshots_on_and_off_and_nothing_outlives_the_launcher(cli):
    run = cli.launch(
        *ALONE, "run.steps=9999", "checkpoint.every_steps=null", "recovery.standby=true", *loop(SCENARIOS, "Paced")
    )
    run.expect("started: ")
    first = standbys(cli)
    assert slots(run.process.pid) == []

    assert "read back inside rank 0" in cli("set", cli.run_dir, "recovery.snapshot_every_steps=1")
    worker = eventually(lambda: (now := cli.status())["snapshot"] and now["workers"][0]["pid"])
    assert slots(run.process.pid) and standbys(cli) == first
    cli("set", cli.run_dir, "recovery.snapshot_every_steps=null")
    eventually(lambda: not slots(run.process.pid) + slots(worker), "the memory to be released")
    assert cli.saved_steps()

    cli("set", cli.run_dir, "recovery.snapshot_every_steps=1", "allocator.dirty_decay_ms=7")
    [standby] = eventually(lambda: (now := standbys(cli)) != first and now, "a standby with the new decay")
    assert "dirty_decay_ms:7," in psutil.Process(standby).environ()["MALLOC_CONF"] + ","
    eventually(lambda: cli.status()["snapshot"])
    # The memory has no name, so it lasts only as long as a process has it.
    assert all(path.stat().st_nlink == 0 for path in slots(run.process.pid)[:1])
    run.process.kill()
    eventually(lambda: not cli.survivors(), "the worker and its standby to end")
    assert (cli.status()["state"], cli.status()["snapshot"]) == ("lost", None)


def test_without_room_or_a_place_to_wait_the_run_warns_and_goes_on(cli):
    settings = ["run.steps=8", "checkpoint.every_steps=4", "recovery.snapshot_every_steps=2", "recovery.standby=true"]
    output = cli.run(*ALONE, *settings, "cluster.host_memory_per_node=8KiB", *program(PROGRAMS / "early_devices.py"))
    assert "recovery.standby is not used: the command starts JAX before grug.Worker.start()" in output
    assert (cli.folder / "starts").read_text() == "started\n"
    assert re.search(
        "the snapshot of step 2 is not kept: rank 0: snapshots would take .* of this node's 8.0 KiB", output
    )
    assert cli.saved_steps() == [4, 8]
