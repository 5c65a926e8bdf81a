"""States of Flax NNX."""

import jax
import jax.numpy as jnp
import optax
import pytest
from support.meshes import mesh_of
from support.states import Run, assert_resumes_exactly

# NNX uses private names of JAX, so it may be impossible to import with the newest JAX.
nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)


class Tied(nnx.Module):
    def __init__(self, rngs):
        self.encode, self.decode = nnx.Linear(3, 3, rngs=rngs), nnx.Linear(3, 3, rngs=rngs)
        self.decode.kernel = self.encode.kernel
        self.dropout = nnx.Dropout(0.5, rngs=rngs)
        self.calls = 0


def test_tied_weights_rng_streams_and_metrics_of_nnx_resume_exactly(tmp_path):
    def init_state():
        model = Tied(rngs := nnx.Rngs(0, noise=1))
        return model, nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param), rngs, nnx.metrics.Average()

    @nnx.jit
    def step(state):
        model, optimizer, rngs, average = state
        x = jax.random.normal(rngs.noise(), (4, 3))
        loss, grads = nnx.value_and_grad(lambda m: jnp.sum(m.decode(m.dropout(m.encode(x))) ** 2))(model)
        optimizer.update(model, grads)
        average.update(values=loss)
        return state

    assert_resumes_exactly(run := Run(tmp_path, init_state), step)
    model = run.resume()[0]
    assert model.decode.kernel is model.encode.kernel


def test_a_static_field_that_the_loop_changes_is_warned_of(tmp_path):
    run = Run(tmp_path, lambda: {"model": Tied(nnx.Rngs(0))})
    run.state["model"].calls += 1
    run.check(run.state)
    assert "the static fields of ['model'] are not as init_state made them" in run.warnings[0]


def test_a_partitioned_model_and_its_optimizer_come_back_on_their_shardings(tmp_path):
    def init_state():
        partitioned = nnx.with_partitioning(nnx.initializers.normal(), (None, "expert"))
        model = nnx.Linear(4, 8, kernel_init=partitioned, rngs=nnx.Rngs(0))
        return model, nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)

    with jax.set_mesh(mesh_of(expert=4)):
        run = Run(tmp_path, init_state)
        run.save(run.state)
        model, optimizer = run.resume()
    for kernel in (model.kernel, optimizer.opt_state[0].mu["kernel"]):
        assert kernel[...].sharding.shard_shape((4, 8)) == (4, 2)
