"""The signals with which a scheduler warns the launcher."""

import signal
import sys
from pathlib import Path

from support.harness import ALONE, loop


def test_sigusr1_saves_and_stops_the_run(cli):
    run = cli.launch(*ALONE, "run.steps=100000000", "checkpoint.every_steps=null", *loop())
    run.expect("step 1/")
    run.process.send_signal(signal.SIGUSR1)
    assert "SIGUSR1: all ranks save at the next step" in run.finish(75)
    assert (cli.status()["state"], cli.saved_steps()) == ("stopped", [cli.status()["step"]])


def test_a_program_that_launches_a_run_keeps_its_own_handler_and_can_end_its_own_children(cli):
    cli.program = [sys.executable, Path(__file__).parent / "programs/launch_from_python.py"]
    run = cli.start(cli.run_dir)
    run.expect("the child ended with -15")
    run.process.send_signal(signal.SIGUSR1)
    run.expect("my own handler")
    (cli.folder / "done").touch()
    assert run.finish().endswith("finished\n")
