import os
import re
import shutil
from pathlib import Path

import jax
from support.harness import ALONE, LOCAL, loop

from grug.checkpoint.arrays.reader import restore
from grug.storage import open_store

NO_STEP_CADENCE = ["checkpoint.every_steps=null", "run.steps=100000"]


def seen(checkpoint):
    """How many steps the saved state has been through."""
    vector = jax.ShapeDtypeStruct((64,), "float32")
    like = {"weights": vector, "momentum": vector, "key": jax.random.key(0), "seen": jax.ShapeDtypeStruct((), "int32")}
    folder, _, name = checkpoint["path"].rpartition("/")
    return int(restore(open_store(folder), name, like, staging_bytes=1 << 20)["seen"])


def test_all_ranks_save_one_step_by_time_and_on_request_whatever_their_clocks(cli):
    skew = "start:real = time.monotonic; time.monotonic = lambda: real() * (1 + 50 * rank); time.time = time.monotonic"
    # The ranks leave together, at a step that rank 0 names.
    leave = """after:
if rank == 0 and os.path.exists('go') and not os.path.lexists('last'): os.symlink(str(step + 5), 'last')
stop = os.path.lexists('last') and step == int(os.readlink('last')); time.sleep(0.01)"""
    run = cli.launch(
        LOCAL, *NO_STEP_CADENCE, "checkpoint.every_time=1s", "checkpoint.keep_last=1000", *loop(skew, leave)
    )
    run.expect("saved step", 2)
    step, path = re.search(r"saved step (\d+) in (.*)", cli("save", cli.run_dir)).groups()
    assert {"step": int(step), "path": path, "permanent": False} in cli.status()["checkpoints"]
    (cli.folder / "go").touch()

    assert "failed" not in run.finish()
    checkpoints = cli.status()["checkpoints"]
    assert len(checkpoints) >= 4
    assert [seen(each) for each in checkpoints] == cli.saved_steps()
    assert checkpoints[-1]["step"] == int(os.readlink(cli.folder / "last"))
    assert "is not running" in cli("save", cli.run_dir, code=2)


def test_retention_holds_across_launches_and_spares_what_is_not_the_runs_own(cli):
    cadence = ["checkpoint.every_steps=2", "checkpoint.keep_every_steps=5", "checkpoint.keep_last=2"]
    cli.run(*ALONE, *cadence, "run.steps=7", *loop())
    assert cli.saved_steps() == [5, 6, 7]
    newest = cli.status()["checkpoints"][-1]["path"]
    theirs = [f"{newest}-backup", f"{newest[:-8]}00000000"]
    for copy in theirs:
        shutil.copytree(newest, copy)
    abandoned = Path(newest.replace("00000007", "00000009"))
    (abandoned / "weights").mkdir(parents=True)

    cli("resume", cli.run_dir, "run.steps=11")

    assert [(each["step"], each["permanent"]) for each in cli.status()["checkpoints"]] == [
        (5, True),
        (10, True),
        (11, False),
    ]
    assert all(map(os.path.exists, theirs)) and not abandoned.exists()


def test_a_save_that_comes_due_during_another_waits_and_the_wait_is_reported(cli):
    # Rank 1 begins its first save only once rank 0 has come to its second.
    command = cli.script("""
        import os, time, grug
        with grug.Worker.start() as worker:
            for step in worker.steps():
                if (worker.rank, step) == (0, 2):
                    open("second", "w").close()
                while (worker.rank, step) == (1, 1) and not (os.path.exists("second") and not time.sleep(0.5)):
                    time.sleep(0.01)
                worker.finish_step({"step": step})
    """)
    assert "for the save before" in cli.run(LOCAL, "run.steps=2", "checkpoint.every_steps=1", *command)
    first, second = cli.report()["saves"]
    assert first["queued_seconds"] < second["queued_seconds"] <= second["blocked_seconds"]


def test_moving_the_optimizer_off_the_device_after_a_save_frees_it(cli):
    command = cli.script("""
        import gc, time, weakref, jax, jax.numpy as jnp, psutil, grug
        with grug.Worker.start() as worker:
            device = jax.NamedSharding(worker.mesh, jax.P("expert"))
            state = worker.restore_or_init(lambda: {"optimizer": jnp.ones(2**25, device=device)})
            for step in worker.steps():
                assert not gc.isenabled()
                jax.block_until_ready(state)
                before = psutil.Process().memory_info().rss
                worker.finish_step(state)
                worker.wait_for_save()
                old = weakref.ref(state["optimizer"])
                state["optimizer"] = jax.device_put(old(), device.with_memory_kind("pinned_host")).block_until_ready()
                assert old() is None
                assert [array.sharding.memory_kind for array in jax.live_arrays() if array.size > 99] == ["pinned_host"]
                # XLA may hand a buffer back from a thread of its own.
                deadline = time.monotonic() + 20
                while psutil.Process().memory_info().rss - before > 2**26:
                    assert time.monotonic() < deadline
                    time.sleep(0.01)
    """)
    cli.run(*ALONE, "run.steps=1", "allocator.dirty_decay_ms=0", *command)


def test_garbage_is_collected_on_all_ranks_at_the_same_steps_and_no_others(cli):
    watch = "start:import gc; gc.callbacks.append(lambda phase, _: phase == 'stop' and step and print('gc at', step))"
    litter = "before:junk = [[] for _ in range(50_000 * (rank + 1))]"
    output = cli.run(LOCAL, "run.steps=7", "run.gc_every_steps=3", *loop(watch, litter, "end:gc.callbacks.clear()"))
    assert sorted(re.findall(r"rank (\d)\] gc at (\d)", output)) == [("0", "3"), ("0", "6"), ("1", "3"), ("1", "6")]


def test_a_state_that_is_not_finite_never_replaces_a_sound_checkpoint(cli):
    poison = "computed:if step == 4: state['momentum'] = state['momentum'].at[63].set(jnp.inf)"
    output = cli.run(LOCAL, "run.steps=4", "checkpoint.every_steps=2", "checkpoint.keep_last=1", *loop(poison), code=1)
    assert "holds NaN or infinity, in ['momentum']" in output
    assert cli.saved_steps() == [2]


def test_what_cannot_be_saved_is_refused_at_the_first_step(cli):
    output = cli.run(*ALONE, "checkpoint.every_steps=300", *loop("computed:state['name'] = 'text'"), code=2)
    assert "Cannot save the leaf ['name']" in output
    assert cli.status()["step"] <= 1


def test_ranks_that_leave_at_different_steps_fail_instead_of_hanging(cli):
    command = cli.script("""
        import grug
        with grug.Worker.start() as worker:
            for step in worker.steps():
                worker.finish_step({"step": step})
                if step == 2 + worker.rank:
                    break
    """)
    assert "Every rank must leave its loop at the same step" in cli.run(LOCAL, *command, code=1)
    assert cli.saved_steps() == []
