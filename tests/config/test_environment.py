import json

import pytest

from grug.config.env.secrets import looks_secret
from grug.config.loading import load
from grug.config.resolved import Resolved
from grug.planning.plan import without_launching_shell


def reread(resolved):
    return Resolved.from_json(json.loads(json.dumps(resolved.to_json())))


def test_the_shell_gives_its_settings_but_not_its_place():
    place = {"JAX_PLATFORMS": "tpu", "CUDA_VISIBLE_DEVICES": "", "RANK": "3", "JAX_PROCESS_ID": "3", "GRUG_RANK": "3"}
    shell = place | {"NCCL_DEBUG": "INFO", "ASKED": "1", "HF_TOKEN": "abc123", "HOME": "/home/me"}
    resolved = load("tiny", ["env_from_shell=[ASKED, HF_TOKEN]"], shell=shell)
    assert resolved.config.env == {"NCCL_DEBUG": "INFO", "ASKED": "1"}
    assert without_launching_shell(shell, resolved) == {"HOME": "/home/me"}


def test_flags_pasted_from_a_script_merge_one_by_one(write):
    name = write('env:\n  XLA_FLAGS: |\n    --xla_a=1 \\\n    --xla_b="x y" --xla_c=\n    --xla_d --xla_a=2\n')
    config = load(name, ["env.XLA_FLAGS=--xla_e='p q'"], shell={"XLA_FLAGS": " --xla_d=false"}).config
    assert config.env["XLA_FLAGS"] == "--xla_a=2 --xla_b=\"x y\" --xla_c= --xla_d=false --xla_e='p q'"


def test_libtpu_flags_merge_in_each_of_their_spellings():
    shell = {"LIBTPU_INIT_ARGS": "--xla_a 1 --xla_b --xla_c"}
    config = load("tiny", ["env.LIBTPU_INIT_ARGS=--xla_a=2 --noxla_b"], shell=shell).config
    assert config.env["LIBTPU_INIT_ARGS"] == "--xla_a=2 --noxla_b --xla_c"


def test_preloads_merge_as_a_list_with_the_strongest_first():
    config = load("tiny", ["env.LD_PRELOAD=/c.so /b.so"], shell={"LD_PRELOAD": "/a.so:/b.so"}).config
    assert config.env["LD_PRELOAD"] == "/c.so:/b.so:/a.so"


def test_an_allocator_setting_and_its_malloc_conf_option_are_one(write, refusal):
    name = write("allocator: {dirty_decay_ms: 1}")
    shell = {"MALLOC_CONF": "dirty_decay_ms:9,tcache:false,dirty_decay_ms:2"}
    assert load(name, shell=shell).config.allocator.dirty_decay_ms == 2
    config = load(name, ["allocator.dirty_decay_ms=3"], shell=shell).config
    assert (config.allocator.dirty_decay_ms, config.env) == (3, {"MALLOC_CONF": "tcache:false"})
    assert load(name, ["allocator.arenas=3", "env.MALLOC_CONF=narenas:3"], shell={}).config.allocator.arenas == 3
    assert "one setting" in refusal(name, ["allocator.arenas=3", "env.MALLOC_CONF=narenas:4"])
    assert "one setting" in refusal(write("allocator: {arenas: 3}\nenv: {MALLOC_CONF: 'narenas:4'}"))


def test_a_misspelt_option_in_the_shell_is_refused(refusal):
    assert refusal("tiny", shell={"MALLOC_CONF": "narena:1"}).startswith("shell: MALLOC_CONF has the unknown")


def test_secrets_are_told_by_whole_words():
    assert all(map(looks_secret, ["WANDB_API_KEY", "HF_TOKEN", "AWS_SECRET_ACCESS_KEY", "db_password", "apiKey"]))
    assert not any(map(looks_secret, ["TOKENIZERS_PARALLELISM", "MAX_TOKENS", "KEYBOARD", "HF_TOKEN_PATH"]))


def test_a_secret_is_stored_by_name_and_comes_back_from_the_shell(refusal):
    resolved = load("tiny", ["env.WANDB_API_KEY=abc123"], shell={})
    assert resolved.secrets == {"WANDB_API_KEY": "abc123"}
    assert resolved.config.env_from_shell == ("WANDB_API_KEY",)
    assert "abc123" not in repr(resolved) + json.dumps(resolved.to_json())
    assert load(resolved, shell={}).secrets == {"WANDB_API_KEY": "abc123"}
    assert load(reread(resolved), shell={"WANDB_API_KEY": "new"}).secrets == {"WANDB_API_KEY": "new"}
    assert "WANDB_API_KEY, which this shell lacks" in refusal(reread(resolved))
    assert load(reread(resolved), ["env.WANDB_API_KEY=null"], shell={}).secrets == {}


@pytest.mark.parametrize("override", ["evn.HF_TOKEN=abc123", "env_from_shell=HF_TOKEN=abc123", "env.HF_TOKEN=abc123\0"])
def test_an_error_does_not_show_a_secret(refusal, override):
    assert "abc123" not in refusal("tiny", [override])


def test_a_resume_keeps_the_first_shell_and_ignores_the_present_one():
    first = load("tiny", ["run.seed=1"], shell={"NCCL_DEBUG": "INFO", "MALLOC_CONF": "narenas:1"})
    present = {"NCCL_DEBUG": "WARN", "XLA_FLAGS": "--xla_a"}
    assert load(reread(first), shell=present) == first
    resumed = load(reread(first), ["run.name=other", "allocator.arenas=8"], shell=present)
    assert (resumed.config.run.dir, resumed.config.allocator.arenas) == ("runs/tiny", 8)
    assert resumed.config.env == {"NCCL_DEBUG": "INFO"}


def test_line_continuations_that_yaml_has_folded_are_dropped(write):
    name = write("env:\n  XLA_FLAGS: >\n    --xla_a=1 \\\n    --xla_b=2 \\\n")
    assert load(name, shell={}).config.env["XLA_FLAGS"] == "--xla_a=1 --xla_b=2"


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("XLA_FLAGS", "--xla_a=1--xla_b=2", "no space before --xla_b"),
        ("LD_PRELOAD", "/a.so:${LD_PRELOAD}", "$ is not expanded"),
        ("NCCL_DEBUG", "caf\udce9", "not UTF-8"),
    ],
)
def test_a_value_that_would_be_misread_is_refused(refusal, name, text, message):
    assert message in refusal("tiny", [f"env.{name}={text}"])
    assert message in refusal("tiny", shell={name: text})
