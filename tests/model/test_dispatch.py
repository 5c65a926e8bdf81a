"""Dispatch on four devices, with expert e multiplying by e + 1, so that a result shows where a token went."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec
from support.meshes import mesh_of, run_once

from grug.config.sections.trainer import ModelConfig
from grug.model.blocks import gated
from grug.model.dispatch import capacity, rounds
from grug.model.routing import nudge_bias, route

MODEL = ModelConfig(experts=4, top_k=1)


def visit(dispatch, wanted, mask=None, **options):
    """Every device sends a token to each expert in `wanted`. Returns the factor of each token, and the drops."""

    def on_device(x, mask, factors):
        routes = route(MODEL, x, 10 * jnp.eye(4), jnp.zeros(4), mask)
        # In float32 the gate's silu(32) is 32.
        eye = jnp.eye(4) * jnp.ones_like(factors)[:, None, None]
        y, dropped = dispatch(x, routes, (32 * eye, eye / 32, eye * factors[:, None, None]), **options)
        return y.sum(-1)[None], dropped[None]

    split = PartitionSpec("expert")
    sharded = jax.shard_map(on_device, mesh=mesh_of(expert=4), in_specs=split, out_specs=split)
    x = np.eye(4, dtype=np.float32)[wanted * 4]
    mask = np.array((mask or [1] * len(wanted)) * 4, bool)
    factors, dropped = run_once(sharded, x, mask, np.arange(1, 5, dtype=np.float32))
    assert (factors == factors[0]).all() and (dropped == dropped[0]).all()
    return factors[0].tolist(), dropped[0]


def test_a_full_expert_drops_the_latest_tokens_and_counts_them():
    assert visit(capacity.dispatch, [3, 0, 3, 3, 1, 0, 3, 0], capacity_factor=1.0) == ([4, 1, 4, 0, 2, 1, 0, 0], 3)


def test_padding_takes_no_expert_capacity():
    # The padding comes first, and would fill both slots of the two experts that the real tokens want.
    result = visit(capacity.dispatch, [0, 0, 3, 3, 0, 3, 0, 3], [0, 0, 0, 0, 1, 1, 1, 1], capacity_factor=1.0)
    assert result == ([0, 0, 0, 0, 1, 4, 1, 4], 0)


def test_rounds_drop_nothing_when_every_token_wants_one_expert():
    assert visit(rounds.dispatch, [2] * 13) == ([3] * 13, 0)


def test_the_router_bias_moves_towards_idle_experts():
    bias = nudge_bias(np.zeros((1, 4)), np.array([[0.625, 0.25, 0.125, 0]]), 0.5)
    assert bias.tolist() == [[-0.5, 0, 0.5, 0.5]]


@pytest.mark.slow
def test_the_gates_own_gradient_is_that_of_its_formula():
    gate, up = 4 * jax.random.normal(jax.random.key(0), (2, 64))
    ours = jax.grad(lambda *both: jnp.sum(jnp.sin(gated(*both))), (0, 1))(gate, up)
    theirs = jax.grad(lambda gate, up: jnp.sum(jnp.sin(jax.nn.silu(gate) * up)), (0, 1))(gate, up)
    np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5)
