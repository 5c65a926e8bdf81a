import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec
from support.meshes import mesh_of

from grug.config.sections.trainer import DataConfig
from grug.train.data.batches import Batches, window_at
from grug.train.data.corpus import Corpus


@pytest.fixture
def take(tmp_path):
    """Batches of 4 by 5 from a corpus of 10 windows, in which each token is its own offset."""
    (tmp_path / "tokens").write_bytes(bytes(range(53)))

    def take(steps, mesh=None, seed=0):
        mesh = mesh or mesh_of(data=4)
        sharding = NamedSharding(mesh, PartitionSpec(mesh.axis_names))
        with (
            open(tmp_path / "tokens", "rb") as file,
            Batches(Corpus(file, "B"), DataConfig(batch=4, sequence=5), seed, sharding) as batches,
        ):
            return np.array([jax.device_get(batches.take(step)) for step in steps])

    return take


def test_each_pass_reads_every_token_once_and_targets_come_next(take):
    tokens, targets, mask = take(range(1, 6)).swapaxes(0, 1)
    first, second = tokens.reshape(2, 50).tolist()
    assert sorted(first) == sorted(second) == list(range(50))
    assert first != second
    assert (targets == tokens + 1).all() and mask.all()


def test_resuming_or_skipping_in_a_later_pass_gives_the_same_batches(take):
    np.testing.assert_array_equal(take([4, 5, 8]), take(range(1, 9))[[3, 4, 7]])


def test_batches_depend_on_the_seed_and_not_on_the_mesh(take):
    np.testing.assert_array_equal(take([1, 7], mesh_of(data=1)), take([1, 7], mesh_of(expert=2, data=2)))
    assert (take([1], seed=1) != take([1])).any()


def test_a_batch_that_does_not_divide_keeps_its_rows_and_is_padded_with_masked_ones(take):
    padded = take([1, 2, 7], mesh_of(data=3))
    assert padded.shape == (3, 3, 6, 5)
    np.testing.assert_array_equal(padded[:, :, :4], take([1, 2, 7]))
    assert not padded[:, :, 4:].any()


@pytest.mark.parametrize("windows", [1, 2, 3, 16, 17, 1000])
def test_the_order_is_a_permutation_for_any_corpus_size(windows):
    assert sorted(window_at(windows + index, windows, 3) for index in range(windows)) == list(range(windows))


def test_the_first_reads_spread_over_the_whole_of_a_huge_corpus():
    assert {window_at(index, 10**13, 0) // 10**12 for index in range(200)} == set(range(10))
