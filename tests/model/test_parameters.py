import numpy as np
import pytest
from support.meshes import run_once

from grug.config.sections.trainer import ModelConfig
from grug.model.parameters import initial_params
from grug.shapes import weights

pytestmark = pytest.mark.slow

MODEL = ModelConfig(hidden=256, experts=2)


@pytest.fixture(scope="module")
def two_seeds():
    return run_once(lambda: [initial_params(MODEL, seed) for seed in (0, 2**70)])


def test_initial_weights_have_the_described_shape_and_spread(two_seeds):
    for name, weight in weights(MODEL).items():
        value = two_seeds[0][name]
        assert value.shape == weight.shape
        if weight.std is None:
            assert (value == 1).all()
        else:
            assert value.std() == pytest.approx(weight.std, rel=0.05)
            assert abs(value.mean()) < 4 * weight.std / weight.size**0.5


def test_initial_matrices_have_the_spectrum_of_independent_noise(two_seeds):
    # A square matrix of independent entries with variance 1/n has a largest singular value near 2.
    largest = np.linalg.norm(two_seeds[0]["expert_up"], ord=2, axis=(-2, -1))
    np.testing.assert_allclose(largest, 2, atol=0.08)


def test_seeds_weights_layers_and_experts_are_uncorrelated(two_seeds):
    matrices = np.reshape([params[name] for params in two_seeds for name in ("expert_up", "expert_gate")], (16, -1))
    assert np.abs(np.corrcoef(matrices) - np.eye(16)).max() < 0.02
