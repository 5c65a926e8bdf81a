"""Scripts that are slow to start their grug.Worker, and devices that are slow to come free."""

import time
from pathlib import Path

from support.harness import ALONE, eventually, program

SCRIPT = Path(__file__).parent / "programs/slow_starts.py"


def test_a_script_that_is_slow_to_start_its_worker_gets_no_false_news(cli):
    run = cli.launch(*ALONE, "run.steps=2", "checkpoint.keep_last=1", *program(SCRIPT, "go"))
    run.expect("loading")
    began = time.monotonic()
    eventually(lambda: time.monotonic() - began > 12)
    assert "started" not in run.text
    (cli.folder / "go").touch()
    assert "cannot reach" not in run.finish() and "started: 1 worker running" in run.text


def test_a_script_that_never_reaches_its_worker_has_the_start_deadline(cli):
    settings = ["faults.start_timeout=12s", "faults.max_restarts=0"]
    assert "has not called grug.Worker.start()" in cli.run(*ALONE, *settings, *program(SCRIPT, "go"), code=1)


def test_a_device_that_is_busy_after_a_restart_is_tried_again(cli):
    output = cli.run(*ALONE, "run.steps=3", "faults.max_restarts=1", "env.BUSY=1", *program(SCRIPT, cli.folder))
    assert output.count("which uses no restart") == 2
    assert (cli.status()["state"], cli.status()["attempts"]) == ("finished", 4)
