"""A run stored in format 2, which every later release opens. tests/data/format-2/README.md says how it was made."""

import json
import shutil
import tarfile
from pathlib import Path

import pytest
from support.harness import ROOT

from grug.report.logs import read_logs
from grug.rundir.directory import RunDirectory

STORED = ROOT / "tests/data/format-2"
KNOWN = json.loads((STORED / "known.json").read_text())


@pytest.fixture(autouse=True)
def stored_run(cli):
    with tarfile.open(STORED / "run.tar.xz") as archive:
        archive.extractall(cli.folder, filter="data")


def test_a_stored_run_opens_with_status_report_and_logs(cli):
    report = cli.json("report", cli.run_dir)
    assert (report["state"], report["step"], report["attempts"], report["resumed_from"]) == ("finished", 5, 4, 2)
    assert [(each["step"], each["permanent"]) for each in report["checkpoints"]] == [(2, True), (5, False)]
    assert [step["loss"] for step in report["steps"]] == KNOWN["losses"][:5]
    assert "format-2: finished, step 5 of 5" in cli("status", cli.run_dir)
    assert cli("logs", cli.run_dir, "--attempt=3") == "[rank 0] waiting\n[rank 1] waiting\n"


@pytest.mark.parametrize("kept", ["segments", "packs"])
def test_stored_segments_and_stored_packs_each_hold_the_history(cli, kept):
    directory, attempts = RunDirectory.existing(cli.run_dir), Path(cli.run_dir, "attempts")
    if kept == "segments":
        for folder in list(attempts.glob("*/*-packs")):
            shutil.rmtree(folder)
    else:
        for segment in [*attempts.glob("0002/output/*/*"), *attempts.glob("0004/events/*")]:
            segment.write_bytes(b"")
    output = b"".join(read_logs(directory, rank=1, attempt=2, follow=False))
    assert output == b"line 1\nline 2\nline 3\nline 4\n%02000000d\nlast \xff\n" % 1
    tail = b"".join(read_logs(directory, rank=0, attempt=2, follow=False, tail=2, timestamps=True))
    assert tail.decode(errors="surrogateescape") == KNOWN["tail"]
    assert [loss for _, loss in cli.losses()] == KNOWN["losses"][:5]


def test_a_stored_copy_of_a_commit_record_tells_of_its_loss(cli):
    Path(cli.status()["checkpoints"][0]["path"], "_grug/commit.json").unlink()
    Path(cli.run_dir, "status.json").unlink()
    assert [each["step"] for each in cli.status()["damaged_checkpoints"]] == [2]


def test_a_stored_run_continues_on_another_process_count(cli):
    one_process = ["cluster.processes_per_node=1", "cluster.devices_per_process=2"]
    assert "resumed from step 5" in cli("resume", cli.run_dir, "run.steps=7", *one_process)
    assert [loss for _, loss in cli.losses()] == pytest.approx(KNOWN["losses"], rel=1e-5)
    assert cli.saved_steps() == [2, 7]
