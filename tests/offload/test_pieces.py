"""The public functions, on a tree and optimizers that are not grug's."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import grug
from grug.errors import GrugError
from grug.offload import pieces

SHAPES = {"blocks": [{"w": (6, 8, 4)}, {"w": (1, 32, 4)}], "w": (64, 3), "odd": (37, 3), "gain": ()}
SPECS = {"blocks": [{"w": (None, "data")}, {"w": ()}], "w": ("data",), "odd": (), "gain": ()}


def each(function, tree):
    return jax.tree.map(function, tree, is_leaf=lambda node: isinstance(node, tuple))


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(pieces, "PIECE_ELEMENTS", 32)


@pytest.fixture(params=[AxisType.Auto, AxisType.Explicit], ids=str)
def shardings(request):
    mesh = jax.make_mesh((2,), ("data",), (request.param,))
    return each(lambda spec: NamedSharding(mesh, PartitionSpec(*spec)), SPECS)


def drawn(seed, shardings):
    random = np.random.default_rng(seed)
    return jax.device_put(each(lambda shape: random.normal(size=shape).astype("f4"), SHAPES), shardings)


def updater(optimizer):
    def update(state, grads):
        params, moments = state
        updates, moments = optimizer.update(grads, moments, params)
        return optax.apply_updates(params, updates), moments

    return update


@pytest.mark.slow
@pytest.mark.parametrize(
    "optimizer",
    [
        optax.adamw(optax.linear_schedule(0.1, 0.0, 4), weight_decay=0.5, mask=each(lambda s: len(s) > 2, SHAPES)),
        optax.partition(
            {"lion": optax.lion(0.1), "sgd": optax.sgd(0.1, momentum=0.9)},
            each(lambda shape: "lion" if len(shape) > 2 else "sgd", SHAPES),
        ),
    ],
    ids=["masked adamw", "partition"],
)
def test_pieces_give_what_the_whole_update_gives_and_stay_on_the_host(optimizer, shardings):
    update, params = updater(optimizer), drawn(0, shardings)
    everywhere = shardings["gain"]
    placed = jax.tree.map(lambda a: a if a.committed else jax.device_put(a, everywhere), optimizer.init(params))
    expected = params, placed
    state = grug.on_host(jax.tree.map(jnp.copy, expected))
    step = jax.jit(
        lambda state, grads: grug.update_in_pieces(update, state, grads, shardings),
        out_shardings=jax.tree.map(lambda leaf: leaf.sharding, state),
        donate_argnums=0,
    )
    for seed in (1, 2):
        state, expected = step(state, drawn(seed, shardings)), jax.jit(update)(expected, drawn(seed, shardings))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-6), state, expected)
    assert {leaf.sharding.memory_kind for leaf in jax.tree.leaves(state)} == {"pinned_host"}


@pytest.mark.parametrize(
    ("optimizer", "message"),
    [
        (optax.chain(optax.clip_by_global_norm(1.0), optax.adam(0.1)), "reduce_sum.*to the gradients first"),
        (optax.adafactor(0.1), r"state\[1\].*no gradient has its name and shape"),
    ],
)
def test_an_update_that_pieces_would_get_wrong_is_refused(optimizer, message, shardings):
    def step(params):
        state = grug.on_host((params, optimizer.init(params)))
        return grug.update_in_pieces(updater(optimizer), state, params, shardings)

    with jax.set_mesh(shardings["w"].mesh), pytest.raises(GrugError, match=message):
        jax.eval_shape(step, drawn(0, shardings))


def test_labels_that_depend_on_the_weights_present_fail_with_the_fix(shardings):
    optimizer = optax.partition(
        {True: optax.lion(0.1), False: optax.sgd(0.1)}, lambda params: jax.tree.map(lambda a: a.ndim > 2, params)
    )

    def step(params):
        state = grug.on_host((params, optimizer.init(params)))
        return grug.update_in_pieces(updater(optimizer), state, params, shardings)

    with jax.set_mesh(shardings["w"].mesh), pytest.raises(ValueError, match="as a tree"):
        jax.eval_shape(step, drawn(0, shardings))


def test_an_update_that_changes_a_type_is_refused(shardings):
    def step(params):
        state = grug.on_host(params)
        return grug.update_in_pieces(lambda old, _: optax.tree.cast(old, jnp.bfloat16), state, params, shardings)

    with pytest.raises(GrugError, match="into bfloat16"):
        jax.eval_shape(step, drawn(0, shardings))


def test_on_host_keeps_the_split_of_arrays_shapes_and_shardings(shardings):
    array = drawn(0, shardings)["w"]
    shape = jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=array.sharding)
    moved, described, sharding = grug.on_host([array, shape, array.sharding])
    assert moved.sharding == described.sharding == sharding == array.sharding.with_memory_kind("pinned_host")
    np.testing.assert_array_equal(moved, array)
    with pytest.raises(GrugError, match=r"tree\['rate'\] \(float\) has no sharding"):
        grug.on_host({"rate": 0.1})


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        ((16, 16, 2048, 1024), (0, 1)),
        ((1, 16, 2048, 1024), (1, 2)),
        ((12_576, 2048), (0, 1048)),
        ((50_257, 2048), (1, 128)),
        ((2**24,), (0, 2**22)),
        ((16, 2048), None),
    ],
)
def test_a_shard_is_cut_evenly_and_at_tile_edges(shape, expected, monkeypatch):
    monkeypatch.undo()
    assert pieces.cut(shape) == expected
