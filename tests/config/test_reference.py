import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import jsonschema
import pytest
import yaml
from support.harness import ROOT

from grug.config.catalog import settings_of
from grug.config.loading import load
from grug.config.parsing.sources import presets
from grug.config.reference import generated_files, json_schema
from grug.config.schema import LaunchConfig
from grug.config.units import Duration
from grug.planning.plan import plan


@dataclass(frozen=True)
class Extra:
    pause: Duration | None = None
    options: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Extended(LaunchConfig):
    extra: Extra = field(default_factory=Extra)


@pytest.mark.parametrize("path", generated_files())
def test_generated_files_are_current(path):
    current = (ROOT / path).read_text(encoding="utf-8") == generated_files()[path]
    assert current, f"{path} is stale. Run scripts/generate-reference."


def test_every_setting_says_what_it_means():
    assert [setting.key for setting in settings_of(LaunchConfig) if not setting.meaning] == []


@pytest.mark.parametrize("name", presets())
def test_presets_and_their_plans_fit_the_json_schema(name):
    schema = json_schema(LaunchConfig)
    jsonschema.validate(yaml.safe_load(presets()[name].read_text()), schema)
    jsonschema.validate(json.loads(json.dumps(plan(load(name, shell={})).to_json()["config"])), schema)


@pytest.mark.parametrize(
    "text",
    [
        "extends: [tiny]",
        '{"$schema": "config.schema.json", "extends": "tiny"}',
        "run:\nenv:",
        "run: {steps: 1e5, seed: 100_000, name: 7, command: [sleep, 5]}",
        "run.command: train",
        "checkpoint: {every-steps: null, staging_per_process: 16 GB}",
        "trainer: {model.remat: 'off'}\ntrainer.model.layers: 3",
        "env: {A: true, B: 1.10, C: 0123, D: null}\nenv.E: 1",
        "extra: {pause: 1h30m, options: {pip: [a], b: {c: 1}}}",
    ],
)
def test_the_json_schema_accepts_what_grug_accepts(write, text):
    load(write(text), schema=Extended, shell={})
    jsonschema.Draft7Validator(json_schema(Extended)).validate(yaml.safe_load(text))


@pytest.mark.parametrize(
    "text",
    [
        "rnu: {}",
        "run.stpes: 5",
        "run.steps: 0",
        "run: {steps: many}",
        "cluster: {backend: slurm}",
        "checkpoint: {staging_per_process: 16G}",
        "env: {A: [1]}",
        "extra: {pause: 30}",
    ],
)
def test_the_json_schema_refuses_what_grug_refuses(write, refusal, text):
    refusal(write(text), schema=Extended)
    assert not jsonschema.Draft7Validator(json_schema(Extended)).is_valid(yaml.safe_load(text))
