"""`grug checkpoints` on a run that is not live."""

# ruff: noqa: F811
import json
import shutil
import threading
from pathlib import Path

import pytest
from support.stored import grug  # noqa: F401

from grug.checkpoint.manager import open_checkpoint
from grug.rundir import lease
from grug.rundir.directory import RunDirectory
from grug.storage.local import LocalStore

AS_STORED = [
    (4, ["request"]),
    (5, ["keep_every_steps"]),
    (6, ["keep_last", "fork"]),
    (7, ["newest"]),
    (8, ["superseded"]),
]


def folder(step):
    return next(Path("run/checkpoints").glob(f"step-{step:08d}-*"))


def test_the_listing_gives_each_checkpoints_size_and_why_it_is_kept(grug):
    assert grug.kept() == AS_STORED
    newest = grug.json("checkpoints", "run")[3]
    stored = [file for file in folder(7).rglob("*") if file.is_file() and file.name != "commit.json"]
    assert newest["bytes"] == sum(file.stat().st_size for file in stored)
    lines = grug("checkpoints", "run").splitlines()
    assert lines[2].endswith("checkpoint.keep_every_steps; superseded") and "forked to /srv/example/fork" in lines[3]


def test_a_checkpoints_path_gives_its_tree(grug):
    [row] = grug.json("checkpoints", folder(7))
    leaves = {leaf["name"]: leaf for leaf in row["leaves"]}
    assert (leaves["params.expert_up"]["shape"], leaves["params.expert_up"]["bytes"]) == ([1, 2, 4, 4], 128)
    assert "  optimizer.mu.expert_up " in (text := grug("checkpoints", f"{folder(7)}/")) and "split over expert" in text


def test_keeping_and_releasing_last_and_change_no_status(grug):
    before = grug.json("status", "run")
    text = grug("checkpoints", "run", "--release", 4, "--release=5", "--keep", 8)
    assert text.index("step 8 is kept") < text.index("step 4 is released")
    assert grug.kept() == [(4, []), (5, ["superseded"]), *AS_STORED[2:4], (8, ["request"])]
    after = grug.json("status", "run")
    assert {key for key in before if before[key] != after[key]} == {"checkpoints", "superseded_checkpoints"}


def test_deleting_stops_at_the_only_sound_checkpoint_of_the_line(grug):
    grug("checkpoints", "run", "--delete", 7, "--delete", folder(4).name)
    assert "only sound checkpoint" in grug("checkpoints", "run", "--delete", 6, code=2)
    assert [step for step, _ in grug.kept()] == [5, 6, 8]
    assert len(list(Path("run/checkpoints").iterdir())) == len(list(Path("run/commits").iterdir())) == 3


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--keep", 3], "no complete checkpoint of step 3. It has those of steps 4, 6, 7. Superseded: steps 5, 8."),
        (["--delete", "last"], "neither a step nor a checkpoint's name"),
        (["--release", "step-00000004-attempt-9-ab"], "no complete checkpoint step-00000004-attempt-9-ab"),
    ],
)
def test_a_checkpoint_that_is_not_there_is_an_error_that_lists_the_others(grug, words, message):
    assert message in grug("checkpoints", "run", *words, code=2)
    assert grug.kept() == AS_STORED


def test_a_step_with_two_checkpoints_is_deleted_only_by_name(grug):
    damaged = shutil.copytree(folder(7), str(folder(7)).replace("attempt-2", "attempt-1"))
    Path(damaged, "_grug/commit.json").write_text("{")
    assert f"  {Path(damaged).name} (damaged)" in grug("checkpoints", "run", "--delete", 7, code=2)
    grug("checkpoints", "run", "--delete", damaged)
    assert grug.kept() == AS_STORED


def test_a_fork_with_no_checkpoint_of_its_own_holds_its_parents(grug, tmp_path):
    [record] = Path("run/forks").iterdir()
    record.write_text(record.read_text().replace("/srv/example", str(tmp_path)))
    Path("fork/status.json").unlink()
    own = Path("fork/checkpoints").rename("set-aside")
    for flag in ("--release", "--delete"):
        assert f"The fork {tmp_path}/fork has no checkpoint of its own" in grug("checkpoints", "run", flag, 6, code=2)
    own.rename("fork/checkpoints")
    grug("checkpoints", "run", "--delete", 6)


def test_verifying_names_and_marks_damage_so_that_it_no_longer_counts_as_sound(grug):
    assert "5 checkpoints verified: all sound" in (text := grug("checkpoints", "run", "--verify"))
    assert "verifying step 7: " in text
    flipped, lost = folder(7) / "params.embedding/c.0.0", folder(6) / "_grug/extra/0"
    sound = flipped.read_bytes()
    flipped.write_bytes(bytes([sound[0] ^ 1]) + sound[1:])
    lost.unlink()
    rows = grug.json("checkpoints", "run", "--verify", code=1)
    found = {row["step"]: row["damaged_files"] for row in rows if row["damaged_files"]}
    assert found.keys() == {6, 7} and f"{flipped} fails its checksum" in found[7][0] and str(lost) in found[6][0]
    assert [each["step"] for each in grug.json("status", "run")["damaged_checkpoints"]] == [6, 7]
    assert "only sound checkpoint" in grug("checkpoints", "run", "--delete", 4, code=2)

    flipped.write_bytes(sound)
    assert "step 7: sound again" in grug("checkpoints", folder(7), "--verify")
    grug("checkpoints", "run", "--delete", 6)
    assert not list(Path("run/checkpoints").glob("step-00000006-*"))


def test_a_retention_record_that_cannot_be_read_keeps_its_checkpoint(grug):
    (folder(4) / "_grug/retention.json").write_text("")
    assert grug.kept() == AS_STORED


def test_keeping_raises_an_older_format_and_reading_does_not(grug):
    identity = Path("fork/run.json")
    identity.write_text(json.dumps(json.loads(identity.read_text()) | {"format": 2}))
    grug("checkpoints", "fork", "--verify")
    assert json.loads(identity.read_text())["format"] == 2
    grug("checkpoints", "fork", "--keep", 7)
    assert json.loads(identity.read_text())["format"] == 3


def test_a_launcher_waits_for_a_command_that_holds_the_run_briefly(grug, monkeypatch):
    monkeypatch.setattr(lease, "RENEW_SECONDS", 0.01)
    directory, reads = RunDirectory.existing("run"), threading.Semaphore(0)
    command, watching = lease.Lease(directory, print, brief=True), RunDirectory.existing("run")
    assert grug.json("status", "run")["state"] == "finished"
    read = watching.read
    monkeypatch.setattr(watching, "read", lambda key: (reads.release(), read(key))[1])
    threading.Thread(target=lambda: ([reads.acquire() for _ in range(3)], command.release())).start()
    with lease.Lease(watching, print) as launcher:
        assert launcher.number == command.number + 1


def test_a_listing_that_a_save_and_a_delete_overtake_still_finds_the_newest(grug, monkeypatch):
    newer, listed = folder(7).rename("under-way"), LocalStore.list

    def list_and_then_save(store, prefix):
        names = listed(store, prefix)
        if prefix == "checkpoints" and newer.exists():
            newer.rename(f"run/checkpoints/{folder(6).name.replace('00000006', '00000007')}")
            Path(f"run/commits/{folder(6).name}.json").unlink()
            shutil.rmtree(folder(6))
        return names

    monkeypatch.setattr(LocalStore, "list", list_and_then_save)
    assert open_checkpoint("run")[1].step == 7
