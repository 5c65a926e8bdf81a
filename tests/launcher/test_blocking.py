"""Nothing outside the launcher can block it: not a pipe that nobody reads, not a delete, not storage."""

import os
import re
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support.harness import ALONE, PATIENCE, eventually, loop

import grug
from grug.storage.local import LocalStore

SCENARIOS = Path(__file__).parent / "programs/blocking.py"


@pytest.fixture
def unread(cli):
    """Launches a run with both of its streams in a pipe that the test does not read yet."""
    processes = []

    def launch(*words):
        command = [*cli.program, "run", "tiny", f"run.dir={cli.run_dir}", *ALONE, *words]
        pipe = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        processes.append(subprocess.Popen(command, cwd=cli.folder, env=cli.env, **pipe))
        eventually(lambda: os.path.exists(f"{cli.run_dir}/status.json"), "the launch")
        return processes[-1]

    yield launch
    for process in processes:
        process.kill()
        process.communicate()


@pytest.mark.parametrize(("how", "code"), [("SIGTERM", 75), ("stop --force", 75), ("an error", 1)])
def test_a_run_whose_output_nobody_reads_trains_saves_and_ends(cli, unread, how, code):
    scenario = loop(SCENARIOS, "Chatty", 20, *(["fail"] if how == "an error" else []))
    launcher = unread("run.steps=1e6", "checkpoint.every_steps=10", "faults.max_restarts=0", *scenario)
    eventually(lambda: cli.saved_steps()[-1:] == [20], "training to go on")
    if how == "stop --force":
        assert "stopped; its newest checkpoint is of step 20" in cli("stop", cli.run_dir, "--force")
    elif how == "SIGTERM":
        launcher.terminate()
    (cli.folder / "go").touch()
    assert launcher.wait(PATIENCE) == code
    assert cli.status()["state"] == ("failed" if code == 1 else "stopped")


def test_output_that_is_not_shown_is_counted_and_is_in_the_logs(cli, unread):
    launcher = unread("run.steps=80", "checkpoint.every_steps=80", *loop(SCENARIOS, "Chatty", 80))
    eventually(lambda: cli.saved_steps() == [80], "training to go on")
    (cli.folder / "go").touch()
    text = launcher.communicate(timeout=PATIENCE)[0].decode()

    shown = len(re.findall(r"^\[rank 0\] step \d+ line", text, re.MULTILINE))
    dropped = sum(int(number.replace(",", "")) for number in re.findall(r"warning: dropped ([\d,]+) lines", text))
    assert dropped > 0 and shown + dropped == 8000
    assert "finished at step 80" in text
    logs = subprocess.run([*cli.program, "logs", cli.run_dir], capture_output=True, text=True, check=True).stdout
    assert len(re.findall(r"step \d+ line \d+ \.{980}$", logs, re.MULTILINE)) == 8000


@pytest.fixture
def stalled(cli, monkeypatch):
    """Runs a launcher in this process, where one method of its store blocks for some keys until `release` is set."""
    reached, release = threading.Event(), threading.Event()
    monkeypatch.chdir(cli.folder)
    monkeypatch.delenv("JAX_NUM_CPU_DEVICES")

    def launch(method, key_part, *overrides):
        real = getattr(LocalStore, method)

        def blocking(store, key, *arguments):
            if key_part in key:
                reached.set()
                release.wait()
            return real(store, key, *arguments)

        monkeypatch.setattr(LocalStore, method, blocking)
        config = grug.load("tiny", [f"run.dir={cli.run_dir}", *ALONE, *overrides], command=loop()[1:], shell={})
        run = pool.submit(grug.run, config)
        assert reached.wait(PATIENCE)
        return run, release

    with ThreadPoolExecutor(1) as pool:
        try:
            yield launch
        finally:
            release.set()
    monkeypatch.undo()


def test_training_and_saves_go_on_while_a_delete_does_not_end(cli, stalled):
    run, release = stalled(
        "delete", "checkpoints/", "run.steps=12", "checkpoint.every_steps=2", "checkpoint.keep_last=1"
    )
    eventually(lambda: cli.saved_steps() == [2, 4, 6, 8, 10, 12], "the saves behind the first delete")
    release.set()
    assert run.result(PATIENCE).state == "finished"
    assert (cli.saved_steps(), cli.status()["attempts"]) == ([12], 1)


def test_a_forced_stop_ends_a_run_whose_commit_does_not_end(cli, stalled):
    run, _ = stalled("create", "step-00000004", "checkpoint.every_steps=2")
    stop = cli.start("stop", cli.run_dir, "--force")
    assert run.result(PATIENCE).state == "stopped"
    assert "its newest checkpoint is of step 2" in stop.finish()


def test_a_phase_keeps_its_deadline_while_others_begin_and_end_inside_it(cli):
    cli.run(*ALONE, "faults.max_restarts=0", *loop(SCENARIOS, "NestedPhases"), code=1)
    assert "the phase 'eval' took longer than its timeout of 2s" in cli.status()["failure"]["message"]
