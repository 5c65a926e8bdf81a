"""A worker's children, threads and exit handlers behave as they do without grug."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support.harness import ALONE, LOCAL, eventually, loop, program

PROGRAMS = Path(__file__).with_name("programs")
SCENARIOS = PROGRAMS / "scenarios.py"
ENDLESS = ["run.steps=100000000", "checkpoint.every_steps=null", "faults.max_restarts=0"]


def reset_signals():
    """The tests may run as a background job, which ignores some."""
    for number in (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)


@pytest.fixture(scope="module")
def without_grug(tmp_path_factory):
    file = tmp_path_factory.mktemp("plain") / "seen.json"
    subprocess.run([sys.executable, PROGRAMS / "observe.py", file], check=True, preexec_fn=reset_signals)
    return json.loads(file.read_text())


@pytest.mark.parametrize(
    ("backend", "role"), [("local", ["worker"]), ("ray", [])], ids=["in a Worker's step", "in a command on Ray"]
)
def test_children_end_as_in_plain_python_and_no_verdict_comes_of_it(cli, without_grug, backend, role):
    command = program(PROGRAMS / "observe.py", "seen.json", *role)
    cli.run(*ALONE, f"cluster.backend={backend}", "run.steps=2", "faults.max_restarts=0", *command)
    assert json.loads((cli.folder / "seen.json").read_text()) == without_grug
    assert without_grug["fork"]["terminated"] == -signal.SIGTERM
    assert (cli.status()["attempts"], cli.status()["failure"]) == (1, None)


def test_a_program_meets_no_thread_of_grugs(cli):
    output = cli.run(*ALONE, "faults.max_restarts=0", *program(PROGRAMS / "own_threads.py"))
    assert "got SIGUSR1" in output and "threads: ['MainThread']" in output


def test_a_default_timeout_for_sockets_does_not_cut_a_worker_off(cli):
    cli.run(*ALONE, "run.steps=2", "faults.max_restarts=0", *loop(SCENARIOS, "DefaultSocketTimeout"))


def test_shared_memory_is_removed_after_a_kill(cli):
    cli.run(*ALONE, "faults.max_restarts=0", *loop(SCENARIOS, "KilledWithSharedMemory"), code=1)
    segment = Path("/dev/shm", (cli.folder / "segment").read_text())
    left = segment.exists()
    segment.unlink(missing_ok=True)
    assert not left
    assert cli.status()["failure"]["message"] == "killed by SIGKILL"


def preempt(cli, run, send):
    """Have `send` signal the last rank, given its pid, and see the gang save and resume."""
    run.expect("step 1/")
    send(eventually(lambda: (now := cli.status())["step"] and now["workers"])[-1]["pid"])
    [resumed] = run.expect(r"resumed from step (\d+)")
    assert run.expect(r"saved step (\d+)") == [resumed]
    assert cli.report()["failures"] == []


def test_sigterm_to_the_whole_group_ends_the_loader_and_the_wrapper_while_the_rank_saves(cli):
    _, *command = loop(SCENARIOS, "ForkedLoader")
    run = cli.launch(*ALONE, *ENDLESS, "--", "sh", "-c", '"$@"; exit $?', "sh", *command)
    preempt(cli, run, lambda pid: os.killpg(os.getpgid(pid), signal.SIGTERM))
    assert "the loader ended with -15" in run.text


def test_sigterm_to_the_wrapper_alone_is_a_preemption_too(cli):
    _, *command = loop(SCENARIOS, "OwnHandler")
    run = cli.launch(*ALONE, *ENDLESS, "--", "sh", "-c", '"$@"; exit $?', "sh", *command)
    preempt(cli, run, lambda pid: os.kill(os.getpgid(pid), signal.SIGTERM))
    assert "my own handler" not in run.text


def test_a_loops_own_handler_runs_and_the_gang_still_saves(cli):
    run = cli.launch(*ALONE, *ENDLESS, *loop(SCENARIOS, "OwnHandler"))
    preempt(cli, run, lambda pid: os.kill(pid, signal.SIGTERM))
    assert run.text.count("my own handler") == 1


def test_an_error_from_a_pool_that_a_preemption_broke_uses_no_restart(cli):
    output = cli.run(*ALONE, "run.steps=4", "faults.max_restarts=0", *loop(SCENARIOS, "PoolThatBreaks"))
    assert "BrokenProcessPool" in output and "restarting after a preemption" in output


def test_exit_handlers_run_after_an_error_and_the_save_under_way_commits(cli):
    settings = ["run.steps=8", "checkpoint.every_steps=2", "faults.max_restarts=0"]
    cli.run(LOCAL, *settings, *loop(SCENARIOS, "RaiseWithExitHandler"), code=1)
    failure = cli.status()["failure"]
    assert (failure["rank"], failure["step"], failure["message"]) == (1, 3, "ValueError: boom")
    assert (cli.folder / "flushed1").exists() and cli.saved_steps() == [2]


def test_an_exit_handler_that_never_returns_does_not_make_a_hang_of_an_error(cli):
    cli.run(*ALONE, "faults.max_restarts=0", *loop(SCENARIOS, "RaiseWithExitHandler", "stuck"), code=1)
    assert (cli.status()["failure"]["kind"], cli.status()["failure"]["message"]) == ("error", "ValueError: boom")


def test_exit_handlers_run_after_an_error_in_a_plain_jax_gang(cli):
    cli.run(LOCAL, "faults.max_restarts=0", *program(PROGRAMS / "plain_jax.py", "raise"), code=1)
    assert (cli.status()["failure"]["rank"], cli.status()["failure"]["message"]) == (1, "RuntimeError: my own fault")
    assert (cli.folder / "flushed").exists()


def test_a_worker_starts_in_a_forked_child(cli):
    output = cli.run(LOCAL, "run.steps=2", "allocator.background_thread=true", *loop(SCENARIOS, "InForkedChild"))
    status = cli.status()
    assert (status["state"], status["attempts"], cli.saved_steps()) == ("finished", 1, [2])
    assert all(f"pid {worker['rank']} {worker['pid']}" in output for worker in status["workers"])
    assert "had finished and was saved when" not in output


def test_a_child_of_a_worker_cannot_take_its_place(cli):
    output = cli.run(*ALONE, "run.steps=2", "faults.max_restarts=0", *loop(SCENARIOS, "SecondWorker"))
    assert "is this rank's grug.Worker already" in output and "not in a fork of it" in output
    assert cli.saved_steps() == [2]
