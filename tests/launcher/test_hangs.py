from pathlib import Path

import pytest
from support.harness import ALONE, LOCAL, loop

from grug.config.sections.faults import FaultsConfig
from grug.launcher.gang.rank import Rank
from grug.launcher.gang.watchdog import Watchdog
from grug.protocol import Busy

ONCE = [LOCAL, "run.steps=6", "checkpoint.every_steps=2", "faults.max_restarts=0"]
STUCK = "start:def stuck_in_the_loader(): time.sleep(1000)"


def hang(cli, *words):
    output = cli.run(*ONCE, *words, code=1)
    failure = cli.status()["failure"]
    assert failure["kind"] == "hang", output
    return failure["rank"], failure["message"]


def test_the_rank_that_the_others_wait_for_is_named_with_every_stack(cli):
    # Rank 1 holds the GIL, so no Python thread could report for it.
    spin = "start:def spin(): import ctypes; libc = ctypes.PyDLL(None); [libc.sleep(1000) for _ in range(9)]"
    rank, message = hang(cli, "faults.step_timeout=3s", *loop(spin, "before:if (rank, step) == (1, 4): spin()"))
    assert rank == 1
    assert "faults.step_timeout=3s" in message and "in spin" in message
    stacks = Path(cli.run_dir, "attempts/0001/stacks.txt").read_text()
    assert "== rank 0" in stacks and "in finish_step" in stacks and "in spin" in stacks


def test_a_frozen_rank_is_named_and_the_restart_finishes_the_run(cli):
    freeze = "before:if (rank, step) == (0, 4) and once('a'): os.kill(os.getpid(), 19)"
    cli.run(*ONCE, "faults.max_restarts=1", "faults.step_timeout=3s", *loop(freeze))
    [failure] = cli.report()["failures"]
    assert (failure["kind"], failure["rank"], "it is frozen" in failure["message"]) == ("hang", 0, True)


def test_a_restore_that_never_ends_meets_the_start_deadline(cli):
    cli.run(*ONCE, "run.steps=2", *loop())
    endless = "start:if rank == 1: init_state = stuck_in_the_loader"
    rank, message = hang(cli, "faults.start_timeout=12s", *loop(STUCK, endless))
    assert rank == 1
    assert "faults.start_timeout=12s" in message


def test_a_save_that_never_ends_meets_its_own_deadline_and_commits_nothing(cli):
    # Storage that never answers one rank.
    block = (
        "before:if (rank, step) == (1, 4): worker.wait_for_save(); os.fsync = os.fdatasync = lambda _: time.sleep(1000)"
    )
    rank, message = hang(cli, "faults.save_timeout=5s", "faults.step_timeout=3s", *loop(block))
    assert (rank, cli.saved_steps()) == (1, [2])
    assert "the save of step 4" in message


def test_a_compile_and_a_phase_within_its_timeout_are_no_hang_but_one_beyond_it_is(cli):
    compile_slowly = "before:if (rank, step) == (0, 2): jax.jit(lambda x: time.sleep(4) or x)(1.0)"
    phases = """after:
if (rank, step) == (1, 3):
    with worker.phase('eval', timeout='1h'): time.sleep(4)
if (rank, step) == (1, 5):
    with worker.phase('export', timeout=1): stuck_in_the_loader()"""
    rank, message = hang(cli, "faults.step_timeout=2s", *loop(STUCK, compile_slowly, phases))
    assert rank == 1
    assert "the phase 'export' took longer than its timeout of 1s" in message


def test_a_rank_that_never_exits_does_not_hold_a_finished_run(cli):
    output = cli.run(*ALONE, "run.steps=1", "faults.step_timeout=2s", *loop(STUCK, "teardown:stuck_in_the_loader()"))
    assert "exiting took longer" in output
    assert (cli.status()["state"], cli.status()["attempts"]) == ("finished", 1)


def test_a_command_that_reports_no_steps_is_not_killed_for_that(cli):
    cli.run(LOCAL, "faults.start_timeout=3s", "faults.step_timeout=1s", "--", "sleep", "4")


@pytest.mark.parametrize(("other_step", "overdue"), [(7, False), (6, True)])
def test_waiting_for_a_save_excuses_only_ranks_that_have_reached_it(other_step, overdue):
    watchdog = Watchdog(FaultsConfig(), now=0)
    watchdog.busy(0, Busy("save", step=7), now=1)
    ranks = [Rank(0, 0, "a", "", None, step=7), Rank(1, 0, "a", "", None, step=other_step)]
    assert bool(watchdog.overdue(ranks, (7, 1), now=20 * 60)) is overdue
