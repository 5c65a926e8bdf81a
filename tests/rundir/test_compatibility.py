"""A run stored in format 1, which every release opens. tests/data/format-1/README.md says how it was made."""

import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import orbax.checkpoint as ocp
import pytest
from support.harness import ROOT

from grug.rundir.directory import RunDirectory
from grug.rundir.stored_config import stored_config

STORED = ROOT / "tests/data/format-1"
KNOWN = json.loads((STORED / "known.json").read_text())


@pytest.fixture(autouse=True)
def stored_run(cli):
    with tarfile.open(STORED / "run.tar.xz") as archive:
        archive.extractall(cli.folder, filter="data")


def test_a_stored_run_opens_with_status_report_and_logs(cli):
    status = cli.json("status", cli.run_dir)
    assert (status["state"], status["step"], status["attempts"], status["resumed_from"]) == ("finished", 5, 2, 3)
    assert [(each["step"], each["permanent"]) for each in status["checkpoints"]] == [(2, True), (5, False)]
    report = cli.json("report", cli.run_dir)
    assert [step["loss"] for step in report["steps"]] == KNOWN["losses"][:5]
    assert [save["step"] for save in report["saves"]] == [2, 3, 5]
    assert "format-1: finished, step 5 of 5" in cli("status", cli.run_dir)
    assert "3 saves" in cli("report", cli.run_dir)
    assert "Rank 1 is connected" in cli("logs", cli.run_dir, "--rank", "1")


def test_stock_orbax_restores_a_stored_checkpoint(cli):
    arrays = ocp.PyTreeCheckpointer().restore(cli.status()["checkpoints"][-1]["path"])
    for folder, known in KNOWN["arrays"].items():
        array = arrays
        for key in folder.split("."):
            array = array[int(key) if isinstance(array, list) else key]
        assert np.asarray(array).tolist() == known, folder


def test_a_stored_run_continues_on_another_process_count(cli):
    one_process = ["cluster.processes_per_node=1", "cluster.devices_per_process=2"]
    assert "resumed from step 5" in cli("resume", cli.run_dir, "run.steps=7", *one_process)
    assert [loss for _, loss in cli.losses()] == pytest.approx(KNOWN["losses"], rel=1e-5)
    assert cli.saved_steps() == [2, 7]


def test_a_stored_permanent_checkpoint_that_has_lost_its_commit_record_is_kept(cli):
    older = Path(cli.status()["checkpoints"][0]["path"])
    (older / "_grug/commit.json").unlink()
    files = set(older.rglob("*"))
    one_process = ["cluster.processes_per_node=1", "cluster.devices_per_process=2"]
    assert "DAMAGED CHECKPOINT of step 2" in cli("resume", cli.run_dir, "run.steps=6", *one_process)
    assert files <= set(older.rglob("*"))
    assert [each["step"] for each in cli.status()["damaged_checkpoints"]] == [2]


def test_a_resume_raises_the_format_and_the_logs_of_both_formats_are_read(cli):
    before = RunDirectory.existing(cli.run_dir).identity()
    cli("resume", cli.run_dir, "cluster.backend=local", "--", "echo", "resumed")
    assert RunDirectory.existing(cli.run_dir).identity() == before | {"format": 3} != before
    assert cli("logs", cli.run_dir) == "[rank 0] resumed\n[rank 1] resumed\n"
    stored = sorted(cli.folder.glob("run/attempts/0001/logs/00000/*"))
    assert cli("logs", cli.run_dir, "--attempt=1", "--rank=0") == "".join(path.read_text() for path in stored)


def test_a_stored_change_and_a_stored_soak_open(cli):
    directory = RunDirectory.existing(cli.run_dir)
    directory.store.create("changes/000001.json", (STORED / "change.json").read_bytes())
    changed = stored_config(directory, 1)
    assert (changed.config.checkpoint.every_steps, changed.origins["allocator.dirty_decay_ms"]) == (30, "grug set")
    shutil.copy(STORED / "soak.json", cli.folder)
    assert "default is recommended" in cli("report", cli.folder)
    cli("report", cli.folder, "--html", "soak.html")
    assert "<h2>Total time</h2>" in (cli.folder / "soak.html").read_text()
