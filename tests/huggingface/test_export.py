import json
import subprocess
import sys
from pathlib import Path

import jax
import ml_dtypes
import numpy as np
import pytest
import tokenizers
from support.meshes import mesh_of
from support.pretrained import assert_same_arrays, imported, tensors_in, write_tokenizer
from support.saved_run import save_run

from grug.checkpoint import manager
from grug.cli.main import main
from grug.config.loading import load
from grug.errors import ConfigError
from grug.huggingface.export import destination
from grug.huggingface.export.exporter import Exporter
from grug.huggingface.export.tokenizer import exported_tokenizer
from grug.storage import open_store

PROGRAMS = Path(__file__).parent / "programs"


def saved(*overrides, run_dir="run", **options):
    """Its experts are large enough to be split over both axes of the mesh."""
    resolved = load("tiny", [f"run.dir={run_dir}", "mesh.expert=2", *overrides], shell={})
    assert len(jax.devices()) == 4
    return save_run(resolved, mesh_of(data=2, expert=2), **options)


def names_in(folder):
    return sorted(path.name for path in Path(folder).iterdir())


@pytest.fixture
def refusal(capsys):
    def refusal(*words, code=2):
        assert main(["export", "run", *words]) == code
        return capsys.readouterr().err

    return refusal


def test_a_step_is_exported_with_its_own_launchs_config_in_the_type_asked_for():
    first = saved("trainer.model.balance_loss=0.25")
    second = saved("trainer.model.balance_loss=0.5", step=2)
    assert (
        main(["export", "run", "newest"]) == main(["export", "run", "old", "--from", "1", "--dtype", "bfloat16"]) == 0
    )

    assert names_in("old") == ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"]
    assert_same_arrays(imported("newest"), second)
    assert_same_arrays(imported("old"), {name: value.astype(ml_dtypes.bfloat16) for name, value in first.items()})
    config = json.loads(Path("old/config.json").read_text())
    assert (config["router_aux_loss_coef"], config["dtype"], config["eos_token_id"]) == (0.25, "bfloat16", None)


@pytest.mark.parametrize("limit", [100_000, 1_000_000])
def test_shards_stay_within_their_size_and_the_index_lists_them(limit, monkeypatch):
    monkeypatch.setattr("grug.huggingface.export.weights._READ_AHEAD_BYTES", 0)
    params = saved()
    directory, checkpoint = manager.open_checkpoint("run")
    exporter = Exporter(directory.store, checkpoint.key, load("tiny", shell={}).config)
    exporter.write(open_store("out"), exported_tokenizer(None, "bytes"), None, print, shard_bytes=limit)

    index, tensors = json.loads(Path("out/model.safetensors.index.json").read_text()), tensors_in(Path("out"))
    assert set(index["weight_map"]) == set(tensors)
    assert index["metadata"]["total_size"] == sum(value.nbytes for value in params.values())
    assert max(Path("out", file).stat().st_size for file in index["weight_map"].values()) <= limit + 4096
    assert_same_arrays(imported("out"), params)


@pytest.mark.parametrize("cloud", [pytest.param("s3", marks=pytest.mark.slow), "gcs"])
def test_the_run_and_the_model_may_be_in_a_bucket(cloud, request):
    url = request.getfixturevalue(cloud).url
    params = saved("trainer.model.expert_hidden=8", run_dir=f"{url}/run")
    assert main(["export", f"{url}/run", f"{url}/out"]) == 0
    assert_same_arrays(imported(f"{url}/out"), params)
    assert len(open_store(f"{url}/out").list("")) == 4
    assert main(["export", f"{url}/run", f"{url}/out"]) == 2


def test_the_byte_tokenizer_gives_each_byte_as_its_id():
    tokenizer = tokenizers.Tokenizer.from_buffer(exported_tokenizer(None, "bytes").files["tokenizer.json"])
    text = "".join(map(chr, [*range(0x800), *range(0x800, 0xD800, 0x400), *range(0xE000, 0x110000, 0x1000)]))
    assert tokenizer.encode(text).ids == list(text.encode())
    assert tokenizer.decode(list(text.encode())) == text


def test_a_tokenizer_comes_with_its_special_tokens_and_template(tmp_path, refusal):
    saved(f"trainer.data.tokenizer={tmp_path}/tokenizer.json")
    assert "tokenizer.json does not exist" in refusal("out")
    original = write_tokenizer(tmp_path)
    assert main(["export", "run", "out"]) == 0

    config, settings = (json.loads(Path("out", name).read_text()) for name in ("config.json", "tokenizer_config.json"))
    assert (config["bos_token_id"], config["eos_token_id"], config["pad_token_id"]) == (1, 2, None)
    assert (settings["eos_token"], settings["chat_template"]) == ("</s>", "{{ messages[0].content }}")
    assert tokenizers.Tokenizer.from_file("out/tokenizer.json").encode("the dog").ids == original.encode("the dog").ids


@pytest.mark.parametrize(
    "settings",
    [["shared_experts=1", "expert_latent=16"], ["renormalize_top_k=false"], ["head_dim=8", "qk_norm=full"]],
    ids=" ".join,
)
def test_what_no_family_has_is_named(refusal, settings):
    saved(*(f"trainer.model.{setting}" for setting in settings), router_bias=1e-3)
    message = refusal("out")
    assert all(name in message for name in [*settings, "router_bias"])
    assert not Path("out").exists()


def test_bad_arguments_change_nothing(refusal):
    saved(scale=1e6)
    Path("mine").mkdir()
    Path("mine/notes.txt").write_text("mine")
    assert "mine holds notes.txt already" in refusal("mine")
    assert "notes.txt is a file" in refusal("mine/notes.txt")
    assert "choose another OUT" in refusal("mine/notes.txt/out", code=1)
    assert "Did you mean bfloat16?" in refusal("out", "--dtype", "bflot16")
    assert "too large for it. Use bfloat16" in refusal("out", "--dtype", "float16")
    assert "7" in refusal("out", "--from", "7")
    saved("run.command=train", step=2)
    assert "a command of your own" in refusal("out")
    assert (names_in("."), names_in("mine")) == (["mine", "run"], ["notes.txt"])


def test_damage_ends_the_export_and_leaves_nothing(refusal):
    saved()
    chunk = next(Path("run/checkpoints").glob("*/params.expert_down/c.*"))
    chunk.write_bytes(bytes(4) + chunk.read_bytes()[4:])
    assert f"{chunk} fails its checksum" in refusal("out", code=1)
    assert not Path("out").exists()


def test_a_checkpoint_that_its_run_deletes_meanwhile_is_not_called_damaged(refusal, monkeypatch):
    saved()
    directory, checkpoint = manager.open_checkpoint("run")
    monkeypatch.setattr("grug.cli.export.say", lambda text: manager.delete(directory, checkpoint))
    assert "deleted its checkpoint of step 1 during the export" in refusal("out", code=1)
    assert not Path("out").exists()


@pytest.mark.slow
def test_of_two_exports_to_one_folder_the_second_is_refused():
    with destination.filling(open_store("out"), ["a"], b"{}", print):
        with (
            pytest.raises(ConfigError, match="Another grug export"),
            destination.filling(open_store("out"), [], b"", print),
        ):
            pass
        Path("out/a").write_text("first")
    assert names_in("out") == ["a", "config.json"]


@pytest.mark.slow
def test_a_killed_export_is_no_model_and_the_next_takes_its_place(refusal):
    params = saved()
    killed = subprocess.run([sys.executable, PROGRAMS / "killed_export.py", "run", "out"], check=False)
    assert killed.returncode == -9
    assert "model.safetensors" in names_in("out") and "config.json" not in names_in("out")

    Path("out/notes.txt").write_text("mine")
    assert "holds notes.txt already" in refusal("out")
    Path("out/notes.txt").unlink()
    assert main(["export", "run", "out"]) == 0
    assert_same_arrays(imported("out"), params)
    assert ".grug-export" not in names_in("out")
    assert {each.dtype for each in tensors_in(Path("out")).values()} == {np.dtype(np.float32)}
