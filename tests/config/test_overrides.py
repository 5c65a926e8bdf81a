import os
import re

import pytest

from grug.config.env.placeholders import config_values
from grug.config.loading import load
from grug.config.units import Duration


def flat(*overrides, source="tiny"):
    return config_values(load(source, overrides, shell={}).plain_config(), "")


@pytest.mark.parametrize("words", [["--checkpoint.keep_last=5"], ["--checkpoint.keep-last", "5"]])
def test_an_override_changes_its_key_and_no_other(words):
    before, after = flat(), flat(*words)
    assert {key for key in after if after[key] != before[key]} == {"checkpoint", "checkpoint.keep_last"}


@pytest.mark.parametrize(
    "text",
    ["include_router_fix", "include x.yaml", "true", "off", "1.10", "0123", "a,b", "run #3", "$HOME", "[a]", "~"],
)
def test_text_arrives_as_typed(text):
    config = load("tiny", [f"--run.name={text}", f"env.VALUE={text}"], shell={}).config
    assert config.run.name == config.env["VALUE"] == text


def test_unquoted_variables_in_a_file_are_text(write):
    env = load(write("env: {A: true, B: 1.10, C: 0123, D: 2024_01_01, E: 'null', F: null, G: ''}"), shell={}).config.env
    assert env == {"A": "true", "B": "1.10", "C": "0123", "D": "2024_01_01", "E": "null", "F": None, "G": ""}


def test_a_list_is_replaced_whole_and_its_siblings_stay(write):
    name = write("trainer: {data: {paths: [a.txt, b.txt], batch: 4}}")
    for text, paths in {"c.txt": ("c.txt",), "[c.txt, 010]": ("c.txt", "010"), "[]": ()}.items():
        data = load(name, [f"trainer.data.paths={text}"], shell={}).config.trainer.data
        assert (data.paths, data.batch) == (paths, 4)


def test_a_zero_in_a_file_is_not_mistaken_for_unset(write):
    assert load(write("allocator: {dirty_decay_ms: 0}"), shell={}).config.allocator.dirty_decay_ms == 0


@pytest.mark.parametrize(("text", "size"), [("16GiB", 2**34), ("16 GB", 16 * 10**9), ("1.5kib", 1536), ("1e6", 10**6)])
def test_sizes_take_units(text, size):
    config = load("tiny", [f"checkpoint.staging_per_process={text}"], shell={}).config
    assert config.checkpoint.staging_per_process == size


@pytest.mark.parametrize(("text", "seconds"), [("30m", 1800), ("1h30m", 5400), ("1h 5s", 3605), ("250ms", 0.25)])
def test_durations_read_and_write_back(text, seconds):
    assert Duration.parse(text) == Duration.parse(Duration(seconds).text()) == seconds


def test_the_run_directory_is_always_set():
    assert flat("run.name=x")["run.dir"] == "runs/x"
    assert flat("run.dir=~/x")["run.dir"] == os.path.expanduser("~/x")
    assert flat("run.dir=file:///data/x")["run.dir"] == "/data/x"
    assert flat("run.dir=s3://bucket/x")["run.dir"] == "s3://bucket/x"


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("run.steps=010", "leading zero"),
        ("run.steps=1:30", "not a whole number"),
        ("run.steps=yes", "not a whole number"),
        ("run.steps=1.5", "not a whole number"),
        ("run.steps=1e999", "64 bits"),
        ("run.steps=null", "cannot be null"),
        ("run.steps", "is not an override"),
        ("run.steps.x=1", "has no key x"),
        ("run=1", "holds keys"),
        ("steps=5", "Did you mean run.steps?"),
        ("chekpoint.keep_last=5", "Did you mean checkpoint.keep_last?"),
        ("NCCL_DEBUG=INFO", "Did you mean env.NCCL_DEBUG?"),
        ("trainer.optimizer.learning_rate=nan", "not a finite number"),
        ("trainer.data.paths=a,b", "Write [a, b]"),
        ("trainer.data.paths=[a", "trainer.data.paths is not valid YAML"),
        ("checkpoint.staging_per_process=16G", "Write 16GiB"),
        ("run.dir=http://host/x", "cannot be on http://"),
        ("run.dir=s3:/bucket", "would be a local folder"),
        ("run.name=../x", "cannot name a folder"),
        ("run.command=[]", "names no program"),
        ("cluster.accelerator=cpuu", "Did you mean cpu?"),
        ("cluster.nodes=1e9", "The limits are"),
        ("mesh.expert=3", "use 1, 2 or 4"),
        ("mesh.expert=0", "is not a size"),
        ("mesh.expert=-1", "Only one axis"),
        ("mesh.data=2", "does not equal the 4 devices"),
        ("env.GRUG_RANK=1", "set by grug"),
        ("env.A={grug.rnak}", "Did you mean {grug.rank}?"),
        ("env.A={grug.config.run.step}", "Did you mean {grug.config.run.steps}?"),
        ("env.MALLOC_CONF=dirty_decay:0", "Did you mean dirty_decay_ms?"),
        ("env.MALLOC_CONF=narenas=2", "name:value"),
        ("env.MALLOC_CONF=background_thread:1", "takes true or false"),
        ("env.XLA_FLAGS=$XLA_FLAGS --xla_a", "$ is not expanded"),
        ("env.XLA_FLAGS=--xla_a='x", "never closed"),
        ("env_from_shell=ABSENT", "this shell lacks"),
        ("env_from_shell=CUDA_VISIBLE_DEVICES", "never passes to workers"),
    ],
)
def test_a_bad_override_is_one_problem_that_names_its_cause(refusal, override, message):
    (line,) = refusal("tiny", [override]).splitlines()
    assert line.startswith("command line: ")
    assert message in line


def test_the_trainer_is_checked_unless_a_command_replaces_it(refusal):
    assert "experts" in refusal("tiny", ["trainer.model.experts=6"])
    assert load("tiny", ["trainer.model.experts=6"], command=["true"], shell={}).config.run.command == ("true",)


def test_a_combination_that_does_nothing_is_a_warning():
    (warning,) = load("tiny", ["allocator.kind=system"], shell={"MALLOC_CONF": "narenas:1"}).warnings
    assert warning.startswith("shell: only jemalloc reads MALLOC_CONF")


@pytest.mark.parametrize(
    ("key", "suggested"),
    [
        ("recovry.compiler.x", None),
        ("memory.standby", "recovery.standby"),
        ("chekpoint.evry_steps", "checkpoint.every_steps"),
        ("model.layers", "trainer.model.layers"),
        ("model.depth", None),
        ("run.step.x", None),
        ("evn.NCCL_DEBUG", "env.NCCL_DEBUG"),
    ],
)
def test_only_a_key_that_exists_is_suggested(refusal, key, suggested):
    assert re.findall(r"Did you mean (\S+)\?", refusal("tiny", [f"{key}=1"])) == ([suggested] if suggested else [])
