"""Deadlines, their excuses, and who is blamed."""

import pytest
from simulator.scenario import DEADLINES, Fault, Scenario
from simulator.simulation import simulate
from support.controller import Driver

from grug import FaultsConfig
from grug.controller.state import Phase
from grug.protocol import Busy, DumpStacks, Exited, Leaving, SaveStarted, Stacks, StepDone

ONCE = FaultsConfig(max_restarts=0, **DEADLINES)


def training():
    gang = Driver(**DEADLINES)
    gang.step(1)
    return gang


def hang_after(gang, seconds):
    """The failure that comes after exactly that long."""
    gang.wait(seconds)
    assert not gang.sent(DumpStacks)
    gang.wait(1)
    assert gang.sent(DumpStacks)
    gang.end_workers()
    return gang.failure()


def hang(scenario):
    failure = simulate(scenario).records("ended")[0]["failure"]
    assert failure["kind"] == "hang"
    return failure["rank"], failure["message"]


def test_the_first_step_has_the_start_deadline_and_later_ones_the_step_deadline():
    assert "faults.start_timeout=40s" in hang_after(Driver(**DEADLINES), 40)["message"]
    assert "faults.step_timeout=12s" in hang_after(training(), 12)["message"]


def test_a_restore_that_never_ends_meets_the_start_deadline():
    rank, message = hang(Scenario((Fault("hang", on="Offer", rank=1),), stored_steps=(2,), policy=ONCE))
    assert rank == 1 and "faults.start_timeout=40s" in message and "its part is missing" in message


def test_a_rank_that_never_exits_does_not_hold_a_finished_run():
    run = simulate(Scenario((Fault("hang", on="Leaving", rank=1),)))
    assert (run.finish.state, len(run.records("ended"))) == ("finished", 1)
    assert any("training had finished" in line and "exiting took longer" in line for line in run.said)


def test_a_command_that_reports_no_steps_is_not_killed_for_that():
    run = simulate(Scenario(program="watched", step_pattern=None, step_seconds=100))
    assert (run.finish.state, len(run.records("ended"))) == ("finished", 1)


@pytest.mark.parametrize("program", ["built-in", "watched"])
def test_an_evaluation_or_a_commands_compile_may_outlast_the_step_deadline(program):
    run = simulate(Scenario(program=program, slow_step=3, policy=ONCE))
    steps = run.records("step")
    assert run.finish.state == "finished" and steps[2]["time"] - steps[1]["time"] > ONCE.step_timeout
    assert sum(line.startswith("started: ") for line in run.said) == 1


def test_a_commands_compile_that_ends_just_before_the_deadline_is_no_hang():
    run = simulate(Scenario(program="watched", slow_step=3, slow_seconds=11, step_seconds=3, policy=ONCE))
    assert run.finish.state == "finished" and any(what == "phase DIAGNOSING" for _, what, _ in run.log)


def test_a_compile_on_one_rank_excuses_all_until_its_own_deadline():
    gang = training()
    gang.tell(1, Busy("compile"))
    failure = hang_after(gang, 40)
    assert failure["rank"] == 1 and "a compile took longer than faults.start_timeout=40s" in failure["message"]


def test_the_step_deadline_starts_again_when_an_excuse_ends():
    gang = training()
    gang.tell(1, Busy("phase", name="eval", seconds=3600))
    gang.wait(1000)
    gang.tell(1, Busy("phase", ended=True, name="eval"))
    assert "the step took longer" in hang_after(gang, 12)["message"]


def test_a_phase_inside_another_does_not_restart_the_outer_deadline():
    gang = training()
    gang.tell(1, Busy("phase", name="eval", seconds=60))
    gang.wait(20)
    gang.tell(1, Busy("phase", name="export", seconds=30))
    gang.wait(25)
    gang.tell(1, Busy("phase", ended=True, name="export"))
    assert "the phase 'eval' took longer than its timeout of 1m" in hang_after(gang, 15)["message"]


@pytest.mark.parametrize(("inner", "seconds", "name"), [(5, 5, "export"), (3600, 60, "eval")])
def test_of_two_nested_phases_the_first_deadline_counts(inner, seconds, name):
    gang = training()
    gang.tell(1, Busy("phase", name="eval", seconds=60))
    gang.tell(1, Busy("phase", name="export", seconds=inner))
    assert f"the phase {name!r}" in hang_after(gang, seconds)["message"]


@pytest.mark.parametrize(("other_step", "seconds", "what"), [(7, 25, "the save of step 7"), (6, 12, "the step")])
def test_waiting_for_a_save_excuses_only_ranks_that_have_reached_it(other_step, seconds, what):
    gang = training()
    gang.tell(0, StepDone(7, 1.0, {}))
    gang.tell(1, StepDone(other_step, 1.0, {}))
    gang.tell(0, Busy("save", step=7))
    gang.tell(0, SaveStarted(7))
    assert hang_after(gang, seconds)["message"].startswith(what)


def test_a_wait_for_a_save_that_never_begins_has_a_deadline():
    gang = training()
    gang.tell_all(Busy("save", step=1))
    assert "faults.save_timeout=25s" in hang_after(gang, 25)["message"]


def test_an_answer_from_a_rank_that_has_exited_does_not_stand_in_for_anothers_stack():
    gang = training()
    gang.tell(0, Leaving(1))
    gang.tell(0, Exited(0, []))
    gang.wait(13)
    gang.tell(0, Stacks("", False))
    gang.tell(1, Stacks('Thread:\n  File "train.py", line 7 in load_batch', False))
    gang.end_workers()
    assert "train.py:7 in load_batch" in gang.failure()["message"]


def test_a_suspended_launcher_blames_no_rank_for_the_silence():
    gang = training()
    gang.now += 3600
    gang.wait(12)
    assert gang.state.phase is Phase.TRAINING


def test_a_backend_that_never_answers_ends_the_launch():
    result = simulate(Scenario((Fault("lose_backend", on="PLACING"),))).finish.result
    assert result.exit_code == 3 and "placed no workers" in str(result)


def test_a_users_folder_called_jax_is_not_taken_for_the_library():
    gang = Driver(**DEADLINES)
    gang.step(1)
    gang.step(2)
    while not gang.sent(DumpStacks):
        gang.wait(1)
    for rank, file in enumerate(["/env/site-packages/jax/_src/array.py", "/home/me/jax/train.py"]):
        gang.tell(rank, Stacks(f'Thread:\n  File "{file}", line 1 in f\n', False))
    gang.wait(5)
    gang.end_workers()
    assert gang.failure()["rank"] == 1
