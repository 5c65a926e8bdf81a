import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from grug.config.sections.trainer import ModelConfig
from grug.shapes import parameter_counts, weights


def published(layers, hidden, heads, kv_heads, experts, top_k, width, vocab, **rest):
    return ModelConfig(layers, hidden, heads, kv_heads, 128, vocab, experts, top_k, width, **rest)


MIXTRAL = published(32, 4096, 32, 8, 8, 2, 14_336, 32_000)
QWEN3 = published(48, 2048, 32, 4, 128, 8, 768, 151_936, qk_norm="per_head")
OLMOE = published(16, 2048, 16, 16, 64, 8, 1024, 50_304, qk_norm="full")
HERO = published(48, 6144, 48, 12, 384, 8, 3072, 128_256, expert_latent=3072, shared_experts=2)


@pytest.mark.parametrize(
    ("model", "total", "active_billions"),
    [(MIXTRAL, 46_702_792_704, 12.9), (QWEN3, 30_532_122_624, 3.4), (OLMOE, 6_919_161_856, 1.3)],
)
def test_counts_equal_the_published_models(model, total, active_billions):
    counted, active = parameter_counts(model)
    assert counted == total
    assert round(active / 1e9, 1) == active_billions


def test_latent_and_shared_experts_are_counted():
    assert round(parameter_counts(HERO)[0] / 1e9, 1) == 535.3


def test_every_parameter_is_active_when_every_expert_is_chosen():
    total, active = parameter_counts(replace(HERO, top_k=HERO.experts))
    assert active == total


def test_large_weights_are_split_over_every_device_that_divides_them():
    described, mesh = weights(MIXTRAL), {"data": 4, "expert": 8}
    assert described["expert_up"].partition(mesh) == ((), ("expert",), ("data",), ())
    assert described["query"].partition(mesh) == ((), ("data", "expert"), ())
    assert described["moe_norm"].partition(mesh) == ((), ())


def test_a_mesh_axis_that_divides_nothing_is_left_out():
    described, mesh = weights(HERO), {"data": 11, "expert": 64}
    assert described["expert_up"].partition(mesh) == ((), ("expert",), (), ())
    assert described["embedding"].partition(mesh) == (("expert",), ())


def test_an_odd_vocabulary_is_split_along_hidden_instead():
    assert weights(ModelConfig(vocab=50_257))["embedding"].partition({"data": 4}) == ((), ("data",))


def test_counting_imports_neither_jax_nor_numpy():
    command = [sys.executable, Path(__file__).parent / "programs/modules_imported_by.py", "grug.shapes"]
    imported = set(subprocess.check_output(command, text=True).split())
    assert "grug.shapes" in imported and not {"jax", "numpy"} & imported
