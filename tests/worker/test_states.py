"""States as libraries make them: what comes back from a checkpoint, and what is refused at the first step."""

import dataclasses
import enum
import functools
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support.harness import ALONE, LOCAL, loop
from support.meshes import mesh_of
from support.states import Run, assert_resumes_exactly

from grug.checkpoint import tracked
from grug.checkpoint.arrays import transfer
from grug.errors import ConfigError, RunFailed
from grug.worker.abstract_state import Untraceable, describe
from grug.worker.tracks import Track, Tracks

SCENARIOS = Path(__file__).with_name("programs") / "states.py"


OPTIMIZERS = {
    "widening": optax.inject_hyperparams(optax.adamw, hyperparam_dtype=jnp.float32)(0.1),
    "plateau": optax.chain(optax.sgd(0.1), optax.contrib.reduce_on_plateau(accumulation_size=5)),
    "masks": optax.partition({"on": optax.adam(0.1), "off": optax.set_to_zero()}, {"w": "on", "b": "off"}),
    "wrappers": optax.apply_if_finite(optax.MultiSteps(optax.masked(optax.lion(0.1), {"w": True, "b": False}), 3), 2),
    "noise": optax.noisy_sgd(0.1, key=0),
    "lbfgs": optax.lbfgs(),
}


def optax_loop(name, dtype):
    optimizer = optax.with_extra_args_support(OPTIMIZERS[name])

    def init_state():
        params = {"w": jnp.linspace(1, 2, 6, dtype=dtype), "b": jnp.ones((), dtype)}
        return params, optimizer.init(params)

    def loss_of(params):
        return jnp.sum((params["w"] * params["b"] - 0.3) ** 4)

    @jax.jit
    def step(state):
        loss, grads = jax.value_and_grad(loss_of)(state[0])
        updates, moments = optimizer.update(grads, state[1], state[0], value=loss, grad=grads, value_fn=loss_of)
        return optax.apply_updates(state[0], updates), moments

    return init_state, step


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_optax_state_resumes_exactly(tmp_path, name):
    init_state, step = optax_loop(name, jnp.bfloat16 if name == "widening" else jnp.float32)
    assert_resumes_exactly(Run(tmp_path, init_state), step)


def test_a_type_that_the_program_has_changed_is_refused_though_others_have_widened(tmp_path):
    init_state, step = optax_loop("widening", jnp.bfloat16)
    run = Run(tmp_path, init_state)
    run.save(step(run.state))
    with pytest.raises(ConfigError, match=r"\[0\]\['w'\]: saved as bfloat16\[6\], now float32\[6\]"):
        run.resume(optax_loop("widening", jnp.float32)[0])
    with pytest.raises(
        ConfigError, match=r"mu\['w'\]: saved as float32\[6\], which began as bfloat16\[6\], now float16"
    ):
        run.resume(optax_loop("widening", jnp.float16)[0])


def test_a_number_that_a_step_makes_an_array_resumes_as_that_array(tmp_path):
    step = jax.jit(lambda state: {"total": state["total"] + jnp.arange(3.0) / 7})
    assert_resumes_exactly(Run(tmp_path, lambda: {"total": 0}), step)


class Normed(eqx.Module):
    layers: eqx.nn.Shared
    norm: eqx.nn.BatchNorm
    activation: eqx.nn.Lambda

    def __init__(self, key):
        pair = tuple(eqx.nn.Linear(3, 3, key=each) for each in jax.random.split(key))
        self.layers = eqx.nn.Shared(pair, lambda pair: pair[1].weight, lambda pair: pair[0].weight)
        self.norm = eqx.nn.BatchNorm(3, "batch", mode="batch")
        self.activation = eqx.nn.Lambda(functools.partial(jax.nn.leaky_relu, negative_slope=0.2))

    def __call__(self, x, statistics):
        first, second = self.layers()
        x, statistics = self.norm(first(x), statistics)
        return second(self.activation(x)), statistics


def test_shared_and_stateful_layers_of_equinox_resume_exactly(tmp_path):
    def loss_of(model, statistics):
        batched = jax.vmap(model, (0, None), (0, None), axis_name="batch")
        y, statistics = batched(jnp.arange(12.0).reshape(4, 3), statistics)
        return jnp.mean(y**2), statistics

    @eqx.filter_jit
    def step(state):
        grads, statistics = eqx.filter_grad(loss_of, has_aux=True)(*state)
        return eqx.apply_updates(state[0], jax.tree.map(lambda grad: -0.1 * grad, grads)), statistics

    assert_resumes_exactly(Run(tmp_path, lambda: eqx.nn.make_with_state(Normed)(jax.random.key(0))), step)


Stage = enum.Enum("Stage", ["WARM_UP", "DECAY"])
Level = enum.IntEnum("Level", ["LOW", "HIGH"])


@dataclasses.dataclass(frozen=True)
class Settings:
    depth: int


def test_text_and_enums_come_back_as_saved_and_constants_from_init_state(tmp_path):
    constants = [jnp.bfloat16, np.dtype("int8"), Settings(2), jax.nn.relu, jax.P("expert")]
    run = Run(tmp_path, lambda: ["first", Stage.WARM_UP, Level.LOW, *constants])
    run.check(later := ["second", Stage.DECAY, Level.HIGH, *constants])
    run.save(later)
    assert repr(run.resume()) == repr(later)


class Unregistered:
    def __init__(self):
        self.weights = jnp.ones(2)

    def __call__(self, x):
        return x * self.weights


@pytest.mark.parametrize(
    ("initial", "later", "refusal"),
    [
        (np.random.default_rng(0), ..., "a Generator may change as it is used.*worker.track"),
        (Unregistered(), ..., "hides arrays. Register its class as a pytree"),
        (jax.nn.relu, jax.nn.gelu, "from init_state, which gave another"),
        (Settings(1), Settings(2), "from init_state, which gave another"),
        (None, np.ones(2), "init_state has no array or number there"),
        (np.ones(2), None, "only in init_state"),
        (np.ones(2), np.ones((4, 2)), r"float32\[2\] in init_state, and now float32\[4, 2\]"),
        ({object(): 1}, ..., "another name in each process"),
    ],
)
def test_what_a_resume_would_not_give_back_is_refused_by_name(tmp_path, initial, later, refusal):
    with pytest.raises(ConfigError, match=rf"\['leaf'\].*{refusal}"):
        Run(tmp_path, lambda: {"leaf": initial}).check({"leaf": initial if later is ... else later})


def test_a_leaf_that_appears_after_the_first_step_is_saved_with_a_warning(tmp_path):
    run = Run(tmp_path, lambda: {"average": None})
    run.check(run.state)
    assert run.save({"average": np.ones(2)}) == ()
    assert "['average']: init_state has no array" in run.warnings[0]


@pytest.mark.parametrize("on_cpu", [True, False], ids=["cpu", "accelerator path"])
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_only_more_infinities_or_nans_than_at_the_start_are_a_divergence(tmp_path, monkeypatch, dtype, on_cpu):
    def state(best, *mask):
        sharded = jax.device_put(np.array(mask, dtype), jax.NamedSharding(mesh_of(expert=4), jax.P("expert")))
        return {"best": jnp.array(best, dtype), "mask": sharded, "offloaded": jax.device_put(sharded, host(sharded))}

    def host(array):
        return array.sharding.with_memory_kind("pinned_host")

    if not on_cpu:
        monkeypatch.setattr(transfer, "is_viewable", lambda source: isinstance(source, np.ndarray))
    inf, masks = np.inf, ("['mask']", "['offloaded']")
    run = Run(tmp_path, lambda: state(inf, -inf, -inf, 0, 0))
    assert run.save(state(1, 0, -inf, -inf, 0)) == run.save(state(inf, 0, 0, 0, 0)) == ()
    assert run.save(state(np.nan, -inf, -inf, 0, 0)) == run.save(state(-inf, 0, 0, 0, 0)) == ("['best']",)
    assert run.save(state(1, -inf, -inf, -inf, 0)) == run.save(state(1, -inf, inf, 0, 0)) == masks
    with pytest.raises(RunFailed, match=r"\['mask'\]"):
        run.check(state(1, -inf, np.nan, 0, 0))


def keeps_a_leaf_in_a_closure():
    weights = jnp.ones(2)
    return weights, lambda x: x * weights


@pytest.mark.parametrize("init_state", [keeps_a_leaf_in_a_closure, lambda: float(jnp.ones(2).sum())])
def test_an_init_state_that_needs_real_arrays_is_not_restored_from_its_trace(init_state):
    with pytest.raises(Untraceable):
        describe(init_state, mesh_of(expert=4))


@pytest.mark.parametrize(
    ("value", "kind"),
    [
        (lambda: jax.random.key(0), "JAX array"),
        (lambda: np.ma.array([1]), "MaskedArray of int64"),
        (lambda: np.ones(2, jnp.float8_e5m2), "ndarray of float8_e5m2"),
    ],
)
def test_tracked_state_that_would_not_come_back_is_refused_with_its_place(value, kind):
    with pytest.raises(ConfigError, match=rf"track\('loader'\) got a {kind} at \['shards'\]\[1\]"):
        tracked.encode({"loader": {"shards": [0, value()]}})


@pytest.mark.parametrize(
    ("track", "role"),
    [
        (Track({}, print, None), "get_state"),
        (Track(dict, lambda: 0, None), "set_state"),
        (Track(dict, print, 1), "skip"),
    ],
)
def test_a_tracks_callback_that_could_not_be_called_is_refused_at_once(track, role):
    with pytest.raises(ConfigError, match=rf"track\('loader'\): {role} cannot be called"):
        Tracks(link=None).add("loader", track)


def test_a_mask_across_ranks_is_saved_and_one_more_infinity_is_caught_after_a_resume(cli):
    settings = [LOCAL, "checkpoint.every_steps=2", "checkpoint.keep_last=9"]
    cli.run(*settings, "run.steps=2", *loop(SCENARIOS, "ShardedMask"))
    assert "step 6 holds NaN or infinity, in ['extra']" in cli("resume", cli.run_dir, "run.steps=6", code=1)
    assert cli.saved_steps() == [2, 4]


def test_widened_moments_resume_exactly_where_init_state_must_be_called(cli):
    settings = [*ALONE, "run.steps=5", "checkpoint.every_steps=2"]
    command = loop(SCENARIOS, "WideningWithCachedTable", "bfloat16")
    assert "this resume calls init_state" in cli.run(*settings, *command)
    resumed = cli.losses()
    assert cli.status()["resumed_from"] == 2

    cli.run_dir += "-unbroken"
    cli.run(*settings, *command)
    assert (cli.status()["attempts"], cli.losses()) == (1, resumed)


@pytest.mark.parametrize(
    ("scenario", "code", "steps", "refusal"),
    [
        ("FilledInLater", 2, 0, "['extra']: init_state has no array"),
        ("MaskMadeLater", 1, 0, "have init_state set it"),
        ("TrackedLater", 2, 2, "worker.track('eval') got a object at ['files'][0]"),
    ],
)
def test_a_refusal_comes_in_the_first_step_that_shows_it(cli, scenario, code, steps, refusal):
    assert refusal in cli.run(*ALONE, "checkpoint.every_steps=300", *loop(SCENARIOS, scenario), code=code)
    assert (len(cli.losses()), cli.status()["attempts"]) == (steps, 1)
