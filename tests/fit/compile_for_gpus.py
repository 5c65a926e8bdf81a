"""The real CUDA compiler, with no GPU. Pytest does not collect this file: `scripts/test-optional cuda` runs it.

With `-s` it prints the figures.
"""

import json
from functools import cache

import pytest

from grug.cli.main import main
from grug.config.loading import load
from grug.fit.verdict import check_fit
from grug.planning.plan import plan

GiB = 2**30
NO_OFFLOAD = "offload={optimizer: false, master_weights: false, activations: false}"
PRESETS = ["olmoe-1b-7b", "qwen3-30b-a3b", "mixtral-8x7b", "hero"]
DROPLESS, ROUNDS = "trainer.model.capacity_factor=null", "trainer.model.dropless_dispatch=rounds"


def cut(preset):
    return [preset, "trainer.model.layers=2", NO_OFFLOAD if preset == "hero" else "cluster.accelerator=h100"]


@cache
def compiled(preset, *words):
    """The compiler's figure, and the estimate."""
    fit = check_fit(plan(load(preset, [*cut(preset)[1:], *words], shell={})))
    assert fit.method == "compiled", fit.basis
    estimate = sum(item.bytes for item in fit.items)
    print("\n", preset, *words, f"{fit.device_bytes / GiB:.1f} GiB, estimate {estimate / fit.device_bytes - 1:+.0%}")
    return fit.device_bytes, estimate


@pytest.mark.parametrize("words", [(), (DROPLESS,), (DROPLESS, ROUNDS)], ids=["capped", "auto", "rounds"])
@pytest.mark.parametrize("preset", PRESETS)
def test_the_estimate_is_near_and_dropping_nothing_costs_little(preset, words):
    needed, estimate = compiled(preset, *words)
    # For the hero's rounds, the compilers of JAX 0.10 and 0.12 are themselves 39% apart.
    assert estimate == pytest.approx(needed, rel=0.25 if preset == "hero" and ROUNDS in words else 0.15)
    assert needed <= 1.5 * compiled(preset)[0]


@pytest.mark.parametrize("across", ["true", "false"])
def test_memory_follows_the_tokens_and_not_the_length_of_a_sequence(across):
    """Both have 32,768 tokens on a device. Whole scores would take 64 GiB, and a whole mask 2."""
    setting = f"trainer.model.attend_across_documents={across}"
    short, _ = compiled("olmoe-1b-7b", "trainer.data.batch=64", setting)
    long, _ = compiled("olmoe-1b-7b", "trainer.data={batch: 8, sequence: 32768}", setting)
    assert long < 1.1 * short


def test_microbatches_save_memory():
    assert compiled("olmoe-1b-7b", "trainer.data.microbatches=4")[0] < 0.8 * compiled("olmoe-1b-7b")[0]


def test_a_step_that_is_too_large_exits_2_and_offload_is_estimated(capsys):
    words = ["plan", "mixtral-8x7b", "cluster.accelerator=a100", "cluster.nodes=1", "--fit", "--json"]
    assert main(words) == 2
    fit = json.loads(capsys.readouterr().out)["fit"]
    assert (fit["method"], fit["fits"]) == ("compiled", False)
    main([*words, "offload.optimizer=true"])
    fit = json.loads(capsys.readouterr().out)["fit"]
    assert fit["method"] == "estimate" and "cannot show offload" in fit["basis"]


def test_the_plans_flags_reach_the_compiler(capsys):
    assert main(["plan", *cut("olmoe-1b-7b"), "env.XLA_FLAGS=--xla_no_such_flag=1", "--fit"]) == 2
    assert "rejects a flag" in capsys.readouterr().err
