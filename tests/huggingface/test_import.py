import json
import os
import re

import jax
import numpy as np
import pytest
import safetensors.numpy
from jax.sharding import NamedSharding, PartitionSpec
from support.meshes import mesh_of
from support.pretrained import SAMPLES, assert_same_arrays, config_for, copy_of, imported, tensors_in, write_tokenizer

from grug.checkpoint.arrays.manifest import Damaged
from grug.cli.main import main
from grug.config.loading import load
from grug.errors import ConfigError
from grug.huggingface import source
from grug.huggingface.locating import is_remote, locate
from grug.huggingface.transposing import transpose_into
from grug.launcher import preflight
from grug.storage import open_store
from grug.train.data.tokenizer_files import TokenizerFiles

MIXTRAL, OLMOE = SAMPLES / "mixtral", SAMPLES / "olmoe"
SHARD = "model-00002-of-00003.safetensors"
ROUTER = "model.layers.1.mlp.gate.weight"


def refusal(name, resolved=None):
    with pytest.raises(ConfigError) as caught:
        locate(str(name), resolved or config_for(name))
    return str(caught.value)


def tokenizer_files(name):
    return TokenizerFiles(config_for(name).config, os.environ).current()


def test_transposing_equals_numpys_at_ragged_sizes():
    matrix = np.random.default_rng(0).random((130, 2100)).astype(np.float16)
    transpose_into(target := np.empty((2100, 130), np.float32), matrix)
    np.testing.assert_array_equal(target, matrix.T)


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe"])
def test_any_sharding_gets_the_same_values_in_pieces_of_any_size(family, monkeypatch):
    expected, mesh = imported(SAMPLES / family), mesh_of(data=2, expert=2)
    monkeypatch.setattr(source, "_PIECE_BYTES", 1024)
    monkeypatch.setattr(source, "_ON_HOST_BYTES", 1024)
    shardings = {
        "expert_up": NamedSharding(mesh, PartitionSpec(None, "expert", "data")),
        "expert_down": NamedSharding(mesh, PartitionSpec(None, None, None, "data"), memory_kind="pinned_host"),
        "embedding": NamedSharding(mesh, PartitionSpec("expert", "data")),
        "moe_norm": NamedSharding(mesh, PartitionSpec(None, "data")),
        "final_norm": NamedSharding(mesh, PartitionSpec()),
        "query": None,
    }
    wanted = {
        f"params.{name}": jax.ShapeDtypeStruct(expected[name].shape, np.float32, sharding=sharding)
        for name, sharding in shardings.items()
    }
    found = source.open_source(str(SAMPLES / family), config_for(SAMPLES / family).config).read(wanted)
    assert [getattr(found[name], "sharding", None) for name in wanted] == list(shardings.values())
    assert_same_arrays(found, {f"params.{name}": expected[name] for name in shardings})


def test_another_model_is_refused_before_anything_is_made(tmp_path, capsys):
    words = ["run", "tiny", "run.dir=run", f"run.init_from={MIXTRAL}"]
    assert main([*words, f"trainer.model.from={MIXTRAL}", "trainer.model.rope_theta=1e4"]) == 2
    assert "trainer.model.rope_theta=10000.0 (command line), where it has 1000000.0" in capsys.readouterr().err
    assert main(words) == 2
    assert f"Set trainer.model.from={MIXTRAL}," in capsys.readouterr().err
    assert main(["run", "tiny", "run.dir=run", "run.init_from=runs/typo"]) == 2
    assert f"{tmp_path}/runs/typo" in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == []
    assert locate(str(MIXTRAL), load("tiny", command=["train"], shell={})) == str(MIXTRAL)


def test_settings_that_compute_something_else_are_warned_of(tmp_path, capsys):
    imported(OLMOE)
    assert capsys.readouterr().err == ""
    imported(OLMOE, config_for(OLMOE, "trainer.model.capacity_factor=2").config)
    assert "trainer.model.capacity_factor=2.0 can drop tokens" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({ROUTER: None}, f"1 tensor missing: {ROUTER}"),
        ({"lm_head.bias": np.zeros(256, np.float32)}, "1 tensor left over: lm_head.bias"),
        ({ROUTER: np.zeros((32, 4), np.float32)}, f"{ROUTER} is [32, 4] instead of [4, 32]"),
        ({ROUTER: np.zeros((4, 32), np.int8)}, f"{ROUTER} has the type I8"),
    ],
)
def test_tensors_that_are_not_the_models_are_named(tmp_path, change, expected):
    folder = copy_of("olmoe", tmp_path / "model")
    tensors = {name: value for name, value in (tensors_in(folder) | change).items() if value is not None}
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    assert expected in refusal(folder)


@pytest.mark.parametrize(
    ("file", "edit", "expected"),
    [
        (SHARD, None, f"{SHARD} is missing"),
        (SHARD, lambda data: data[:-1], f"{SHARD} is cut short"),
        (SHARD, lambda data: data[:100], f"{SHARD} is cut short"),
        (SHARD, lambda data: b"", "is not a safetensors file"),
        (SHARD, lambda data: data.replace(b"shape", b"shope", 1), "has a damaged header"),
        (SHARD, lambda data: b"version https://git-lfs.example/spec/v1\n", "git lfs pull"),
        ("model.safetensors.index.json", None, "reads no PyTorch pickles"),
        ("model.safetensors.index.json", lambda data: data.replace(b'"model-', b'"../model-'), "in its own folder"),
    ],
)
def test_a_broken_download_is_named(tmp_path, file, edit, expected):
    path = copy_of("mixtral", tmp_path / "model") / file
    path.write_bytes(edit(path.read_bytes())) if edit else path.unlink()
    assert expected in refusal(path.parent)


def test_a_file_that_shrinks_after_the_check_is_damage(tmp_path):
    folder = copy_of("olmoe", tmp_path / "model")
    opened = source.open_source(str(folder), config_for(folder).config)
    (folder / "model.safetensors").write_bytes(b"")
    with pytest.raises(Damaged, match="ends early"):
        opened.read(opened.arrays())


@pytest.mark.parametrize("cloud", [pytest.param("s3", marks=pytest.mark.slow), "gcs"])
def test_a_model_in_a_bucket_is_read(cloud, request, tmp_path):
    url = request.getfixturevalue(cloud).url
    write_tokenizer(folder := copy_of("mixtral", tmp_path / "model"))
    store = open_store(url)
    for file in folder.iterdir():
        store.write(file.name, file.read_bytes())
    assert "tokenizer_config.json" in tokenizer_files(url)
    assert_same_arrays(imported(locate(url, config_for(url))), imported(MIXTRAL))


@pytest.mark.parametrize("has_ranges", [True, False])
def test_a_model_on_a_web_server_is_read(hub, tmp_path, monkeypatch, has_ranges):
    monkeypatch.setattr("grug.pretrained.web._BLOCK_BYTES", 1024)
    hub.publish("some/model", folder := copy_of("mixtral", tmp_path / "model"))
    hub.has_ranges, hub.faults, url = has_ranges, [503], hub.folder_url("some/model")
    write_tokenizer(folder)
    assert is_remote(url) and "tokenizer_config.json" in tokenizer_files(f"{url}?signature=1")
    assert_same_arrays(imported(locate(url, config_for(url))), imported(MIXTRAL))
    (folder / SHARD).write_bytes((folder / SHARD).read_bytes()[:-1])
    assert f"{SHARD} is cut short" in refusal(url)


def test_a_model_on_the_hub_is_pinned_and_its_token_goes_nowhere_else(hub, tmp_path):
    write_tokenizer(folder := copy_of("mixtral", tmp_path / "model"))
    commit, hub.token = hub.publish("some/model", folder), "hf_private"
    with pytest.raises(ConfigError, match=r"some/model is neither a path here nor a model .* set HF_TOKEN"):
        config_for("some/model")

    resolved = config_for("some/model", "env.HF_TOKEN=hf_private")
    assert resolved.origins["trainer.model.hidden"] == f"hf://some/model@{commit}/config.json"
    assert resolved.config.trainer.data.tokenizer == "some/model"
    assert "hf_private" not in json.dumps(resolved.to_json())
    pinned = locate("some/model", resolved)
    assert pinned == f"hf://some/model@{commit}"
    assert not hub.leaked_token

    hub.token = None
    assert "tokenizer_config.json" in tokenizer_files("some/model")
    hub.publish("some/model", OLMOE)
    opened = source.open_source(pinned, resolved.config)
    hub.faults = [403]  # The address that the Hub signed has expired.
    found = {name.removeprefix("params."): value for name, value in opened.read(opened.arrays()).items()}
    assert_same_arrays(found, imported(MIXTRAL))
    assert re.search("hf://some/model@v9: .* no such revision", refusal("hf://some/model@v9", resolved))


def test_a_name_is_a_path_where_its_first_folder_exists(tmp_path):
    (tmp_path / "models").mkdir()
    assert all(map(is_remote, ["some/model", "some/model@refs/pr/1", "hf://models/a", "https://host/a"]))
    assert not any(map(is_remote, ["models/typo", "runs/typo", "model", "./a", "../a", "/a", "a/b/c", "s3://a", "~/a"]))


def test_a_tokenizer_that_was_handed_over_serves_the_run_and_its_forks_once_it_is_gone(tmp_path):
    write_tokenizer(folder := copy_of("olmoe", tmp_path / "model"))
    resolved = config_for(folder, "run.dir=first")
    preflight.hand_over_tokenizer(resolved)
    (folder / "tokenizer.json").unlink()
    preflight.check_data(resolved)
    preflight.check_data(load(resolved, ["run.dir=fork", "run.init_from=first/checkpoints/step-1-attempt-1-abcdef12"]))
    with pytest.raises(ConfigError, match=r"tokenizer\.json does not exist"):
        preflight.check_data(load(resolved, ["run.dir=other"]))
