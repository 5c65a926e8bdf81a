"""Commits, deletes and restores, and how they meet the end of an attempt."""

import pytest
from simulator.scenario import DEADLINES, Fault, Scenario
from simulator.simulation import simulate
from support.controller import Driver

from grug import CheckpointConfig, protocol
from grug.controller import effects, events
from grug.controller.state import Phase

KEEP_ONE = CheckpointConfig(every_steps=2, keep_last=1)


def test_a_delete_that_outlasts_the_save_deadline_holds_up_nothing():
    run = simulate(Scenario((Fault("slow_deletes", seconds=90),), steps=100, checkpoint=KEEP_ONE))
    assert (run.finish.state, len(run.records("ended"))) == ("finished", 1)
    assert [save["step"] for save in run.records("save")] == list(range(2, 101, 2))
    assert len(run.storage.folders) == 1


@pytest.mark.parametrize(("faults", "seconds"), [((), 25), ((Fault("sigterm", on="CLOSING"),), 5)])
def test_a_delete_that_never_ends_delays_only_the_exit(faults, seconds):
    run = simulate(Scenario((Fault("slow_deletes"), *faults), checkpoint=KEEP_ONE))
    assert run.finish.state == "finished" and any("not yet deleted" in line for line in run.said)
    assert run.clock.now - run.records("ended")[0]["time"] == pytest.approx(seconds, abs=0.3)


def test_a_failed_delete_is_tried_again_after_the_next_save():
    gang = Driver()
    for step in (1, 2, 3):
        gang.commit(step)
    [delete] = gang.of(effects.Delete)
    gang.post(events.StorageFailed(delete, "503"))
    gang.wait(60)
    assert gang.of(effects.Delete) == [delete]
    gang.commit(4)
    assert [each.checkpoint.step for each in gang.of(effects.Delete)] == [1, 1, 2]


def failed_with_one_share_missing():
    gang = Driver(**DEADLINES)
    gang.step(2)
    gang.tell_all(protocol.SaveStarted(2))
    gang.tell(0, protocol.ShareSaved(2, 0.1, 0.2))
    gang.tell(0, protocol.Exited(1, []))
    gang.wait(30)
    assert gang.state.phase is Phase.KILLING
    return gang


def test_a_last_share_that_comes_during_the_kill_is_committed_before_the_next_attempt_begins():
    gang = failed_with_one_share_missing()
    gang.tell(1, protocol.ShareSaved(2, 0.1, 30))
    gang.end_workers()
    gang.wait(35)
    assert len(gang.of(effects.OpenAttempt)) == 1
    gang.post(events.Committed(gang.of(effects.Commit)[0].checkpoint))
    gang.start_attempt()
    assert (gang.sent(protocol.Offer)[-1].step, gang.of(effects.Delete)) == (2, [])


@pytest.mark.parametrize("next_has_begun", [False, True])
def test_a_last_share_that_comes_after_the_attempt_is_never_committed(next_has_begun):
    gang = failed_with_one_share_missing()
    gang.wait(90)
    late = protocol.Envelope(1, 1, protocol.ShareSaved(2, 0.1, 120))
    if not next_has_begun:
        gang.post(late)
    gang.start_attempt()
    gang.post(late)
    assert gang.of(effects.Commit) == []
    assert [each.checkpoint.step for each in gang.of(effects.Delete)] == [2]


def test_a_commit_that_storage_never_answers_blames_no_rank_and_deletes_nothing():
    gang = Driver(**DEADLINES)
    gang.tell_all(protocol.Busy("save", step=0))
    gang.save(2)
    gang.wait(26)
    assert gang.sent(protocol.SaveEnded) == [protocol.SaveEnded(2, False)] and not gang.sent(protocol.Kill)
    gang.tell(1, protocol.Exited(-9, []))
    gang.end_workers()
    gang.wait(41)
    assert gang.failure()["rank"] is None and "storage did not answer a commit" in gang.failure()["message"]
    assert (gang.of(effects.Finish)[0].state, gang.of(effects.Delete)) == ("failed", [])


def test_a_failed_save_is_tried_again_and_stands_in_for_a_permanent_one():
    policy = CheckpointConfig(every_steps=None, keep_every_steps=10)
    run = simulate(Scenario((Fault("refusal", on="SaveStarted", seconds=3),), steps=19, checkpoint=policy))
    assert run.records("save_failed")[0]["step"] == 10
    retried = run.records("save")[0]
    assert 10 < retried["step"] < 19 and retried["permanent"]


def test_all_ranks_fall_back_from_a_damaged_checkpoint_and_never_to_step_0():
    run = simulate(Scenario((Fault("corrupt"),), stored_steps=(1, 2)))
    assert (run.finish.state, run.records("began")[-1]["resumed_from"]) == ("finished", 1)
    assert "none can be read" in str(simulate(Scenario((Fault("corrupt"),), stored_steps=(2,))).finish.result)


def test_a_state_that_is_not_finite_is_not_committed_and_ends_the_run():
    run = simulate(Scenario((Fault("nan", on="step 4", rank=1),), checkpoint=KEEP_ONE, step_seconds=3))
    assert "the state of step 4 holds NaN or infinity" in str(run.finish.result)
    assert [folder.commit.checkpoint.step for folder in run.storage.folders.values() if folder.commit] == [2]
