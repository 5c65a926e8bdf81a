"""A script that takes long to start its grug.Worker is not taken for a command without one."""

from simulator.scenario import Scenario
from simulator.simulation import simulate
from support.controller import Driver

from grug import Duration, protocol
from grug.controller import effects

COMMAND = ("python", "train.py")


def started(gang):
    return any(said.text.startswith("started") for said in gang.of(effects.Say))


def test_it_has_started_only_once_it_has_joined():
    run = simulate(Scenario(program="script", step_pattern=None, import_seconds=30))
    [time] = [time for time, what, _ in run.log if what == "phase TRAINING"]
    assert run.finish.state == "finished" and time > 30


def test_it_has_the_start_deadline():
    gang = Driver(command=COMMAND, starts_worker=True, start_timeout=Duration(100))
    gang.wait(99)
    assert not started(gang) and not gang.sent(protocol.DumpStacks)
    gang.wait(2)
    gang.tell_all(protocol.Stacks("", False))
    gang.wait(2)
    gang.end_workers()
    assert gang.failure()["kind"] == "hang" and "has not called grug.Worker.start()" in gang.failure()["message"]


def test_one_that_works_without_the_worker_that_its_source_names_is_left_to_work():
    gang = Driver(command=COMMAND, starts_worker=True, start_timeout=Duration(100))
    for _ in range(30):
        gang.tell(0, protocol.Output(["loss 1.0"]))
        gang.wait(10)
    assert started(gang) and not gang.sent(protocol.DumpStacks)


def test_any_other_command_has_started_after_ten_seconds():
    gang = Driver(command=COMMAND)
    gang.wait(11)
    assert started(gang)
