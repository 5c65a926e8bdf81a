import pytest

from grug.config.loading import load
from grug.fit.estimate import estimate
from grug.planning.plan import plan

# Parameters, then QK norm, renormalised top-k weights, rotary base and epsilon, from the published configs.
PUBLISHED = {
    "mixtral-8x7b": (46_702_792_704, "none", True, 1e6, 1e-5),
    "qwen3-30b-a3b": (30_532_122_624, "per_head", True, 1e6, 1e-6),
    "olmoe-1b-7b": (6_919_161_856, "full", False, 1e4, 1e-5),
}


@pytest.mark.parametrize("preset", PUBLISHED)
def test_a_preset_is_the_published_model(preset):
    planned = plan(load(preset))
    model = planned.resolved.config.trainer.model
    settings = (model.qk_norm, model.renormalize_top_k, model.rope_theta, model.norm_epsilon)
    assert (planned.model["parameters"], *settings) == PUBLISHED[preset]


@pytest.mark.parametrize("preset", PUBLISHED)
def test_a_preset_plans_without_warnings_and_leaves_room(preset):
    resolved = load(preset)
    assert not resolved.warnings
    assert plan(resolved).host_memory.problem is None
    needed = sum(item.bytes for item in estimate(resolved.config, resolved.mesh))
    assert needed < 0.8 * resolved.config.cluster.profile.device_memory
