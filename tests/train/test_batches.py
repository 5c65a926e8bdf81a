import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec
from support.meshes import mesh_of

from grug.config.sections.data import DataConfig, SourceConfig
from grug.train.data.batches import training_batches, window_at
from grug.train.data.corpus import Corpus
from grug.train.data.mixture import Mixture
from grug.train.data.sources import PATHS_KEY, source_key


def counting(first, lengths):
    """A corpus in several segments, in which each token is `first` plus its own offset."""
    starts = first + np.cumsum([0, *lengths])
    return Corpus(lengths, lambda segment, start, count: starts[segment] + start + np.arange(count))


def take(steps, mesh=None, seed=0, batch=4, **settings):
    """Rows of 5. Without `sources`, from a corpus of 10 windows."""
    mesh = mesh or mesh_of(data=4)
    sharding = NamedSharding(mesh, PartitionSpec(mesh.axis_names))
    corpora = {source_key(name): counting(10_000 * n, [5001]) for n, name in enumerate("abc")}
    corpora[PATHS_KEY] = counting(0, [7, 0, 1, 45])
    with training_batches(corpora, DataConfig(batch=batch, sequence=5, **settings), seed, sharding) as batches:
        return np.array([jax.device_get(batches.take(step)) for step in steps])


def test_each_pass_reads_every_token_once_and_targets_come_next():
    tokens, targets, mask = take(range(1, 6)).swapaxes(0, 1)
    first, second = tokens.reshape(2, 50).tolist()
    assert sorted(first) == sorted(second) == list(range(50))
    assert first != second
    assert (targets == tokens + 1).all() and mask.all()


def test_resuming_or_skipping_in_a_later_pass_gives_the_same_batches():
    np.testing.assert_array_equal(take([4, 5, 8]), take(range(1, 9))[[3, 4, 7]])


def test_batches_depend_on_the_seed_and_not_on_the_mesh():
    np.testing.assert_array_equal(take([1, 7], mesh_of(data=1)), take([1, 7], mesh_of(expert=2, data=2)))
    assert (take([1], seed=1) != take([1])).any()


def test_a_batch_that_does_not_divide_keeps_its_rows_and_is_padded_with_masked_ones():
    padded = take([1, 2, 7], mesh_of(data=3))
    assert padded.shape == (3, 3, 6, 5)
    np.testing.assert_array_equal(padded[:, :, :4], take([1, 2, 7]))
    assert not padded[:, :, 4:].any()


@pytest.mark.parametrize("windows", [1, 2, 3, 16, 17, 1000])
def test_the_order_is_a_permutation_for_any_corpus_size(windows):
    assert sorted(window_at(windows + index, windows, 3) for index in range(windows)) == list(range(windows))


def test_the_first_reads_spread_over_the_whole_of_a_huge_corpus():
    assert {window_at(index, 10**13, 0) // 10**12 for index in range(200)} == set(range(10))


def test_microbatches_change_no_row_and_only_add_padding():
    padded = take([1, 2], microbatches=3)
    assert padded.shape == (2, 3, 12, 5) and not padded[:, :, 4:].any()
    np.testing.assert_array_equal(padded[:, :, :4], take([1, 2]))


MIX = {
    "a": SourceConfig(weight=3),
    "b": SourceConfig(weight_from_step={11: 0}),
    "c": SourceConfig(weight=0, weight_from_step={11: 1}),
}


def test_a_mixture_follows_its_weights_at_each_stage_and_repeats_no_window():
    firsts = take(range(1, 21), batch=8, sources=MIX)[:, 0, :, 0]
    shares = [np.bincount(step // 10_000, minlength=3).tolist() for step in firsts]
    assert shares == [[6, 2, 0]] * 10 + [[6, 0, 2]] * 10
    assert len(set(firsts.ravel())) == firsts.size
    # No device is tied to a source.
    assert all(len(set(row)) > 1 for row in firsts.T // 10_000)


def test_a_mixtures_batch_depends_on_neither_the_mesh_nor_the_steps_before_nor_later_weights():
    whole = take(range(1, 16), batch=8, sources=MIX)
    reordered = dict(reversed(MIX.items()))
    np.testing.assert_array_equal(take([15, 9], mesh_of(data=1), batch=8, sources=reordered), whole[[14, 8]])
    before_the_fork = {"a": MIX["a"], "b": SourceConfig()}
    np.testing.assert_array_equal(take(range(1, 11), batch=8, sources=before_the_fork), whole[:10])


@pytest.mark.parametrize("seed", range(5))
def test_each_source_gives_its_rows_in_order_and_stays_near_its_share(seed):
    random = np.random.default_rng(seed)
    stages = {
        step: {name: random.random() for name in "abcdefg" if name == "a" or random.random() < 0.8}
        for step in (1, 30, 31, 90)
    }
    mixture, given, due = Mixture(stages, 7), dict.fromkeys("abcdefg", 0), dict.fromkeys("abcdefg", 0.0)
    for position in range(1000):
        name, earlier = mixture.locate(position)
        assert earlier == given[name]
        given[name] += 1
        weights = stages[max(step for step in stages if step <= position // 7 + 1)]
        due |= {each: due[each] + weight / sum(weights.values()) for each, weight in weights.items()}
        assert max(abs(given[each] - due[each]) for each in given) < 6
