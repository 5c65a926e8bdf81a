import pytest
from support.controller import Driver

from grug import protocol
from grug.controller import effects

# One layer multiplies by 4 attention matrices, a router, two of its experts and its two norms. Then come the last norm
# and the unembedding.
WEIGHTS = 2 * (4 * 128 * 128 + 128 * 8 + 2 * 3 * 128 * 256 + 2 * 128) + 128 + 128 * 256
STEP_FLOPS = 16 * 128 * (6 * WEIGHTS + 12 * 2 * 128 * 128)


def shown(driver, *steps):
    for step, metrics in enumerate(steps, 1):
        driver.tell_all(protocol.StepDone(step, 1.5, metrics, 0.5))
    return [each.metrics.get("mfu") for each in driver.of(effects.ShowStep)]


def test_mfu_is_the_models_work_over_the_peak_of_all_devices_in_steps_that_only_train():
    driver = Driver(overrides=["cluster.accelerator_profile.peak_flops=1e10", "cluster.devices_per_process=2"])
    expected = pytest.approx(STEP_FLOPS / (2.0 * 4 * 1e10))
    assert shown(driver, {}, {}, {"eval_loss": 1.0}, {}) == [None, expected, None, expected]


def test_without_a_peak_there_is_no_mfu():
    assert shown(Driver(), {}, {}) == [None, None]
