"""The real MaxText through launch/maxtext-tiny.yaml. Run it with `scripts/test-optional maxtext`."""

import os
import re
import shutil
import signal

import pytest
from support.harness import eventually
from support.peers import assert_a_worker_starts_with, digests_by, link_maxtext

from grug.report.logs import read_logs
from grug.rundir.directory import RunDirectory

pytestmark = [
    pytest.mark.skipif(not os.environ.get("MAXTEXT_PYTHON"), reason="needs scripts/test-optional maxtext"),
    pytest.mark.timeout(900),
]


def printed_steps(cli, attempt):
    """What MaxText itself says in rank 0, as (step, loss)."""
    log = b"".join(read_logs(RunDirectory.existing(cli.run_dir), rank=0, attempt=attempt, follow=False)).decode()
    return [(int(step), float(loss)) for step, loss in re.findall(r"completed step: (\d+),.*?, loss: ([\d.]+)", log)]


def test_maxtext_continues_from_its_checkpoint_after_a_kill_a_preemption_and_a_stop(cli):
    link_maxtext(cli, os.environ["MAXTEXT_PYTHON"])
    # Too many steps to end before a signal arrives.
    settings = [f"run.dir={cli.run_dir}", "run.steps=1e6", "env.M_LEARNING_RATE_SCHEDULE_STEPS=200"]
    run = cli.start("run", "launch/maxtext-tiny.yaml", *settings)

    def wait_for_a_save(attempt):
        run.expect(r"\[rank 0\].* Attempting to initialize the jax distributed system", attempt)
        before = max(cli.saved_steps(), default=20)
        eventually(lambda: max(cli.saved_steps(), default=0) > before, "a new checkpoint")
        assert cli.status()["attempts"] == attempt
        return max(cli.saved_steps())

    before_kill = wait_for_a_save(1)
    os.kill(cli.status()["workers"][1]["pid"], signal.SIGKILL)

    wait_for_a_save(2)
    os.kill(cli.status()["workers"][1]["pid"], signal.SIGTERM)
    run.expect(r"\[rank 1\].* SIGTERM caught at")
    run.expect(r"Training stopped: Job received termination signal", 2)

    wait_for_a_save(3)
    cli("stop", cli.run_dir)
    assert "cannot reach" not in run.finish(75)

    stopped_at = max(cli.saved_steps())
    cli("resume", cli.run_dir, f"run.steps={stopped_at + 6}", "checkpoint.keep_last=1")

    fresh, after_kill, after_preemption, after_stop = (printed_steps(cli, attempt) for attempt in (1, 2, 3, 4))
    first_step, first_loss = after_kill[0]
    assert first_step > before_kill and first_step % 20 == 1
    assert first_loss < fresh[0][1] - 0.5, "the weights were not restored"
    # A preemption and a stop each save first, so no step is lost.
    assert after_preemption[0][0] - after_kill[-1][0] in (1, 2)
    assert stopped_at >= after_preemption[-1][0]
    assert [step for step, _ in after_stop] == list(range(stopped_at + 1, stopped_at + 6))
    status = cli.status()
    assert (status["state"], cli.saved_steps()) == ("finished", [stopped_at + 5])
    allocators = [worker["allocator"] for worker in status["workers"]]
    assert [(each["kind"], each["dirty_decay_ms"], each["arenas"]) for each in allocators] == [
        ("jemalloc", 10000, 2)
    ] * 2


def test_a_checkpoint_of_maxtexts_starts_a_worker_or_goes_on_under_the_recipe(cli):
    python = os.environ["MAXTEXT_PYTHON"]
    link_maxtext(cli, python)
    cli("run", "launch/maxtext-tiny.yaml", f"run.dir={cli.run_dir}", "run.steps=4")
    step = cli.folder / "run/maxtext/checkpoints/3"
    assert_a_worker_starts_with(cli, digests_by(python, "maxtext", step), cli.folder / "run/maxtext", 4)

    cli.run_dir = str(cli.folder / "moved")
    shutil.copytree(step, cli.folder / "moved/maxtext/checkpoints/3")
    cli("run", "launch/maxtext-tiny.yaml", f"run.dir={cli.run_dir}", "run.steps=6")
    assert [step for step, _ in printed_steps(cli, 1)] == [4, 5]
