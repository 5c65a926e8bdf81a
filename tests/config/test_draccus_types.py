"""Whatever draccus decodes is a setting like any other."""

import json
import math
import os
import subprocess
import sys
from dataclasses import dataclass, field
from datetime import timedelta
from itertools import permutations
from pathlib import Path

import draccus
import jsonschema
import pytest
import yaml
from support.draccus_recipe import (
    Adam,
    Box,
    Constant,
    Folder,
    Hub,
    Level,
    Optimizer,
    Precision,
    Recipe,
    Sgd,
    Things,
    Version,
    Window,
)
from support.harness import ALONE, ROOT
from support.late_choice import Late

import grug
from grug.config.resolved import Resolved
from grug.planning.diff import changes
from grug.worker.config import worker_config


def load(source=None, *overrides):
    return grug.load(source or Recipe(), overrides, schema=Recipe, shell={})


def stored(resolved):
    return json.loads(json.dumps(resolved.to_json(), allow_nan=False))


def resumed(resolved, *overrides):
    """As `grug resume` does it, which first reads the stored config without the class."""
    return load(Resolved.from_json(stored(resolved)), *overrides)


VALUES = [
    ("precision", "f32", Precision.FULL),
    ("precision", "FULL", Precision.FULL),
    ("level", "2", Level.HIGH),
    ("cache", "010", Path("010")),
    ("cache", "true", Path("true")),
    ("batch", "12", 12),
    ("batch", "010", "010"),
    ("batch", "1.10", "1.10"),
    ("batch", "1.0", "1.0"),
    ("batch", "yes", "yes"),
    ("layers", "a,b", "a,b"),
    ("layers", "[a, 010]", ["a", "010"]),
    ("clip", "{after: 3}", Window(0, 3)),
    ("mode", "3", 3),
    ("pause", "2m", grug.Duration(120)),
    ("pause", "2", 2),
    ("window", "7", Window(7, 7)),
    ("window", "{after: 9}", Window(1, 9)),
    ("window", "{both: 4}", Window(4, 4)),
    ("interval", "7m", timedelta(minutes=7)),
    ("source", "{name: c4}", Hub("c4")),
    ("source", "{path: a, weight: 2}", Folder(Path("a"), 2.0)),
    ("shape", "[2, 3]", (2, "3")),
    ("tags", "[b, a, b]", {"a", "b"}),
    ("batch_at", "{1e3: 2, 5: 1}", {1000: 2, 5: 1}),
    ("by_precision", "{bf16: a}", {Precision.HALF: Path("a")}),
    ("others", "[{type: sgd}, {type: adam, beta1: 0.5}]", [Sgd(), Adam(beta1=0.5)]),
    ("by_part", "{head: {type: sgd, rate: 2}}", {"head": Sgd(rate=2.0)}),
    ("second", "{type: sgd}", Sgd()),
    ("box", "{content: 1e3}", Box(1000)),
    ("steps", "4", 4),
    ("limit", "4", 4.0),
]


@pytest.mark.parametrize(("name", "text", "expected"), VALUES)
def test_a_value_is_the_same_from_everywhere_and_for_everyone(write, name, text, expected):
    document = f"things:\n  {name}: {text}"
    typed = load(None, f"things.{name}={text}")
    in_a_file, in_python = load(write(document)), load(Recipe(things=Things(**{name: expected})))
    in_a_plan = load(write(json.dumps(grug.plan(typed).to_json()["config"]), "plan.json"))
    configs = [each.config for each in (typed, in_a_file, in_python, in_a_plan, resumed(typed))]
    for config in [*configs, worker_config(stored(typed)), worker_config(stored(in_python))]:
        value = getattr(config.things, name)
        assert (value, type(value)) == (expected, type(expected))
    assert "my.yaml:2" in {origin for key, origin in in_a_file.origins.items() if key.startswith(f"things.{name}")}
    assert changes(typed, resumed(typed)) == []
    jsonschema.validate(json.loads(json.dumps(yaml.safe_load(document))), SCHEMA)


SCHEMA = grug.json_schema(Recipe)


def test_quotes_make_text_in_a_union_and_a_point_makes_a_number(write):
    config = load(write('things: {batch: "12"}\noptimizer.schedule.warmup: 1.0')).config
    assert (config.things.batch, repr(config.optimizer.schedule.warmup)) == ("12", "1.0")
    assert repr(load(None, "optimizer.schedule.warmup=100").config.optimizer.schedule.warmup) == "100"


def test_a_type_needs_only_a_decoder_and_gets_the_text_as_typed(refusal):
    resolved = load(None, "things.version=1.10")
    for config in (resolved.config, resumed(resolved).config, worker_config(stored(resolved))):
        assert config.things.version.parts == ["1", "10"]
    assert worker_config(stored(load())).things.version.parts == ["0", "1"]
    assert load(Recipe(things=Things(version="2.0"))).config.things.version.parts == ["2", "0"]
    assert "give Version to draccus.encode.register" in refusal(Recipe(things=Things(version=Version("3"))))


def test_a_plugin_is_found_by_its_name():
    schedule = load(None, "optimizer.schedule.floor=0.3", "optimizer.schedule.type=cosine").config.optimizer.schedule
    assert (type(schedule).__name__, schedule.floor) == ("Cosine", 0.3)


def test_a_choice_is_layered_key_by_key_with_origins(write):
    write("optimizer:\n  type: sgd\n  momentum: 0.5\n  rate: 2", "base.yaml")
    resolved = load(write("extends: base.yaml\noptimizer: {rate: 3}"), "optimizer.decay=0.2")
    assert resolved.config.optimizer == Sgd(rate=3, momentum=0.5, decay=0.2)
    keys = ("type", "momentum", "rate", "decay", "schedule.type")
    origins = ["base.yaml:2", "base.yaml:3", "my.yaml:2", "command line", "default"]
    assert [resolved.origins[f"optimizer.{key}"] for key in keys] == origins
    assert resolved.warnings == ()
    assert load(None, "optimizer.beta1=0.8").config.optimizer == Adam(rate=0.5, beta1=0.8)


def test_overrides_of_a_choice_come_in_any_order(refusal):
    for words in permutations(["optimizer.type=sgd", "optimizer.momentum=0.5", "--optimizer.rate=2"]):
        assert load(None, *words).config.optimizer == Sgd(rate=2, momentum=0.5)
    for words in permutations(["optimizer.type=sgd", "optimizer.beta1=0.5"]):
        assert "optimizer.beta1 is no key of optimizer.type=sgd. Remove it, or set" in refusal(Recipe(), words)


@pytest.mark.parametrize("weaker", ["file", "object", "stored"])
def test_a_switch_drops_the_old_choices_own_keys_and_says_so(write, weaker):
    name = write("optimizer: {rate: 2, beta1: 0.8}")
    sources = {"file": name, "object": Recipe(optimizer=Adam(rate=2, beta1=0.8))}
    resolved = load(sources.get(weaker) or Resolved.from_json(stored(load(name))), "optimizer.type=sgd")
    # Nobody chose Adam's decay, so it does not replace SGD's.
    assert resolved.config.optimizer == Sgd(rate=2)
    origin = "config object" if weaker == "object" else "my.yaml:1"
    dropped = f"drops the earlier choice's own keys: optimizer.beta1 ({origin})."
    assert resolved.warnings == (f"command line: optimizer.type=sgd {dropped}",)
    assert "optimizer.beta1" not in resolved.origins and resolved.origins["optimizer.rate"] == origin


def test_a_switch_hides_no_misspelt_key(write, refusal):
    text = refusal(write("optimizer: {rte: 2}"), ["optimizer.type=sgd"], schema=Recipe)
    assert text == "my.yaml:1: unknown key optimizer.rte. Did you mean optimizer.rate?"


def test_an_object_keeps_its_own_values_over_a_default_of_the_same_or_another_choice():
    for optimizer in (Adam(), Sgd(), Adam(schedule=Constant(3))):
        resolved = load(Recipe(optimizer=optimizer))
        assert resolved.config.optimizer == optimizer == resumed(resolved).config.optimizer
        assert resolved.warnings == ()


def test_a_stronger_layers_keys_switch_the_member_of_a_union(write):
    name = write("things: {source: {path: a, weight: 2}}")
    assert load(name, "things.source.weight=3").config.things.source == Folder(Path("a"), 3)
    switched = load(name, "things.source.name=c4")
    assert switched.config.things.source == Hub("c4", 2)
    assert "things.source.path (my.yaml:1)" in switched.warnings[0]


def test_a_diff_shows_a_switch_key_by_key():
    found = changes(load(), load(None, "optimizer.type=sgd", "things.precision=HALF"))
    keys = ["optimizer.type", "optimizer.rate", "optimizer.momentum", "optimizer.decay", "optimizer.beta1"]
    assert [change.key for change in found] == keys
    assert str(found[0]) == "optimizer.type: adam (default) -> sgd (command line)"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("optimizer: {type: adma}", "optimizer.type=adma is not a choice of Optimizer. Did you mean adam?"),
        ("optimizer: sgd", "To choose, set optimizer.type."),
        ("optimizer: {type: [sgd]}", "optimizer.type takes one value"),
        ("optimizer: {beta: 1}", "unknown key optimizer.beta. Did you mean optimizer.beta1?"),
        ("optimizer: {rate: fast}", "optimizer.rate=fast is not a finite number"),
        ("optimizer: {type: sgd, momentum: 1}", "optimizer: a momentum of 1 never settles"),
        ("{optimizer: {rate: 1}, optimizer.rate: 2}", "duplicate key optimizer.rate"),
        ("{optimizer: {type: sgd}, optimizer.type: adam}", "duplicate key optimizer.type"),
        ("{things: {batch: 1}, things.batch: 2}", "duplicate key things.batch"),
        ("things: {second: {rate: 1}}", "things.second.type has no default. Use one of: adam, sgd"),
        ("things: {others: [{type: sgd, momentun: 1}]}", "Did you mean things.others.0.momentum?"),
        ("things: {precision: bf61}", "things.precision=bf61 is not a choice. Did you mean bf16?"),
        ("things: {cache: [a]}", "things.cache takes one value"),
        ("things: {mode: most}", "things.mode=most fits none of its types: all or whole number."),
        ("things: {source: {nam: a}}", "things.source.nam"),
        ("things: {version: x}", "things.version=x is not a Version: give numbers with dots between."),
        ("things: {shape: [1]}", "things.shape takes a list of 2, and has 1."),
        ("things: {batch_at: {soon: 1}}", "the key soon of things.batch_at is not a whole number"),
        ("things: {activation: relu}", "things.activation: a setting cannot have the type Callable"),
    ],
)
def test_an_error_names_the_place_the_key_and_the_fix(write, refusal, text, message):
    first = refusal(write(f"\n{text}"), schema=Recipe).splitlines()[0]
    assert first.startswith("my.yaml:2: ") and message in first


@dataclass(frozen=True)
class Unregistered(Optimizer):
    pass


@dataclass(frozen=True)
class Twin:
    name: str
    weight: float = 1.0


@dataclass(frozen=True)
class Twins(grug.LaunchConfig):
    source: Hub | Twin = field(default_factory=lambda: Hub("a"))


def test_an_object_that_the_workers_could_not_be_given_is_refused(refusal):
    assert '@Optimizer.register_subclass("NAME")' in refusal(Recipe(optimizer=Unregistered()))
    assert "things.activation: a setting cannot" in refusal(Recipe(things=Things(activation=abs)))
    assert "source is a Twin, which would be read back as a Hub" in refusal(Twins(source=Twin("a")))


@Optimizer.register_subclass("converting")
@dataclass(frozen=True)
class Converting(Optimizer):
    groups: dict[str, float] | str = field(default_factory=lambda: {"head": 1.0})
    source: str = "c4"
    limit: float = 0.0
    total: float | None = None

    def __post_init__(self):
        object.__setattr__(self, "source", Hub(self.source))
        object.__setattr__(self, "limit", self.limit or math.inf)
        object.__setattr__(self, "total", self.total or self.rate * 2)


def test_what_post_init_turns_into_an_object_is_stored_as_it_was_given():
    resolved = load(None, "optimizer.type=converting", "optimizer.source=pile", "optimizer.groups.body=2")
    expected = Converting(groups={"head": 1.0, "body": 2.0}, source="pile")
    assert worker_config(stored(resolved)).optimizer == resumed(resolved).config.optimizer == expected
    assert [stored(resolved)["config"]["optimizer"][key] for key in ("source", "limit", "total")] == ["pile", 0, 0.2]


def test_a_worker_imports_the_module_of_a_choice():
    data = stored(resumed(load(Recipe(optimizer=Adam(schedule=Late())))))
    command = [sys.executable, Path(__file__).with_name("programs") / "print_schedule.py"]
    env = os.environ | {"PYTHONPATH": str(ROOT / "tests")}
    result = subprocess.run(command, input=json.dumps(data), env=env, capture_output=True, text=True)
    assert result.stdout == "Late(warmup=0.01)\n", result.stderr


def test_a_worker_that_lacks_a_choice_says_which_unless_it_is_the_built_in_trainer():
    data = stored(load())
    data["config"]["optimizer"]["type"] = "muon"
    assert worker_config(data).optimizer.type == "muon"
    data["config"]["run"]["command"] = ["train"]
    with pytest.raises(grug.ConfigError, match=r"optimizer: muon is not a choice.*module that registers it"):
        worker_config(data)


@pytest.mark.parametrize(
    "text",
    ["optimizer: {type: lion}", "optimizer: {type: sgd, beta1: 1}", "things: {level: 3}", "things: {shape: [1]}"],
)
def test_the_json_schema_of_a_subclass_refuses_what_grug_refuses(write, refusal, text):
    refusal(write(text), schema=Recipe)
    assert not jsonschema.Draft7Validator(SCHEMA).is_valid(yaml.safe_load(text))


def test_the_json_schema_of_a_subclass_takes_a_plan_and_dotted_keys():
    jsonschema.Draft7Validator.check_schema(SCHEMA)
    jsonschema.validate(stored(load(None, "workers.a.ranks=0", "workers.a.env.A=1"))["config"], SCHEMA)
    jsonschema.validate({"optimizer.rate": 1, "workers.a.ranks": "0-3", "workers.a.env.A": 1}, SCHEMA)


def test_a_recipe_helps_runs_and_resumes_with_its_own_classes(cli):
    cli.program[1:] = [str(Path(__file__).with_name("programs") / "draccus_script.py")]
    cli.env["PYTHONPATH"] = str(ROOT / "tests")
    assert (
        json.loads(cli("schema"))["properties"]["things"]["properties"]["level"]
        == SCHEMA["properties"]["things"]["properties"]["level"]
    )
    helped = cli("plan", "--help")
    assert "optimizer.type=adam  (adam or sgd)" in helped and "the decay of the first moment" in helped
    assert "things.precision=HALF  (HALF or FULL)" in helped and "optimizer.momentum" not in helped

    words = [*ALONE[:2], f"run.dir={cli.run_dir}", "optimizer.beta1=0.8", "things.version=1.10", "things.cache=a"]
    first = cli("run", *words, "run.steps=1", "things.precision=f32")
    assert "given Adam(rate=0.5, schedule=Constant(warmup=0.01), beta1=0.8" in first
    second = cli("resume", cli.run_dir, "run.steps=2", "optimizer.momentum=0.5", "optimizer.type=sgd")
    assert "drops the earlier choice's own keys: optimizer.beta1 (command line)" in second
    assert "momentum=0.5, decay=0.0) Precision.FULL PosixPath('a') ['1', '10']" in second


def test_grug_gives_what_draccus_does_for_the_same_file_and_flags(write):
    name = write("optimizer: {type: sgd, rate: 1e-3, schedule: {type: cosine, warmup: 100}}\nthings: {level: HIGH}")
    words = ["--optimizer.momentum=0.5", "--things.cache=/a/b", "--things.interval=9m", "--things.batch=8"]
    theirs, ours = draccus.parse(Recipe, name, words), load(name, *words).config
    ours.things.version = theirs.things.version
    assert (ours.optimizer, ours.things) == (theirs.optimizer, theirs.things)
