"""Errors, kills and lack of memory, in real gangs."""

from pathlib import Path

import numpy as np
import pytest
from support.harness import ALONE, LOCAL, SMALL_MODEL, loop, program

PROGRAMS = Path(__file__).with_name("programs")
SCENARIOS = PROGRAMS / "failures.py"
SHORT = ["run.steps=8", "checkpoint.every_steps=2"]


def verdict(cli):
    status = cli.status()
    return status["state"], status["attempts"], *(status["failure"][key] for key in ("kind", "rank", "step"))


def test_progress_refills_the_budget_and_the_losses_are_those_of_an_unbroken_run(cli):
    cli.run(LOCAL, *SHORT, *loop())
    unbroken = cli.losses()
    cli.run_dir += "-broken"

    cli.run(LOCAL, *SHORT, "faults.max_restarts=1", *loop(SCENARIOS, "RaiseThenDie"))

    report = cli.report()
    assert [(each["kind"], each["rank"], each["step"]) for each in report["failures"]] == [
        ("error", 1, 3),
        ("killed", 0, 6),
    ]
    assert report["failures"][0]["last_lines"][-1] == "ValueError: boom"
    assert (report["state"], report["attempts"], report["resumed_from"]) == ("finished", 3, 4)
    assert cli.losses() == unbroken


def test_an_error_in_a_plain_jax_program_ends_the_gang_although_that_rank_blocks_at_exit(cli):
    command = program(PROGRAMS / "plain_jax_error.py")
    assert "RuntimeError: my own fault" in cli.run(LOCAL, "faults.max_restarts=0", *command, code=1)
    assert verdict(cli) == ("failed", 1, "error", 1, None)


@pytest.mark.parametrize(("scenario", "memory"), [("OutOfDeviceMemory", "device"), ("OutOfHostMemory", "host")])
def test_one_rank_out_of_memory_stops_the_gang_with_its_size_and_the_remedies(cli, scenario, memory):
    output = cli.run(LOCAL, *SHORT, *loop(SCENARIOS, scenario), code=1)
    assert verdict(cli) == ("failed", 1, "oom", 1, 3)
    failure = cli.status()["failure"]
    assert (failure["memory"], failure["bytes"]) == (memory, 2**50)
    assert f"out of {memory} memory" in output and "faults.on_oom=skip" in output


def test_a_loop_cannot_swallow_an_error_that_surfaces_in_finish_step(cli):
    assert "swallowed" not in cli.run(*ALONE, *SHORT, *loop(SCENARIOS, "CatchErrorOfFinishStep"), code=1)
    assert verdict(cli) == ("failed", 1, "oom", 0, 3)


def test_skip_drops_the_same_batch_on_all_ranks_and_is_limited(cli):
    batches = np.random.default_rng(7).normal(size=8).tolist()
    too_large = loop(SCENARIOS, "OutOfMemoryOnBatches", batches[2], batches[6])
    settings = [LOCAL, *SHORT, "faults.on_oom=skip", "faults.max_restarts=0", "faults.max_skips=1"]
    assert "faults.max_skips=1" in cli.run(*settings, *too_large, code=1)
    report = cli.report()
    assert (verdict(cli), report["skipped_steps"]) == (("failed", 2, "oom", 1, 7), [3])
    assert [(step["step"], step["target"]) for step in report["steps"]] == [
        (n, batches[n - 1]) for n in (1, 2, 4, 5, 6)
    ]


def test_a_loss_that_is_not_finite_stops_the_run_for_good(cli):
    output = cli.run(*ALONE, *SHORT, *loop(SCENARIOS, "NanLoss"), code=1)
    assert "the loss is nan" in output
    assert (verdict(cli), cli.saved_steps()) == (("failed", 1, "error", 0, 4), [2])


def test_a_config_error_in_the_built_in_trainer_is_not_retried(cli):
    (cli.folder / "bad.jsonl").write_text('{"text": "The launcher reads no further."}\n{not json\n')
    assert "bad.jsonl:2" in cli.run(LOCAL, *SMALL_MODEL, "trainer.data.paths=bad.jsonl", code=2)
    assert cli.status()["attempts"] == 1


@pytest.mark.parametrize("scenario", ["RaiseAfterLastStep", "AbortInTeardown"])
def test_a_finished_run_is_not_relaunched_for_an_error_in_its_teardown(cli, scenario):
    assert "training had finished and was saved when rank 1" in cli.run(
        LOCAL, "run.steps=2", *loop(SCENARIOS, scenario)
    )
    assert (cli.status()["state"], cli.status()["attempts"], cli.saved_steps()) == ("finished", 1, [2])
