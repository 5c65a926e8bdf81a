"""The work for one event does not grow with the gang. Lines of Python are counted here; benchmarks/ has the time."""

import sys
from functools import partial

import pytest
from support.controller import Driver

from grug import protocol
from grug.controller import events

# What one rank can send while the others have yet to, in an order that passes through the phases of a failure.
MESSAGES = [
    protocol.StepDone(2, 1.0, {}),
    protocol.Usage(1, 1, 1),
    protocol.Position(2),
    protocol.Busy("compile"),
    protocol.Busy("compile", ended=True),
    protocol.Busy("save", step=2),
    protocol.ShareSaved(2, 0.1, 0.2),
    protocol.Failed("error", "Gloo all-reduce failed"),
    protocol.Stacks("", False),
    protocol.Exited(1, []),
]


def lines_run(action):
    count = 0

    def trace(frame, event, argument):
        nonlocal count
        count += event == "line"
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        action()
    finally:
        sys.settrace(before)
    return count


def costs(ranks):
    gang = Driver(ranks)
    gang.step(1)
    gang.tell(0, protocol.Usage(1, 1, 1))
    gang.post(events.Tick())
    gang.post(events.SaveRequest("save", 1))
    found = []
    for message in MESSAGES:
        for rank in range(ranks - 2):
            gang.tell(rank, message)
        found += [lines_run(partial(gang.tell, ranks - 2, message)), lines_run(partial(gang.post, events.Tick()))]
    return found


@pytest.mark.parametrize("ranks", [704, pytest.param(16_384, marks=pytest.mark.slow)])
def test_a_message_and_a_tick_run_as_many_lines_as_with_8_ranks(ranks):
    assert costs(ranks) == costs(8)
