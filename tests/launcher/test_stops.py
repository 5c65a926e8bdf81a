"""Signals, `grug stop` and the time limit."""

import os
import signal
from pathlib import Path

import pytest
from support.harness import ALONE, LOCAL, eventually, loop

SCENARIOS = Path(__file__).parent / "programs/stops.py"
ENDLESS = ["run.steps=100000", "checkpoint.every_steps=null", "faults.max_restarts=0"]
SLOWLY = loop(SCENARIOS, "Slow")


def training(cli, *words):
    run = cli.launch(*ENDLESS, *words)
    run.expect(r"step 1/")
    return run


@pytest.mark.parametrize("how", ["SIGTERM", "Ctrl-C", "grug stop"])
def test_a_stop_makes_all_ranks_save_at_one_step_and_exits_75(cli, how):
    run = training(cli, LOCAL if how != "Ctrl-C" else "cluster.backend=ray", *SLOWLY)
    if how == "grug stop":
        assert "stopped; its newest checkpoint is of step" in cli("stop", cli.run_dir)
    else:
        # As a terminal does it: to the whole foreground group.
        os.killpg(run.process.pid, signal.SIGINT if how == "Ctrl-C" else signal.SIGTERM)
    assert "went on" not in run.finish(75)
    status = cli.status()
    assert (status["state"], status["failure"]) == ("stopped", None)
    assert {worker["step"] for worker in status["workers"]} == {status["step"]} == {cli.saved_steps()[-1]}
    assert cli.survivors() == []


def test_a_preempted_worker_saves_the_gang_and_is_restarted_without_the_budget(cli):
    run = training(cli, LOCAL, *SLOWLY)
    workers = eventually(lambda: (now := cli.status())["step"] and now["workers"])
    os.kill(workers[1]["pid"], signal.SIGTERM)
    [saved], [resumed] = run.expect(r"saved step (\d+)"), run.expect(r"resumed from step (\d+)")
    assert saved == resumed
    assert "rank 1 on" in run.text and "was sent SIGTERM" in run.text

    # The stop of an earlier launch lies in the directory, and must not act on the next.
    cli("stop", cli.run_dir, "--force")
    run.finish(75)
    assert cli.saved_steps() == [int(saved)]
    cli("resume", cli.run_dir, f"run.steps={int(saved) + 100}")
    assert (cli.status()["state"], cli.report()["failures"]) == ("finished", [])


def test_a_second_ctrl_c_exits_at_once(cli):
    run = training(cli, *ALONE, *loop(SCENARIOS, "StuckInStep2"))
    run.process.send_signal(signal.SIGINT)
    run.expect("Ctrl-C again")
    run.process.send_signal(signal.SIGINT)
    run.finish(130)
    assert (cli.status()["state"], cli.survivors()) == ("stopped", [])


def test_the_time_limit_stops_a_run_that_can_be_resumed(cli):
    # With a checkpoint from before, the outcome is the same whether the limit comes during the start or later.
    cli.run(*ALONE, "run.steps=1", *loop())
    assert "run.time_limit=6s is near" in cli.run(*ENDLESS, *ALONE, "run.time_limit=6s", *SLOWLY, code=75)
    assert (cli.status()["state"], cli.status()["failure"]) == ("stopped", None)


def test_another_command_is_sent_sigterm_and_its_exit_0_is_not_taken_for_finishing(cli):
    run = cli.launch(LOCAL, "--", "sh", "-c", "trap 'echo saving; exit 0' TERM; echo up; sleep 1000 & wait")
    run.expect("up", 2)
    requests = [cli.start(kind, cli.run_dir) for kind in ("stop", "save")]
    assert "add --force" in requests[0].finish(2)
    assert "cannot make this command save" in requests[1].finish(2)
    assert "it has no checkpoint" in cli("stop", cli.run_dir, "--force")
    assert run.finish(1).count("] saving") == 2
    assert (cli.status()["state"], cli.status()["attempts"]) == ("stopped", 1)


def test_sigkill_to_the_launcher_leaves_nothing_and_the_run_is_lost(cli):
    run = cli.launch(LOCAL, "--", "sh", "-c", "(setsid sleep 1000 &); echo up; sleep 1000")
    run.expect("up", 2)
    os.killpg(run.process.pid, signal.SIGKILL)
    run.finish(-signal.SIGKILL)
    eventually(lambda: not cli.survivors(), "every process to end")
    assert cli.json("status", cli.run_dir)["state"] == "lost"
    assert "checking whether" not in cli.run(LOCAL, "--", "true")
