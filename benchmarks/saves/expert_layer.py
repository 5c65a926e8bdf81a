"""The expert layer, forward and backward, in grug and in each of Levanter's strategies.

It runs in Levanter's environment with this checkout on PYTHONPATH, so that one XLA compiles them all.
"""

import json
import statistics
import sys
import time
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import P
from levanter.grug.grug_moe import moe_mlp

from grug.model.dispatch import capacity
from grug.model.routing import Routes

TOKENS, HIDDEN, WIDTH, EXPERTS, TOP_K, FACTOR = 4096, 256, 512, 8, 2, 1.25
STRATEGIES = ("fixed_all_to_all", "fixed_pooled_wave_all_to_all", "ring", "ring_gather_combine", "ring_filtered")


def grug_layer(mesh: Any, chosen: jax.Array, x: jax.Array, weights: jax.Array, *experts: jax.Array) -> Any:
    @jax.shard_map(mesh=mesh, in_specs=P("expert"), out_specs=(P("expert"), P()))
    def layer(chosen: jax.Array, x: jax.Array, weights: jax.Array, *experts: jax.Array) -> Any:
        counts = jnp.sum(chosen[:, :, None] == jnp.arange(EXPERTS), axis=(0, 1))
        routes = Routes(chosen, weights, counts, jnp.zeros(EXPERTS))
        y, dropped = capacity.dispatch(x, routes, experts, FACTOR)
        return y, jax.lax.psum(dropped, "expert")

    return layer(chosen, x, weights, *experts)


def levanter_layer(mesh: Any, strategy: str, chosen: jax.Array, x: jax.Array, weights: jax.Array, *experts: Any) -> Any:
    pooled = {"pooled_transport_capacity_factor": FACTOR} if "pooled" in strategy or "filtered" in strategy else {}
    options = {"implementation": strategy, "mesh": mesh, "capacity_factor": FACTOR, "report_capacity_overflow": True}
    y, counts = moe_mlp(x, chosen, weights, *experts, **options, **pooled)
    return y, counts.sender_dropped + counts.receiver_dropped


def main(repeats: int) -> None:
    mesh, chance = (
        jax.make_mesh((4,), ("expert",), axis_types=(jax.sharding.AxisType.Explicit,)),
        np.random.default_rng(0),
    )
    jax.set_mesh(mesh)

    def put(array: np.ndarray) -> jax.Array:
        return jax.device_put(array, jax.NamedSharding(mesh, P("expert")))

    def normal(*shape: int) -> np.ndarray:
        return chance.standard_normal(shape, np.float32) / np.float32(16)

    chosen = put(np.argsort(chance.random((TOKENS, EXPERTS)))[:, :TOP_K].astype(np.int32))
    tokens = put(normal(TOKENS, HIDDEN) * 16), put(chance.random((TOKENS, TOP_K), np.float32))
    gate, up, down = normal(EXPERTS, HIDDEN, WIDTH), normal(EXPERTS, HIDDEN, WIDTH), normal(EXPERTS, WIDTH, HIDDEN)
    layers = {"grug": (partial(grug_layer, mesh), (put(gate), put(up), put(down)))}
    for name in STRATEGIES:
        layers[name] = partial(levanter_layer, mesh, name), (put(np.concatenate([gate, up], -1)), put(down))

    steps, first = {}, None
    for name, (layer, experts) in layers.items():

        def loss(inputs: Any, chosen: jax.Array, layer: Any = layer) -> Any:
            y, dropped = layer(chosen, *inputs)
            return jnp.sum(y * y), dropped

        steps[name] = partial(jax.jit(jax.value_and_grad(loss, has_aux=True)), (*tokens, *experts), chosen)
        (value, dropped), gradients = steps[name]()
        result = [value, dropped, *gradients[:2], gradients[-1]]
        for ours, theirs in zip(first := first or result, result, strict=True):
            np.testing.assert_allclose(theirs, ours, rtol=1e-3, atol=2e-3, err_msg=f"{name} computes something else")
    # The layer's nine matrix products on its padded rows, and nothing else.
    rows = put(normal(EXPERTS, int(FACTOR * TOKENS * TOP_K / EXPERTS), HIDDEN))
    product = jax.jit(lambda rows, gate: jax.shard_map(jnp.matmul, out_specs=P("expert"))(rows, gate))

    def products() -> None:
        for _ in range(9):
            product(rows, layers["grug"][1][0]).block_until_ready()

    steps["matrix products"] = products
    seconds: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(repeats):
        for name, step in steps.items():
            began = time.perf_counter()
            jax.block_until_ready(step())
            seconds[name].append(time.perf_counter() - began)
    print(json.dumps({name: statistics.median(each) for name, each in seconds.items()}))


if __name__ == "__main__":
    main(int(sys.argv[1]))
