import json

import fsspec
import pytest

from grug.config.loading import load
from grug.config.schema import LaunchConfig

CLEAN = "run:\n  name: café 🦴\n  steps: 100000\nallocator:\n  reuse_large: false\n"
AS_DATA = {"run": {"name": "café 🦴", "steps": 100000}, "allocator": {"reuse_large": False}}
SAVED = {
    "utf-8 with a mark": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16 without a mark": CLEAN.encode("utf-16-be"),
    "utf-16-le without a mark": CLEAN.encode("utf-16-le"),
    "utf-16-be with a mark": f"\ufeff{CLEAN}".encode("utf-16-be"),
    "utf-16-le whose second character has a zero byte": f"#\u4e00\n{CLEAN}".encode("utf-16-le"),
    "utf-32": CLEAN.encode("utf-32"),
    "utf-32-be with a mark": f"\ufeff{CLEAN}".encode("utf-32-be"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "comments and markers": f"# a note\n---\n{CLEAN}  # more\n...\n",
    "empty sections": f"{CLEAN}env:\ncheckpoint:\nmesh: {{}}\n",
    "json": json.dumps(AS_DATA),
    "json with tabs": json.dumps(AS_DATA, indent="\t"),
    "dotted": "run.name: café 🦴\nrun: {steps: 1e5}\nallocator.reuse-large: off\n",
    "merge keys": "run:\n  <<: [{steps: 100_000}, {steps: 1, name: x}]\n  name: café 🦴\nallocator: {reuse_large: No}",
}


@pytest.mark.parametrize("content", SAVED.values(), ids=SAVED)
def test_a_file_means_the_same_however_it_is_saved(write, content):
    assert load(write(content), shell={}).config == load(write(CLEAN, "clean.yaml"), shell={}).config


def test_an_alias_takes_the_type_of_each_place_that_uses_it(write):
    config = load(write("run: {steps: &n 50}\nenv: {STEPS: *n}"), shell={}).config
    assert (config.run.steps, config.env) == (50, {"STEPS": "50"})


LAUGHS = "a0: &a0 [x, x]\n" + "".join(f"a{i}: &a{i} [{', '.join([f'*a{i - 1}'] * 9)}]\n" for i in range(1, 12))
CHAIN = "a0: &a0 [x]\n" + "".join(f"a{i}: &a{i} [*a{i - 1}]\n" for i in range(1, 100))
BAD = {
    "empty": ("# nothing\n", "my.yaml: is empty"),
    "list": ("- a\n", "my.yaml:1: a config is a mapping"),
    "duplicate": ("run:\n  steps: 1\n  steps: 2\n", "my.yaml:3: duplicate key steps, first given at my.yaml:2"),
    "dotted duplicate": ("run: {steps: 1}\nrun.steps: 2\n", "my.yaml:2: duplicate key run.steps"),
    "tag": ("run:\n  name: !!python/name:os.system x\n", "my.yaml:2: a config is plain data"),
    "syntax": ("run:\n\tsteps: 1\n", "my.yaml:2: is not valid YAML"),
    "two documents": ("run: {}\n---\nrun: {}\n", "my.yaml:3: a second document"),
    "latin-1": ("run:\n  name: café\n".encode("latin-1"), "my.yaml:2: is not UTF-8"),
    "latin-1 after a mark": (b"\xef\xbb\xbfrun:\n\xe9", "my.yaml:2: is not UTF-8"),
    "cut utf-16": ("run:\n  name: x".encode("utf-16")[:-1], "my.yaml:2: is not UTF-8 or UTF-16"),
    "control": ("run: \x01\n", "control characters"),
    "null": ("run:\n  steps:\n", "my.yaml:2: run.steps cannot be null"),
    "empty variable": ("env:\n  FOO:\n", 'Write "" for empty text'),
    "bare placeholder": ("env:\n  RANK: {grug.rank}\n", "Quote text that starts with {"),
    "command in one string": ("run: {command: python train.py}", "run.command takes a list"),
    "size": ("#" * (2**20 + 1), "larger than 1 MiB"),
    "depth": ("[" * 100_000, "32 levels"),
    "aliases": (LAUGHS, "100,000 values"),
    "depth by aliases": (CHAIN, "32 levels"),
    "recursive alias": ("run: &a {name: *a}", "no complete anchor"),
    "own parent": ("extends: my.yaml", "my.yaml:1: extends goes in a circle: my.yaml -> my.yaml"),
    "missing parent": ("extends: tinny", "my.yaml:1: tinny: no such file or preset"),
}


@pytest.mark.parametrize(("content", "message"), BAD.values(), ids=BAD)
def test_a_bad_file_is_refused_with_its_place_and_cause(write, refusal, content, message):
    assert message in refusal(write(content))


def test_a_syntax_error_does_not_quote_a_secret(write, refusal):
    assert "abc123" not in refusal(write("env:\n  HF_TOKEN: abc123: x\n"))


def test_every_problem_is_reported_at_once_at_any_depth_of_extends(write, refusal):
    write("checkpoint:\n  evry_steps: 5\n", "sub/base.yaml")
    write("extends: base.yaml\nallocator: {kind: jemaloc}\n", "sub/middle.yaml")
    lines = refusal(write("extends: sub/middle.yaml\nmesh: {expert: 3}"), ["checkpoint.keep_last=0"]).splitlines()
    assert lines[:3] == [
        "sub/base.yaml:2: unknown key checkpoint.evry_steps. Did you mean checkpoint.every_steps?",
        "sub/middle.yaml:2: allocator.kind=jemaloc is not a choice. Did you mean jemalloc?",
        "command line: checkpoint.keep_last=0 is too small. It must be at least 1.",
    ]
    assert lines[3].startswith("my.yaml:2: mesh.expert=3 does not divide")


def test_a_base_that_two_parents_share_does_not_undo_the_first(write):
    write("extends: tiny\nrun: {steps: 7}", "a.yaml")
    write("extends: tiny\nrun: {seed: 8}", "b.yaml")
    resolved = load(write("extends: [a.yaml, b.yaml]"), shell={})
    assert (resolved.config.run.steps, resolved.config.run.seed, resolved.config.run.name) == (7, 8, "tiny")
    assert resolved.origins["run.steps"] == "a.yaml:2"


def test_files_in_the_working_directory_never_shadow_a_preset(write):
    write("run: {name: mine}", "configs/tiny.yaml")
    write("run: {name: mine}", "tiny")
    assert load("tiny", shell={}).config.run.name == "tiny"
    assert load("./tiny", shell={}).config.run.name == "mine"


def test_extends_is_relative_to_a_url():
    memory = fsspec.filesystem("memory")
    memory.pipe({"/grug-test/base.yaml": b"run: {steps: 3}", "/grug-test/a/my.yaml": b"extends: ../base.yaml"})
    assert load("memory://grug-test/a/my.yaml", shell={}).config.run.steps == 3


def test_a_file_orders_the_mesh_and_an_override_does_not(write):
    name = write("cluster: {devices_per_process: 8}\nmesh: {replica: 2, expert: 2, data: -1}")
    mesh = load(name, ["mesh.data=4", "mesh.replica=1"], command=["true"], shell={}).mesh
    assert list(mesh.items()) == [("replica", 1), ("expert", 2), ("data", 4)]


def test_the_default_free_axis_gives_way_to_the_users():
    assert load("tiny", ["mesh.expert=1"], shell={}).mesh == {"data": 4, "expert": 1}
    overrides = ["cluster.devices_per_process=4", "mesh.expert=-1"]
    assert load(LaunchConfig(), overrides, shell={}).mesh == {"data": 1, "expert": 4}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("```yaml\nextends: tiny\n```", "Line 1 is a Markdown fence"),
        ("extends:\xa0tiny\nrun:\n  steps: 5", "Line 1 has a no-break space"),
        ("run:\n\tsteps: 5", "Line 2 is indented with a tab"),
        ('// mine\n{\n"extends": "tiny"}', "Line 1 has a comment"),
    ],
)
def test_a_fault_from_pasting_is_named(write, refusal, text, message):
    assert message in refusal(write(text))
