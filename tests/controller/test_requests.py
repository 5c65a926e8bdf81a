"""`grug save`, `grug stop`, `grug set` and signals."""

import pytest
from simulator.scenario import Fault, Scenario
from simulator.simulation import simulate
from support.controller import Driver

from grug import protocol
from grug.controller import effects, events


def test_a_save_is_made_at_the_first_step_that_no_rank_has_passed():
    gang = Driver()
    gang.post(events.SaveRequest("save", 1))
    gang.tell(0, protocol.Position(4))
    gang.tell(1, protocol.Position(6))
    assert gang.sent(protocol.AtStep) == [protocol.AtStep(7, save=True, then_stop=False, cadence=None)]
    gang.commit(6)
    assert gang.answers() == {}
    gang.commit(7)
    assert gang.answers()["save"]["step"] == 7


def test_a_save_that_a_forced_stop_overtakes_is_an_error():
    gang = Driver()
    gang.step(2)
    gang.commit(2)
    gang.post(events.SaveRequest("save", 1))
    gang.post(events.StopRequest("stop", force=True))
    gang.end_workers()
    assert gang.answers() == {
        "save": {"error": "nothing was saved: the workers were ended first"},
        "stop": {"state": "stopped", "checkpoint": 2},
    }


def test_a_save_that_is_asked_for_at_the_end_gets_the_last_checkpoint():
    run = simulate(Scenario((Fault("save", on="Leaving"),)))
    assert run.answers["save 1"]["step"] == 8


def test_a_save_for_an_earlier_attempt_is_not_made():
    run = simulate(Scenario((Fault("kill", on="step 3"), Fault("save", on="KILLING"))))
    assert "restarted before it could save" in run.answers["save 1"]["error"]


def test_a_stop_that_comes_as_an_attempt_fails_prevents_the_restart():
    run = simulate(Scenario((Fault("crash", on="step 5"), Fault("stop", on="KILLING"))))
    assert (run.answers["stop 1"], len(run.records("ended"))) == ({"state": "stopped", "checkpoint": 4}, 1)


def test_a_forced_stop_ends_a_run_whose_storage_never_answers():
    run = simulate(Scenario((Fault("stall", on="ShareSaved", nth=2), Fault("force_stop", after=20)), steps=100))
    assert run.finish.state == "stopped" and run.clock.now < 30


def test_a_second_ctrl_c_kills_at_once():
    gang = Driver()
    gang.post(events.Signal("SIGINT"))
    assert gang.sent(protocol.AskPosition) and not gang.sent(protocol.Kill)
    gang.post(events.Signal("SIGINT"))
    gang.end_workers()
    assert isinstance(gang.of(effects.Finish)[0].result, KeyboardInterrupt)


@pytest.mark.parametrize(("stored", "refused"), [((), True), ((2,), False)])
def test_a_command_is_stopped_without_force_only_if_it_has_a_checkpoint(stored, refused):
    scenario = Scenario((Fault("stop", on="TRAINING"),), program="watched", stored_steps=stored)
    assert simulate(scenario).answers["stop 1"].get("refused", False) is refused


@pytest.mark.parametrize(("moment", "read_back"), [("PLACING", []), ("PREPARING", [0, 1]), ("step 2", [0, 1])])
@pytest.mark.parametrize("which", [0, 1], ids=["decay", "cadence"])
def test_a_change_is_answered_with_the_ranks_that_have_read_it_back(moment, read_back, which):
    assert simulate(Scenario((Fault("set", on=moment, rank=which),))).answers["set 1"]["read_back"] == read_back


def test_a_cadence_that_is_stored_as_a_command_starts_is_not_said_to_be_read_back():
    faults = (Fault("stall", on="PLACING", seconds=4), Fault("set", on="PLACING", rank=1))
    run = simulate(Scenario(faults, program="watched"))
    assert run.records("set")[0]["time"] > 4 and run.answers["set 1"]["read_back"] == []


def test_ranks_that_finish_before_the_step_of_a_stop_have_finished():
    gang = Driver(steps=7)
    gang.commit(6)
    gang.step(7)
    gang.post(events.Signal("SIGTERM"))
    gang.tell_all(protocol.Leaving(7))
    assert gang.sent(protocol.AtStep)[0].step == 8
    gang.tell_all(protocol.Exited(0, []))
    assert gang.of(effects.Finish)[0].state == "finished"


def test_a_rank_that_loses_a_peer_to_the_stops_own_sigterm_has_not_failed():
    gang = Driver(command=("train",))
    gang.post(events.Signal("SIGTERM"))
    gang.tell(0, protocol.Exited(-15, []))
    gang.tell(1, protocol.Failed("error", "Gloo all-reduce failed: Connection closed by peer"))
    gang.wait(3)
    gang.end_workers()
    assert (gang.of(effects.Finish)[0].state, gang.failure()) == ("stopped", None)


def test_a_rank_that_does_not_read_a_decay_back_is_named():
    gang = Driver()
    gang.tell_all(protocol.Running(1, {"kind": "jemalloc", "version": "5", "dirty_decay_ms": 10_000}))
    gang.post(events.SetRequest("set", {"allocator.dirty_decay_ms": "0"}))
    change = {"key": "allocator.dirty_decay_ms", "before": 10_000, "after": 0, "before_origin": "default"}
    gang.post(events.ChangeStored(gang.state.resolved, [change]))
    gang.tell(0, protocol.Running(1, {"kind": "jemalloc", "version": "5", "dirty_decay_ms": 0}))
    gang.wait(61)
    assert gang.answers()["set"]["error"].startswith("rank 1 did not read the new decay back")
