"""Buffers that are made ahead of a save."""

import threading
import weakref
from pathlib import Path

import numpy as np
import pytest
from support.harness import ALONE, loop

import grug
from grug.checkpoint.arrays import staging
from grug.checkpoint.arrays.reader import restore
from grug.checkpoint.arrays.writer import Writer
from grug.checkpoint.cadence import steps_until_due
from grug.storage import open_store

MIB = 2**20
SCENARIOS = Path(__file__).parent / "programs/staging_buffers.py"


@pytest.fixture
def made(monkeypatch):
    """The thread that made each staging buffer, and a weak reference to it."""
    found, make = [], staging.staging_buffer

    def watched(nbytes):
        buffer = make(nbytes)
        found.append((threading.current_thread().name.partition("_")[0], weakref.ref(buffer.base)))
        return buffer

    monkeypatch.setattr(staging, "staging_buffer", watched)
    return found


def prepared(folder, tree, staging_bytes):
    writer = Writer(open_store(str(folder)), rank=0, world_size=1, staging_bytes=staging_bytes)
    writer.check(tree)
    writer.prepare()
    for thread in threading.enumerate():
        if thread.name == "grug-buffer-pool":
            thread.join()
    return writer


@pytest.mark.parametrize(("limit", "ahead"), [(64 * MIB, 4), (5 * MIB, 2)])
def test_a_save_copies_into_the_buffers_made_ahead_which_stay_within_the_limit(tmp_path, made, limit, ahead):
    tree = [np.full(2 * MIB, n, np.uint8) for n in range(4)]
    writer = prepared(tmp_path, tree, limit)
    writer.save("c", tree, extra=None, on_done=lambda _: None)
    writer.wait()
    assert [thread for thread, _ in made] == ["grug-buffer-pool"] * ahead + ["grug-copy"] * (4 - ahead)
    assert [buffer() is None for _, buffer in made] == [True] * 4
    np.testing.assert_array_equal(restore(open_store(str(tmp_path)), "c", tree, staging_bytes=limit), tree)


def test_buffers_that_no_save_takes_are_freed(tmp_path, made):
    changed = prepared(tmp_path, [np.ones(MIB)], 64 * MIB)
    changed.save("c", [np.ones(5)], extra=None, on_done=lambda _: None)
    changed.wait()
    cancelled = prepared(tmp_path, [np.ones(MIB)], 64 * MIB)
    assert made[-1][1]() is not None
    cancelled.unprepare()
    assert [buffer() is None for _, buffer in made] == [True] * 3


@pytest.mark.parametrize(
    ("step", "settings", "expected"),
    [(13, {}, 7), (20, {}, 20), (13, {"keep_every_steps": 15}, 2), (41, {}, 9), (41, {"at_end": False}, None)],
)
def test_the_steps_until_the_next_save(step, settings, expected):
    assert steps_until_due(step, grug.CheckpointConfig(every_steps=20, **settings), last_step=50) == expected


def test_a_worker_holds_buffers_only_just_before_a_save(cli):
    text = cli.run(*ALONE, "run.steps=20", "checkpoint.every_steps=20", *loop(SCENARIOS, "BeforeASave"))
    assert [line.partition("] ")[2] for line in text.splitlines() if " holds " in line] == [
        "step 2 holds False",
        "step 19 holds True",
        "step 19 holds False",
    ]


@pytest.mark.parametrize(("decay", "holds"), [(600_000, True), (0, False)])
def test_a_save_within_the_decay_of_the_last_takes_its_buffers_back_at_once(cli, decay, holds):
    settings = ["run.steps=40", "checkpoint.every_steps=20", f"allocator.dirty_decay_ms={decay}"]
    assert f"holds {holds}" in cli.run(*ALONE, *settings, *loop(SCENARIOS, "AfterASave"))
