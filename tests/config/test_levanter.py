"""Levanter's own config classes as sections, with grug installed beside it: `scripts/test-optional levanter`.

LEVANTER_CONFIGS may name the `config` folder of a checkout, since Levanter's package has none of its YAML files.
"""

import json
import os
import runpy
from dataclasses import dataclass, field
from pathlib import Path

import draccus
import jsonschema
import pytest
import yaml
from support.harness import ALONE, SMALL_MODEL
from support.namespaces import ISOLATED

import grug
from grug.config.resolved import Resolved
from grug.worker.config import worker_config

pytest.importorskip("levanter", reason="needs Levanter: scripts/test-optional levanter")

from levanter.main.train_lm import TrainLmConfig
from levanter.models.lm_model import LmConfig
from levanter.optim.config import OptimizerConfig

SCRIPT = Path(__file__).with_name("programs") / "levanter_recipe.py"
Recipe = runpy.run_path(str(SCRIPT))["Recipe"]
SECTIONS = {"model": LmConfig, "optimizer": OptimizerConfig}
MODEL = """
type: llama
hidden_dim: 64
num_heads: 4
num_kv_heads: 2
activation_function: gelu
attn_backend: vanilla
gradient_checkpointing: offload
rope: {type: llama3, theta: 500000, factor: 8}
"""
OPTIMIZER = """
learning_rate: 1E-3
warmup: 0.01
cycle_length: [100, 200]
lr_schedule: {type: polynomial, power: 2}
skip_bad_steps: {rolling_interval_length: 16}
weight_decay_modules: .*weight
"""


def assert_as_in_draccus(schema, keys, path, words=()):
    theirs, resolved = draccus.parse(schema, path, words), grug.load(path, words, schema=schema, shell={})
    stored = json.loads(json.dumps(resolved.to_json(), allow_nan=False))
    resumed = grug.load(Resolved.from_json(stored), schema=schema, shell={})
    for config in (resolved.config, resumed.config, worker_config(stored, schema)):
        assert [getattr(config, key) for key in keys] == [getattr(theirs, key) for key in keys]
    return resolved


@pytest.mark.parametrize(
    ("key", "name"), [(key, name) for key in SECTIONS for name in SECTIONS[key].get_known_choices()]
)
def test_every_choice_loads_from_its_name_and_again_from_its_plan(write, key, name):
    resolved = assert_as_in_draccus(Recipe, [key], write(f"{key}: {{type: {name}}}"))
    assert type(getattr(resolved.config, key)) is SECTIONS[key].get_choice_class(name)
    planned = write(json.dumps(grug.plan(resolved).to_json()["config"]), "plan.json")
    assert grug.load(planned, schema=Recipe, shell={}).config == resolved.config


@pytest.fixture
def config(write):
    write(MODEL, "model.yaml")
    write(OPTIMIZER, "optimizer.yaml")
    return write("model: !include model.yaml\noptimizer: !include optimizer.yaml")


def test_files_and_overrides_give_what_draccus_does(config):
    words = ["--optimizer.warmup=100", "--model.num_layers", "2", "--model.rope.factor=4", "--optimizer.beta2=0.99"]
    resolved = assert_as_in_draccus(Recipe, SECTIONS, config, words)
    assert (resolved.config.optimizer.warmup, resolved.config.model.rope.factor) == (100, 4)
    assert [resolved.origins[f"model.rope.{key}"] for key in ("theta", "factor")] == ["model.yaml:9", "command line"]
    document = {"model": yaml.safe_load(MODEL), "optimizer": yaml.safe_load(OPTIMIZER)}
    jsonschema.validate(document, grug.json_schema(Recipe))


@dataclass(frozen=True)
class Whole(grug.LaunchConfig):
    levanter: TrainLmConfig = field(default_factory=TrainLmConfig)


def test_all_of_its_training_config_is_a_section(write, config):
    trainer = (
        "{mp: 'p=f32,c=bfloat16', tracker: [{type: noop}], checkpointer: {save_interval: 5m, keep: [{every: 50}]}}"
    )
    name = write(f"levanter:\n  <<: !include {config}\n  trainer: {trainer}", "whole.yaml")
    assert_as_in_draccus(Whole, ["levanter"], name, ["--levanter.trainer.num_train_steps=7"])


@pytest.mark.skipif("LEVANTER_CONFIGS" not in os.environ, reason="needs LEVANTER_CONFIGS")
@pytest.mark.parametrize("key", SECTIONS)
def test_the_files_of_a_checkout_load_or_are_refused_as_in_draccus(write, key):
    loaded = 0
    for path in Path(os.environ["LEVANTER_CONFIGS"]).glob("*.yaml"):
        # As text, so that each value keeps its spelling.
        sections = {name.value: node for name, node in yaml.compose(path.read_text()).value}
        if key not in sections or sections[key].tag == "!include":
            continue
        write(yaml.serialize(sections[key]), "section.yaml")
        name = write(f"{key}: !include section.yaml")
        try:
            draccus.load(Recipe, name)
        except draccus.ParsingError:
            with pytest.raises(grug.ConfigError):
                grug.load(name, schema=Recipe, shell={})
        else:
            assert_as_in_draccus(Recipe, [key], name)
            loaded += 1
    print(f"{loaded} {key} sections load")
    assert loaded


def test_a_worker_trains_with_its_classes_and_a_resume_switches_the_optimizer(cli, config):
    cli.program = [*ISOLATED, cli.program[0], str(SCRIPT)]
    words = [
        *ALONE[:2],
        f"run.dir={cli.run_dir}",
        "run.steps=3",
        "optimizer.cycle_length=null",
        "optimizer.nesterov=true",
    ]
    assert "given AdamConfig LlamaConfig Llama3RotaryEmbeddingsConfig" in cli("run", config, *words)
    text = cli("resume", cli.run_dir, "run.steps=5", "optimizer.type=lion")
    assert "given LionConfig" in text and "optimizer.nesterov (command line)" in text
    losses = [loss for _, loss in cli.losses()]
    assert len(losses) == 5 and losses[-1] < losses[0]


def test_the_built_in_trainer_works_on_the_optax_and_fsspec_that_levanter_allows(cli):
    cli.run(*ALONE, *SMALL_MODEL, "run.steps=20")
    assert cli.losses()[-1][1] < cli.losses()[0][1]
