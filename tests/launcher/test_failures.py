"""Errors, kills and lack of memory, in real gangs."""

import numpy as np
import pytest
from support.harness import ALONE, LOCAL, SMALL_MODEL, loop

from grug.config.sections.faults import FaultsConfig
from grug.hostmem import oom
from grug.launcher.gang.attempt import Outcome
from grug.launcher.gang.verdict import Failure, first_cause
from grug.launcher.restarts import Setbacks, decide

SHORT = ["run.steps=8", "checkpoint.every_steps=2"]
# More than the address space. jemalloc maps anything smaller without reserving it, and filling that would succeed
# until the kernel steps in.
DEVICE_OOM = "jnp.ones(2**50, 'int8').block_until_ready()"


def verdict(cli):
    status = cli.status()
    return status["state"], status["attempts"], *(status["failure"][key] for key in ("kind", "rank", "step"))


def test_progress_refills_the_budget_and_the_losses_are_those_of_an_unbroken_run(cli):
    cli.run(LOCAL, *SHORT, *loop())
    unbroken = cli.losses()
    cli.run_dir += "-broken"
    error = "before:if (rank, step) == (1, 3) and once('a'): raise ValueError('boom')"
    kill = "before:if (rank, step) == (0, 6) and not worker.wait_for_save() and once('b'): os.kill(os.getpid(), 9)"

    cli.run(LOCAL, *SHORT, "faults.max_restarts=1", *loop(error, kill))

    report = cli.report()
    assert [(each["kind"], each["rank"], each["step"]) for each in report["failures"]] == [
        ("error", 1, 3),
        ("killed", 0, 6),
    ]
    assert report["failures"][0]["last_lines"][-1] == "ValueError: boom"
    assert (report["state"], report["attempts"], report["resumed_from"]) == ("finished", 3, 4)
    assert cli.losses() == unbroken


def test_a_save_under_way_is_committed_and_a_repeated_failure_ends_the_run_early(cli):
    output = cli.run(
        LOCAL, *SHORT, *loop("before:if (rank, step) == (1, 3): raise KeyError(os.getpid() + 1000)"), code=1
    )
    assert "the same failure happened twice" in output
    assert (verdict(cli), cli.saved_steps()) == (("failed", 2, "error", 1, 3), [2])


def test_a_command_is_restarted_until_its_budget_is_used_up(cli):
    command = [
        "--",
        "sh",
        "-c",
        "[ $GRUG_RANK = 0 ] && exec sleep 1000; echo x >> tries; echo try $(wc -l < tries); exit 5",
    ]
    assert "faults.max_restarts=2 is used up" in cli.run(LOCAL, "faults.max_restarts=2", *command, code=1)
    assert verdict(cli) == ("failed", 3, "error", 1, None)


def test_an_error_in_a_plain_jax_program_ends_the_gang_although_that_rank_blocks_at_exit(cli):
    command = cli.script("""
        import os, time, jax
        rank = int(os.environ["GRUG_RANK"])
        at = os.environ["GRUG_COORDINATOR"]
        jax.distributed.initialize(at, 2, rank, coordinator_bind_address=at, cluster_detection_method="deactivate")
        if rank == 1:
            raise RuntimeError("my own fault")
        time.sleep(1000)
    """)
    assert "RuntimeError: my own fault" in cli.run(LOCAL, "faults.max_restarts=0", *command, code=1)
    assert verdict(cli) == ("failed", 1, "error", 1, None)


@pytest.mark.parametrize(("fault", "memory"), [(DEVICE_OOM, "device"), ("np.ones(2**50, 'int8')", "host")])
def test_one_rank_out_of_memory_stops_the_gang_with_its_size_and_the_remedies(cli, fault, memory):
    output = cli.run(LOCAL, *SHORT, *loop(f"before:if (rank, step) == (1, 3): {fault}"), code=1)
    assert verdict(cli) == ("failed", 1, "oom", 1, 3)
    failure = cli.status()["failure"]
    assert (failure["memory"], failure["bytes"]) == (memory, 2**50)
    assert f"out of {memory} memory" in output and "faults.on_oom=skip" in output


def test_a_loop_cannot_swallow_an_error_that_surfaces_in_finish_step(cli):
    swallow = """before:
if step == 3:
    class Huge:
        __array__ = lambda *_, **__: jnp.ones(2**50, 'int8').block_until_ready()
    try: worker.finish_step(state, loss=Huge())
    except BaseException: print('swallowed')"""
    assert "swallowed" not in cli.run(*ALONE, *SHORT, *loop(swallow), code=1).replace("print('swallowed')", "")
    assert verdict(cli) == ("failed", 1, "oom", 0, 3)


def test_skip_drops_the_same_batch_on_all_ranks_and_is_limited(cli):
    batches = np.random.default_rng(7).normal(size=8).tolist()
    too_large = f"before:if rank == 1 and target in ({batches[2]!r}, {batches[6]!r}): {DEVICE_OOM}"
    settings = [LOCAL, *SHORT, "faults.on_oom=skip", "faults.max_restarts=0", "faults.max_skips=1"]
    assert "faults.max_skips=1" in cli.run(*settings, *loop(too_large), code=1)
    report = cli.report()
    assert (verdict(cli), report["skipped_steps"]) == (("failed", 2, "oom", 1, 7), [3])
    assert [(step["step"], step["target"]) for step in report["steps"]] == [
        (n, batches[n - 1]) for n in (1, 2, 4, 5, 6)
    ]


def test_a_loss_that_is_not_finite_stops_the_run_for_good(cli):
    output = cli.run(*ALONE, *SHORT, *loop("computed:if step == 4: loss = loss * jnp.nan"), code=1)
    assert "the loss is nan" in output
    assert (verdict(cli), cli.saved_steps()) == (("failed", 1, "error", 0, 4), [2])


def test_a_config_error_in_the_built_in_trainer_is_not_retried(cli):
    (cli.folder / "bad.jsonl").write_text("{not json\n")
    assert "bad.jsonl" in cli.run(LOCAL, *SMALL_MODEL, "trainer.data.paths=bad.jsonl", code=2)
    assert cli.status()["attempts"] == 1


@pytest.mark.parametrize("hook", ["end:if rank == 1: 1 / 0", "teardown:if rank == 1: os.abort()"])
def test_a_finished_run_is_not_relaunched_for_an_error_in_its_teardown(cli, hook):
    assert "training had finished and was saved when rank 1" in cli.run(LOCAL, "run.steps=2", *loop(hook))
    assert (cli.status()["state"], cli.status()["attempts"], cli.saved_steps()) == ("finished", 1, [2])


def test_peers_that_lost_their_connection_are_not_the_cause_even_if_heard_first():
    echo = Failure("error", "JaxRuntimeError: INTERNAL: Gloo all-reduce failed: Connection closed by peer", rank=0)
    cause = Failure("error", "ConnectionResetError: Connection reset by peer", rank=5)
    assert first_cause([echo, cause, Failure("killed", "killed by SIGKILL", rank=2)]) is cause
    assert first_cause([echo]) is echo


def test_endless_preemption_without_progress_ends():
    setbacks, restarts = Setbacks(), 0
    while (
        decision := decide(Outcome("preempted"), setbacks, FaultsConfig(max_restarts=0), skips=0, seconds=1)
    ).restart:
        setbacks, restarts = decision.setbacks, restarts + 1
    assert restarts == 20


@pytest.mark.parametrize(
    ("text", "memory", "size"),
    [
        ("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 12.5GiB.", "device", 25 * 2**29),
        ("RESOURCE_EXHAUSTED: Ran out of memory in memory space hbm. Used 34.5G of 30.75G hbm.", "device", 69 * 2**29),
        ("RESOURCE_EXHAUSTED: Out of host memory while trying to allocate 1024 bytes.", "host", 1024),
        ("MemoryError", "host", None),
        ("grpc RESOURCE_EXHAUSTED: Quota exceeded for requests per minute", None, None),
    ],
)
def test_the_errors_of_accelerators_are_read(text, memory, size):
    assert (oom.exhausted_memory(text), oom.requested_bytes(text)) == (memory, size)
