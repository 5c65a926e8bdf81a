"""Hangs in real gangs. Each scenario is excused from the short deadlines until it hangs, and then hangs for good."""

from pathlib import Path

from support.harness import LOCAL, loop

SCENARIOS = Path(__file__).parent / "programs/hangs.py"
ONCE = [LOCAL, "run.steps=6", "checkpoint.every_steps=2", "faults.max_restarts=0"]


def hang(cli, *words):
    output = cli.run(*ONCE, *words, code=1)
    failure = cli.status()["failure"]
    assert failure["kind"] == "hang", output
    return failure["rank"], failure["message"]


def test_the_rank_that_the_others_wait_for_is_named_with_every_stack(cli):
    rank, message = hang(cli, "faults.step_timeout=2s", *loop(SCENARIOS, "HoldTheGil"))
    assert rank == 1
    assert "faults.step_timeout=2s" in message and "in spin" in message
    stacks = Path(cli.run_dir, "attempts/0001/stacks.txt").read_text()
    assert "== rank 0" in stacks and "in finish_step" in stacks and "in spin" in stacks


def test_a_frozen_rank_is_named_and_the_restart_finishes_the_run(cli):
    cli.run(*ONCE, "faults.max_restarts=1", "faults.step_timeout=2s", *loop(SCENARIOS, "FreezeOnce"))
    [failure] = cli.report()["failures"]
    assert (failure["kind"], failure["rank"], "it is frozen" in failure["message"]) == ("hang", 0, True)


def test_a_save_that_never_ends_meets_its_own_deadline_and_commits_nothing(cli):
    # The sound save has a launch of its own, so the short deadline applies only to the one that hangs.
    cli.run(*ONCE, "run.steps=2", *loop())
    deadlines = ["faults.save_timeout=5s", "faults.step_timeout=3s"]
    rank, message = hang(cli, *deadlines, *loop(SCENARIOS, "StorageNeverAnswersRank1"))
    assert (rank, cli.saved_steps()) == (1, [2])
    assert "the save of step 4" in message


def test_a_compile_is_not_held_to_the_step_deadline(cli):
    # The later deadline of rank 0's save ends the run. A short faults.start_timeout would race the workers' start.
    rank, message = hang(cli, "faults.step_timeout=1s", "faults.save_timeout=4s", *loop(SCENARIOS, "EndlessCompile"))
    assert rank == 1
    assert "the save of step 2" in message and "in trace_forever" in message


def test_a_phase_that_never_ends_is_named(cli):
    rank, message = hang(cli, *loop(SCENARIOS, "EndlessPhase"))
    assert rank == 1
    assert "the phase 'export' took longer than its timeout of 1s" in message
