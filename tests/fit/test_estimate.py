"""`grug plan --fit` for GPUs, and where it does not apply."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from grug.cli.main import main
from grug.config.env.layers import is_captured
from grug.config.loading import load
from grug.config.profiles import PROFILES
from grug.fit import estimate
from grug.fit.verdict import check_fit
from grug.planning.plan import plan
from grug.shapes import state_bytes

H100 = ["cluster.accelerator=h100", "mesh.expert=8"]


@pytest.fixture(autouse=True)
def clean_shell_and_no_cuda(monkeypatch):
    for name in ("jax_cuda12_plugin", "jax_cuda13_plugin"):
        monkeypatch.setitem(sys.modules, name, None)
    for name in filter(is_captured, list(os.environ)):
        monkeypatch.delenv(name)


def fit_of(*words):
    return check_fit(plan(load("olmoe-1b-7b", [*H100, *words])))


def test_an_estimate_is_labelled_in_text_and_json(capsys):
    assert main(["plan", "olmoe-1b-7b", *H100, "--fit"]) == 0
    assert re.search(r"Memory of each device, estimate: .*, which fits\n.*grug-launch\[cuda\]", capsys.readouterr().out)
    assert main(["plan", "olmoe-1b-7b", *H100, "--fit", "--json"]) == 0
    fit = json.loads(capsys.readouterr().out)["fit"]
    assert (fit["method"], fit["fits"]) == ("estimate", True)
    assert fit["device_bytes"] == sum(item["bytes"] for item in fit["items"])


def test_a_run_that_does_not_fit_still_prints_its_plan(capsys):
    assert main(["plan", "mixtral-8x7b", *H100, "cluster.nodes=1", "--fit", "--json"]) == 2
    out, err = capsys.readouterr()
    fit = json.loads(out)["fit"]
    assert fit["device_bytes"] > fit["device_limit_bytes"]
    assert "needs an estimated" in err
    assert re.search(r"each:\n  optimizer state +43.5 GiB  offload.optimizer=true, more cluster.nodes\n", err)


@pytest.mark.parametrize(
    ("words", "share"),
    [
        ([], 0.75),
        (["env.XLA_PYTHON_CLIENT_MEM_FRACTION=.9"], 0.9),
        (["env.XLA_CLIENT_MEM_FRACTION=0.5"], 0.5),
        (["env.XLA_PYTHON_CLIENT_MEM_FRACTION=4"], 1),
        (["env.XLA_PYTHON_CLIENT_ALLOCATOR=platform"], 1),
    ],
)
def test_the_limit_is_the_share_that_jax_takes(words, share):
    assert fit_of(*words).device_limit_bytes == pytest.approx(share * PROFILES["h100"].device_memory)


@pytest.mark.parametrize("switch", ["optimizer", "activations"])
def test_offloaded_state_leaves_the_estimate(switch):
    resolved = load("olmoe-1b-7b", H100)
    saved = fit_of().device_bytes - fit_of(f"offload.{switch}=true").device_bytes
    assert saved == pytest.approx(getattr(state_bytes(resolved.config, resolved.mesh), switch), rel=0.1)


def test_every_suggested_setting_shrinks_its_item():
    wasteful = ["trainer.model.compute_dtype=float32", "trainer.model.remat=false"]
    advice = [(item, word) for item in fit_of(*wasteful).items for word in item.shrink if "=" in word]
    assert len({word for _, word in advice}) == 6
    for item, word in advice:
        kept = [each for each in wasteful if each.partition("=")[0] not in word]
        after = {each.name: each.bytes for each in fit_of(*kept, word).items}
        assert after.get(item.name, 0) < item.bytes, word
        assert sum(after.values()) < fit_of(*wasteful).device_bytes, word


def test_the_estimate_uses_the_models_own_constants():
    from grug.model.blocks import MAX_SCRATCH_ELEMENTS
    from grug.model.dispatch.rounds import ROUND_FACTOR
    from grug.model.dispatch.tiling import TILES_PER_EXPERT

    assert TILES_PER_EXPERT == estimate.TILES_PER_EXPERT
    assert (MAX_SCRATCH_ELEMENTS, ROUND_FACTOR) == (estimate.SCRATCH_ELEMENTS, estimate.ROUND_FACTOR)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["tiny"], "cluster.accelerator is cpu"),
        (["olmoe-1b-7b", "--", "python", "train.py"], "cannot see inside run.command"),
        (["olmoe-1b-7b", "--diff", "tiny"], "--fit and --diff"),
        (["olmoe-1b-7b", *H100, "env.XLA_PYTHON_CLIENT_MEM_FRACTION=most"], "Use a number such as 0.9"),
        (["olmoe-1b-7b", *H100, "env.XLA_PYTHON_CLIENT_MEM_FRACTION=0"], "Use a number such as 0.9"),
        (["olmoe-1b-7b", "cluster.accelerator=gb200", "env.XLA_CLIENT_MEM_FRACTION=.9"], "MEM_FRACTION=null"),
    ],
)
def test_what_cannot_be_checked_says_why(capsys, words, message):
    assert main(["plan", "--fit", *words]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("words", [[], [*H100, "--fit"]])
def test_planning_imports_neither_jax_nor_ray(words):
    program = Path(__file__).parent / "programs/plan_without_jax.py"
    subprocess.run([sys.executable, program, "plan", "olmoe-1b-7b", *words], check=True, capture_output=True)
