import json
import shutil
from dataclasses import dataclass, field

import pytest
from support.pretrained import SAMPLES, copy_of, write_tokenizer

from grug.cli.main import main
from grug.config.loading import load
from grug.config.resolved import Resolved
from grug.config.schema import LaunchConfig
from grug.config.sections.trainer import ModelConfig, TrainerConfig
from grug.worker.config import worker_config

QWEN = SAMPLES / "qwen3_moe"
# What matters in the published files, which transformers 4 wrote.
PUBLISHED = {
    "mixtral-8x7b": {"model_type": "mixtral", "sliding_window": None, "router_aux_loss_coef": 0.02},
    "qwen3-30b-a3b": {
        **{"model_type": "qwen3_moe", "num_hidden_layers": 48, "head_dim": 128, "norm_topk_prob": True},
        **{"rope_theta": 1000000.0, "rope_scaling": None, "sliding_window": None, "mlp_only_layers": []},
    },
    "olmoe-1b-7b": {"model_type": "olmoe", "intermediate_size": 1024, "clip_qkv": None},
}


def model_of(source, *overrides):
    return load(source, overrides, shell={}).config.trainer.model


@pytest.mark.parametrize("preset", PUBLISHED)
def test_a_published_config_gives_its_presets_model_without_drops(write, preset):
    write(json.dumps(PUBLISHED[preset]), "model/config.json")
    found = model_of(LaunchConfig(), "trainer.model.from=model")
    assert vars(found) == vars(model_of(preset, "trainer.model.capacity_factor=null")) | {"from_": "model"}


def test_the_architecture_goes_over_weaker_layers_and_under_its_own(write):
    write(f"extends: tiny\ntrainer:\n  model: {{from: {QWEN}, top_k: 1, capacity_factor: 2}}")
    resolved = load("my.yaml", ["trainer.model.layers=5"], shell={})
    model, origins = resolved.config.trainer.model, resolved.origins
    assert (model.hidden, model.rope_theta, model.experts, model.top_k, model.layers) == (32, 500, 4, 1, 5)
    assert origins["trainer.model.hidden"] == f"{QWEN}/config.json" and origins["trainer.model.from"] == "my.yaml:3"

    # How to train stays as a weaker layer chose, and the model that is replaced is never read.
    write("extends: tiny\ntrainer.model: {from: gone, top_k: 1, capacity_factor: 2}")
    model = model_of("my.yaml", "trainer.model.layers=5", f"--trainer.model.from={QWEN}/config.json")
    assert (model.top_k, model.layers, model.capacity_factor, model.balance_loss) == (2, 5, 2, 0.1)
    assert model_of("my.yaml", "trainer.model.from=null").hidden == 64
    assert model_of("hero", f"trainer.model.from={QWEN}", "mesh.expert=4").shared_experts == 0


def test_a_stored_config_needs_no_source_and_can_take_another(tmp_path):
    write_tokenizer(folder := copy_of("olmoe", tmp_path / "model"))
    first = load("tiny", [f"trainer.model.from={folder}"], shell={})
    assert first.config.trainer.data.tokenizer == f"{folder}/tokenizer.json"
    chosen = load("tiny", [f"trainer.model.from={folder}", "trainer.data.tokenizer=bytes"], shell={})
    assert chosen.config.trainer.data.tokenizer == "bytes"
    shutil.rmtree(folder)

    stored = json.loads(json.dumps(first.to_json()))
    assert stored["config"]["trainer"]["model"]["from"] == str(folder)
    assert load(Resolved.from_json(stored), ["run.steps=9"], shell={}).config.trainer == first.config.trainer
    other = load(first, [f"trainer.model.from={QWEN}"], shell={}).config.trainer
    assert (other.model.qk_norm, other.data.tokenizer) == ("per_head", "bytes")


@dataclass(frozen=True)
class OwnModel(ModelConfig):
    lambda_: float = 0.5


@dataclass(frozen=True)
class OwnTrainer(TrainerConfig):
    model: OwnModel = field(default_factory=OwnModel)


@dataclass(frozen=True)
class Own(LaunchConfig):
    trainer: OwnTrainer = field(default_factory=OwnTrainer)


def test_python_spells_it_with_an_underscore_and_a_users_own_names_stay():
    resolved = load(Own(trainer=OwnTrainer(OwnModel(from_=str(QWEN), top_k=3))), ["trainer.model.lambda_=2"], shell={})
    unimportable = resolved.to_json() | {"schema": {"module": "absent", "qualname": "Own"}}
    for model in (resolved.config.trainer.model, worker_config(unimportable).trainer.model):
        assert (model.from_, model.hidden, model.top_k, model.lambda_) == (str(QWEN), 32, 3, 2)


def test_the_plan_and_the_help_show_the_key(capsys):
    assert main(["plan", "tiny", f"trainer.model.from={QWEN}"]) == 0
    assert ["trainer.model.head_dim", "12", f"{QWEN}/config.json"] in map(
        str.split, capsys.readouterr().out.splitlines()
    )
    assert main(["run", "--help"]) == 0
    assert "trainer.model.from=null" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("mixtral", {"rope_scaling": {"type": "linear", "factor": 2.0}}),
        ("mixtral", {"sliding_window": 63}),
        ("mixtral", {"router_jitter_noise": 0.01, "hidden_act": "gelu", "tie_word_embeddings": True}),
        ("mixtral", {"quantization_config": {"quant_method": "awq"}, "architectures": ["MixtralModel"]}),
        ("qwen3_moe", {"rope_parameters": {"rope_type": "yarn", "rope_theta": 1e6, "factor": 4.0}}),
        ("qwen3_moe", {"rope_parameters": {"rope_theta": 1e6, "partial_rotary_factor": 0.5}}),
        ("qwen3_moe", {"mlp_only_layers": [0], "decoder_sparse_step": 2, "attention_bias": True}),
        ("olmoe", {"clip_qkv": 8.0, "attention_dropout": 0.1}),
        ("olmoe", {"hidden_size": "wide", "num_experts": 0, "rms_norm_eps": True}),
        ("olmoe", {"model_type": "qwen2_moe"}),
    ],
    ids=lambda value: value if isinstance(value, str) else "-".join(value),
)
def test_every_feature_that_the_trainer_lacks_is_named(tmp_path, refusal, family, changes):
    folder = copy_of(family, tmp_path / "model", **changes)
    lines = refusal("tiny", [f"trainer.model.from={folder}"]).splitlines()
    assert len(lines) == len(changes)
    assert all(line.startswith(f"command line: trainer.model.from: {folder}/config.json: ") for line in lines)
    assert all(any(f" {key}=" in line for line in lines) for key in changes)


def test_a_window_counts_only_if_it_is_in_use_and_shorter_than_the_sequence(tmp_path, refusal):
    off = copy_of("qwen3_moe", tmp_path / "off", sliding_window=8)
    on = copy_of("qwen3_moe", tmp_path / "on", sliding_window=64, use_sliding_window=True)
    assert model_of("tiny", f"trainer.model.from={off}").hidden == model_of("tiny", f"trainer.model.from={on}").hidden
    assert "sliding_window=64" in refusal("tiny", [f"trainer.model.from={on}", "trainer.data.sequence=65"])


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("runs/typo", None, "runs/typo/config.json does not exist"),
        ("model/typo", "{}", "model/typo/config.json does not exist"),
        ("model", "<html>", "is not valid JSON"),
        ("model", "[]", "holds no JSON object"),
        ("model", "{}", "has no model_type=null"),
        ("ftp://host/model", None, "reads no model from ftp://"),
        ("", None, "'' is not a directory"),
    ],
)
def test_what_is_no_model_is_refused_without_the_network(write, refusal, name, text, expected):
    if text:
        write(text, "model/config.json")
    assert expected in refusal("tiny", [f"trainer.model.from={name}"])
