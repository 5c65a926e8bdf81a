"""`grug fork`, and the settings that only a new run uses."""

# ruff: noqa: F811
from pathlib import Path

import pytest
from support.harness import ALONE, loop
from support.stored import grug, unpack  # noqa: F401

from grug.checkpoint import manager
from grug.config.loading import load
from grug.launcher.fork import config_at
from grug.launcher.init_source import find_source, ignored_settings
from grug.rundir.directory import RunDirectory
from grug.rundir.stored_config import stored_config


def test_a_fork_leaves_out_what_its_parent_does_and_then_needs_no_parent(cli):
    unpack(cli.folder)
    parent_losses, fork = cli.losses(), cli.folder / "other"
    cli("fork", cli.run_dir, fork, "--from", 4, "run.steps=6")
    Path(cli.run_dir).rename(cli.folder / "moved")
    cli.run_dir = str(fork)
    assert "ignored" not in cli("resume", fork, "run.steps=7")
    assert dict(cli.losses()) == pytest.approx(dict(parent_losses[4:]), rel=1e-5)
    assert f"forked from {cli.folder}/run at step 4, leaving out step 5" in cli("status", fork)


def test_a_fork_has_the_config_that_the_parent_trained_the_next_step_with(grug):
    directory = RunDirectory.existing("run")
    newest = stored_config(directory)
    configs = {each.step: config_at(directory, each, newest).config for each in manager.read_catalog(directory)}
    # The first launch kept five checkpoints, and the second two. Step 4 was saved by the first, and left by the second.
    assert {step: config.checkpoint.keep_last for step, config in configs.items()} == {4: 2, 5: 5, 6: 2, 7: 2, 8: 5}
    assert {config.run.steps for config in configs.values()} == {7}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["new"], "run.steps=7 leaves no step after run.init_step=7"),
        (["new", "--from", 2], "no complete checkpoint of step 2"),
        (["new", "run.steps=9", "run.dir=elsewhere"], "grug fork sets run.dir itself"),
        (["new", "run.steps=9", "trainer.model.layers=2"], "a fork goes on with the same weights"),
        (["fork", "run.steps=9"], "holds a run already"),
        (["run", "run.steps=9"], "holds a run already"),
        (["run.steps=9"], "give a run directory, and then a new folder"),
    ],
)
def test_a_fork_that_is_refused_leaves_nothing_behind(grug, words, message):
    before = sorted(Path().rglob("*"))
    assert message in grug("fork", "run", *words, code=2)
    assert sorted(Path().rglob("*")) == before


def test_a_new_runs_settings_are_said_to_be_ignored_only_when_they_are_given_for_this_launch(grug):
    stored = stored_config(RunDirectory.existing("fork"))
    assert ignored_settings(stored, set()) is None
    assert ignored_settings(stored, {"run.init_from"}).startswith("run.init_from is ignored")
    # As when a config file has been edited.
    edited = load(stored, ["run.init_only=[params]", "run.init_step=3"])
    assert ignored_settings(edited, set()).startswith("run.init_only, run.init_step are ignored")
    assert ignored_settings(load(edited, ["run.dir=new"]), {"run.init_step"}) is None


def test_a_variable_that_a_fork_or_a_resume_does_not_take_from_the_shell_is_named(grug, monkeypatch):
    monkeypatch.setenv("MALLOC_CONF", "dirty_decay_ms:0")
    monkeypatch.setenv("XLA_FLAGS", "--xla_backend_optimization_level=0")
    for words in (["fork", "run", "fork", "run.steps=9"], ["resume", "run", "--from", 1]):
        [warning] = [line for line in grug(*words, code=2).splitlines() if "this shell's" in line]
        assert "MALLOC_CONF" in warning and "XLA_FLAGS" not in warning
    assert "this shell's MALLOC_CONF" not in grug("resume", "run", "--from", 1, "env.MALLOC_CONF=narenas:3", code=2)


def test_a_source_of_another_step_than_init_step_is_warned_of(grug):
    stored, said = stored_config(RunDirectory.existing("fork")), []
    for step in (7, 0, 3):
        find_source(load(stored, ["run.init_from=run", f"run.init_step={step}", "run.steps=9"]), said.append)
    [warning] = said
    assert "after step 7, and this run goes on from step 3" in warning


def test_a_run_counts_on_from_init_step_and_says_when_it_is_ignored(cli):
    words = [*ALONE, "run.init_step=100", "checkpoint.every_steps=1", "checkpoint.keep_every_steps=100"]
    assert "ignored" not in cli.run(*words, "run.steps=103", *loop())
    assert [step for step, _ in cli.losses()] == [101, 102, 103] and cli.saved_steps() == [102, 103]
    assert "run.init_step is ignored" in cli.run(*words, "run.steps=103", "--", "true")
