"""Keeping, releasing and deleting beside a live run, event by event."""

import pytest
from support.controller import Driver

from grug import protocol
from grug.controller import effects, events


@pytest.fixture
def run():
    """It has the checkpoints of steps 1 and 2, and keeps two."""
    run = Driver()
    for step in (1, 2):
        advance(run, step)
    return run


def advance(run, step):
    run.step(step)
    run.commit(step)


def ask(run, action, step, **details):
    run.post(events.RetentionRequest(action, action, step, **details))


def deleted(run):
    return [effect.checkpoint.step for effect in run.of(effects.Delete)]


def test_a_keep_holds_from_the_moment_that_it_is_taken_and_is_answered_once_stored(run):
    ask(run, "keep", 1)
    advance(run, 3)
    advance(run, 4)
    assert (deleted(run), run.answers()) == ([2], {})
    run.post(events.RetentionStored())
    assert run.answers()["keep"]["permanent"]


def test_a_keep_of_a_checkpoint_that_is_being_deleted_is_refused(run):
    advance(run, 3)
    ask(run, "keep", 1)
    assert "no complete checkpoint of step 1" in run.answers()["keep"]["error"]


def test_a_keep_that_overtakes_a_release_wins(run):
    ask(run, "keep", 1)
    run.post(events.RetentionStored())
    ask(run, "release", 1)
    ask(run, "keep", 1)
    run.post(events.RetentionStored())
    advance(run, 3)
    assert deleted(run) == []
    assert [effect.checkpoint.permanent for effect in run.of(effects.StoreRetention)] == [True, False, True]


def test_a_release_that_storage_refuses_changes_nothing(run):
    ask(run, "keep", 1)
    run.post(events.RetentionStored())
    ask(run, "release", 1)
    run.post(events.StorageFailed(run.of(effects.StoreRetention)[-1], "403."))
    advance(run, 3)
    assert deleted(run) == [] and "may not be released: 403." in run.answers()["release"]["error"]


def test_the_newest_checkpoint_is_not_deleted_and_an_older_one_is(run):
    ask(run, "delete", 2)
    assert "newest checkpoint of a live run" in run.answers()["delete"]["error"]
    ask(run, "delete", 1)
    run.post(events.Deleted(run.of(effects.Delete)[0].checkpoint))
    assert (deleted(run), run.answers()["delete"]["step"]) == ([1], 1)


def test_damage_in_the_newest_checkpoint_brings_a_save_and_spares_the_one_before(run):
    ask(run, "mark_damaged", 2, damage="c.0 fails its checksum.")
    run.wait(1)
    assert run.sent(protocol.AskPosition)
    advance(run, 3)
    assert deleted(run) == [] and run.of(effects.MarkDamaged)[0].checkpoint.step == 2
