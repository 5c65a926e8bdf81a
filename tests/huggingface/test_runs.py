"""In and out through the real commands, against what the real `transformers` wrote and computed."""

import json
import shutil

import numpy as np
import pytest
from support import pretrained
from support.harness import ALONE, LOCAL
from support.meshes import mesh_of
from support.pretrained import QUICK, SAMPLES, STANDING_STILL, assert_same_arrays, starting_from, tensors_in
from support.saved_run import save_run

import grug
from grug.cli.main import main


@pytest.mark.parametrize("family", pretrained.FAMILIES)
def test_a_model_comes_in_and_goes_out_with_the_logits_of_transformers(cli, family):
    sample, out = SAMPLES / family, cli.folder / "out"
    cli.run(*ALONE, *QUICK, *STANDING_STILL, *starting_from(sample))
    params, known = grug.restore(cli.run_dir, subtree="params"), np.load(sample / "logits.npz")
    assert main(["export", cli.run_dir, str(out)]) == 0

    # The logits are computed by the exported config, from weights that the run and the export agree on.
    assert_same_arrays(pretrained.imported(out), params)
    logits = pretrained.logits_of(pretrained.config_for(out).config.trainer.model, params, known["tokens"])
    assert np.abs(logits - known["logits"]).max() < pretrained.TOLERANCE
    if family != "qwen3_moe":  # Its sample has fused experts.
        assert_same_arrays(tensors_in(out), tensors_in(sample))
    theirs, ours = (json.loads((folder / "config.json").read_text()) for folder in (sample, out))
    assert (ours["model_type"], ours["architectures"]) == (theirs["model_type"], theirs["architectures"])


def test_two_processes_share_a_download_and_then_need_no_source(hub, cli):
    sizes = ["trainer.model.layers=1", "trainer.model.experts=4", "trainer.model.expert_hidden=4096"]
    params = save_run(grug.load("tiny", ["run.dir=first", *sizes], shell={}), mesh_of(expert=4))
    assert main(["export", "first", "model"]) == 0
    tokenizer = pretrained.write_tokenizer(model := cli.folder / "model")
    hub.publish("some/model", model)

    # With data=2 each process holds half of the columns of every stored expert.
    mesh = ["mesh.expert=1", "cluster.devices_per_process=1"]
    cli.run(LOCAL, *mesh, *QUICK, *STANDING_STILL, f"trainer.model.from={model}", "run.init_from=some/model")
    fetched = sum(size for name, size in hub.sent if name == "model.safetensors")
    assert 1 < fetched / (model / "model.safetensors").stat().st_size < 1.05
    assert_same_arrays(grug.restore(cli.run_dir, subtree="params"), params)

    shutil.rmtree(model)
    hub.sent.clear()
    cli("resume", cli.run_dir, "run.steps=2")
    assert main(["export", cli.run_dir, "out"]) == 0
    assert json.loads((cli.folder / "out/tokenizer.json").read_text())["model"]["vocab"] == tokenizer.get_vocab()
    assert hub.sent == [] and cli.status()["step"] == 2
