"""Storage that fails for a while, and devices that are not ready, cost no training and no restart."""

import pytest
from simulator.ranks import DEVICE_BUSY
from simulator.scenario import DEADLINES, Fault, Scenario
from simulator.simulation import simulate
from support.controller import Driver

from grug import CheckpointConfig, Duration, FaultsConfig, LaunchError, RunFailed, protocol
from grug.controller import effects, events
from grug.controller.status import run_status

ONLY_AT_THE_END = CheckpointConfig(every_steps=None)
ONE_RESTART = FaultsConfig(**DEADLINES | {"max_restarts": 1, "start_timeout": Duration(100)})


def warnings(gang):
    return {each["kind"]: (each["since"], each["message"]) for each in run_status(gang.state)["warnings"]}


@pytest.mark.parametrize("moment", ["SaveStarted", "Commit"])
@pytest.mark.parametrize(("faults", "state"), [((), "finished"), ((Fault("stop", on="step 4"),), "stopped")])
def test_the_last_save_outlasts_an_outage(faults, state, moment):
    run = simulate(Scenario((*faults, Fault("outage", on=moment, seconds=12)), checkpoint=ONLY_AT_THE_END))
    assert (run.finish.state, run.records("save_failed"), len(run.records("ended"))) == (state, [], 1)
    assert [save["step"] for save in run.records("save")] == [run.records("step")[-1]["step"]]


def test_an_outage_longer_than_the_save_deadline_costs_that_save_and_not_the_gang():
    run = simulate(Scenario((Fault("outage", on="SaveStarted", seconds=70),), steps=30))
    assert (run.finish.state, len(run.records("ended"))) == ("finished", 1)
    assert run.records("save_failed") and run.records("save")[-1]["step"] == 30


def test_a_refusal_is_a_warning_from_the_first_rank_that_meets_it_until_a_save_works():
    gang = Driver()
    gang.wait(5)
    gang.tell_all(protocol.SaveStarted(1))
    gang.tell(1, protocol.ShareSaved(1, 0.1, 0.2, error="403"))
    assert warnings(gang) == {"saves_failing": (5, "the save of step 1 failed: rank 1: 403")}
    gang.tell(0, protocol.ShareSaved(1, 0.1, 0.2))
    gang.wait(60)
    gang.tell_all(protocol.SaveStarted(2))
    gang.tell_all(protocol.ShareSaved(2, 0.1, 0.2, error="403"))
    assert warnings(gang) == {"saves_failing": (5, "the save of step 2 failed: rank 0: 403")}
    gang.commit(3)
    assert warnings(gang) == {}


def test_one_failed_request_is_no_warning_but_an_outage_is():
    gang = Driver()
    gang.tell_all(protocol.SaveStarted(1))
    gang.tell(1, protocol.Retrying("503"))
    gang.wait(4)
    assert warnings(gang) == {}
    gang.tell(1, protocol.Retrying("503"))
    assert {kind: since for kind, (since, _) in warnings(gang).items()} == {
        "waiting_for_storage": 0,
        "saves_failing": 0,
    }
    gang.tell_all(protocol.ShareSaved(1, 0.1, 5))
    gang.post(events.Committed(gang.of(effects.Commit)[0].checkpoint))
    assert warnings(gang) == {}


def test_a_commit_in_doubt_is_made_again_and_never_deleted_as_abandoned():
    gang = Driver()
    commit = gang.save(1)
    gang.post(events.StorageFailed(commit, "timed out", in_doubt=True))
    gang.commit(2)
    assert [each.checkpoint.step for each in gang.of(effects.Commit)] == [1, 2, 1]
    assert gang.of(effects.Delete) == []
    gang.post(events.Committed(commit.checkpoint))
    assert [record.fields["step"] for record in gang.of(effects.Record) if record.kind == "save"] == [2, 1]


def test_a_commit_that_was_refused_is_deleted():
    gang = Driver()
    gang.post(events.StorageFailed(gang.save(1), "403"))
    assert [each.checkpoint.step for each in gang.of(effects.Delete)] == [1]


@pytest.mark.parametrize(("moment", "nth"), [("OPENING", 2), ("PREPARING", 2), ("RECORDING", 2), ("STARTING", 2)])
@pytest.mark.parametrize("kind", ["outage", "refusal"])
def test_a_restart_waits_for_storage_at_every_point_and_uses_no_restart(kind, moment, nth):
    faults = (Fault("kill", on="step 7"), Fault(kind, on=moment, nth=nth, seconds=60))
    run = simulate(Scenario(faults, policy=ONE_RESTART))
    assert run.finish.state == "finished" and run.records("began")[-1]["resumed_from"]
    assert sum("restarting (" in line for line in run.said) == 1
    assert run_status(run.state)["warnings"] == []


@pytest.mark.parametrize("program", ["built-in", "script", "watched"])
def test_a_device_that_is_still_busy_is_tried_again_and_uses_no_restart(program):
    faults = (Fault("kill", on="step 5"), Fault("busy_device", on="KILLING", seconds=15))
    run = simulate(Scenario(faults, program=program, policy=ONE_RESTART))
    assert run.finish.state == "finished"
    assert sum("which uses no restart" in line for line in run.said) >= 2


def test_a_restart_that_never_works_ends_as_a_failed_run_and_not_as_a_wrong_launch():
    gang = Driver(**DEADLINES)
    gang.step(1)
    gang.tell(1, protocol.Exited(-9, []))
    gang.end_workers()
    while not gang.of(effects.Finish):
        gang.wait(10)
        gang.start_workers()
        gang.tell(1, protocol.Failed("launch", DEVICE_BUSY))
        gang.end_workers()
        assert gang.of(effects.Finish) or "already in use" in warnings(gang)["restart_failing"][1]
    error = gang.of(effects.Finish)[0].result
    assert type(error) is RunFailed and "no restart has worked for faults.start_timeout=40s" in str(error)


def test_a_new_run_whose_device_does_not_open_ends_at_once():
    gang = Driver(command=("python", "train.py"))
    gang.tell(1, protocol.Failed("launch", DEVICE_BUSY))
    gang.end_workers()
    assert isinstance(gang.of(effects.Finish)[0].result, LaunchError)


def test_a_resumed_run_waits_for_a_device_that_the_last_launch_still_holds():
    run = simulate(Scenario((Fault("busy_device", seconds=10),), stored_steps=(2,)))
    assert run.finish.state == "finished" and len(run.records("ended")) > 1


def test_a_programs_own_storage_error_is_never_the_same_bug_twice():
    gang = Driver()
    for _ in range(2):
        gang.step(1)
        gang.tell(1, protocol.Failed("error", "ClientError: SlowDown", step=2))
        gang.end_workers()
        gang.start_attempt()
    assert gang.of(effects.Finish) == []
