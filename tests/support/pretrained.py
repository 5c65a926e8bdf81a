"""The models in tests/data/huggingface, and what grug makes of them."""

import json
import shutil

import ml_dtypes  # noqa: F401 - it gives numpy bfloat16
import numpy as np
import safetensors.numpy
from support.harness import ROOT

from grug.config.loading import load

SAMPLES = ROOT / "tests/data/huggingface"
FAMILIES = ("mixtral", "qwen3_moe", "olmoe")
TOLERANCE = 1e-4
# A step at this rate changes no weight.
STANDING_STILL = ["trainer.optimizer.learning_rate=1e-30", "run.steps=1"]
QUICK = ["trainer.data.batch=4", "trainer.data.sequence=8", "env.XLA_FLAGS=--xla_backend_optimization_level=0"]


def copy_of(family, folder, **changes):
    """A sample, with changes to its config.json. The value `...` removes a key."""
    shutil.copytree(SAMPLES / family, folder)
    config = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps({key: value for key, value in config.items() if value is not ...}))
    return folder


def starting_from(source):
    return [f"trainer.model.from={source}", f"run.init_from={source}"]


def config_for(source, *overrides):
    return load("tiny", [*starting_from(source), *overrides], shell={})


def tensors_in(folder):
    """By the `safetensors` package, which checks the format."""
    return {
        name: each for file in folder.glob("*.safetensors") for name, each in safetensors.numpy.load_file(file).items()
    }


def imported(source, config=None):
    """Its weights as numpy, by the trainer's names."""
    import jax

    from grug.huggingface.source import open_source

    opened = open_source(str(source), config or config_for(source).config)
    wanted = {name: jax.ShapeDtypeStruct(each.shape, np.float32) for name, each in opened.arrays().items()}
    return {name.removeprefix("params."): value for name, value in opened.read(wanted).items()}


def logits_of(model, params, tokens):
    from support.meshes import mesh_of, run_once

    from grug.model.transformer import Transformer

    bias, mask = np.zeros((model.layers, model.experts), np.float32), np.ones(tokens.shape, bool)
    return run_once(Transformer(model, mesh_of(data=1)).logits, params, bias, tokens, mask)[0]


def assert_same_arrays(found, expected):
    assert set(found) == set(expected)
    for name, value in expected.items():
        np.testing.assert_array_equal(
            np.asarray(found[name], np.float32), np.asarray(value, np.float32), name, strict=True
        )


def write_tokenizer(folder):
    """One of 40 tokens, with the files that a published one has beside it."""
    import tokenizers

    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="<unk>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=40, special_tokens=["<unk>", "<s>", "</s>"], show_progress=False
    )
    tokenizer.train_from_iterator(["the quick brown fox jumps over the lazy dog"] * 3, trainer)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "LlamaTokenizer", "bos_token": {"__type": "AddedToken", "content": "<s>"}}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"chat_template": "{{ messages[0].content }}"}))
    return tokenizer
