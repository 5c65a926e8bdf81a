import json
import signal
from pathlib import Path

import pytest
from support.harness import ALONE, loop

from grug.rundir import lease
from grug.rundir.directory import RunDirectory
from grug.storage import open_store

SCENARIOS = Path(__file__).parent / "programs/lease.py"


@pytest.mark.slow
def test_an_owner_on_another_machine_is_outlasted_whatever_its_clock(tmp_path):
    directory = RunDirectory(open_store(str(tmp_path)))
    record = {"host": "far", "machine": "another", "pid": 1, "born": 1, "renewed": 1e12, "released": False}
    directory.store.create("owners/000004.json", json.dumps(record).encode())
    said = []
    owner = lease.Lease(directory, said.append)
    owner.release()
    assert owner.number == 5
    assert "process 1 on far" in said[0]


def test_a_launcher_that_wakes_up_deposed_commits_and_deletes_nothing(cli):
    settings = [*ALONE, "checkpoint.every_steps=2", "checkpoint.keep_last=1", "run.steps=4"]
    first = cli.launch(*settings, *loop(SCENARIOS, "WaitBeforeStep3"))
    first.expect("saved step 2")
    first.process.send_signal(signal.SIGSTOP)
    # As a newcomer does once the lease has run out.
    directory = RunDirectory.existing(cli.run_dir)
    directory.store.create("owners/000002.json", json.dumps({"host": "heir", "pid": 7, "released": True}).encode())
    (cli.folder / "go").touch()
    first.process.send_signal(signal.SIGCONT)

    assert "process 7 on heir has taken over" in first.finish(1)
    assert cli.saved_steps() == [2]
