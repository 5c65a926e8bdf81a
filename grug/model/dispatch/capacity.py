"""One exchange of a fixed size. Choices beyond an expert's capacity are dropped."""

import jax
import jax.numpy as jnp
from jax import Array

from grug.model.blocks import Weights, swiglu
from grug.model.dispatch.exchange import all_to_all, exchange, line_up, slots_per_expert
from grug.model.dispatch.packing import packed_swiglu, tile_rows
from grug.model.routing import Routes


def dispatch(x: Array, routes: Routes, weights: Weights, capacity_factor: float) -> tuple[Array, Array]:
    slots = slots_per_expert(routes, capacity_factor)
    served = jnp.minimum(routes.counts, slots)

    def experts(rows: Array) -> Array:
        if _is_on_cpu() and (tile := tile_rows(rows.shape[1], capacity_factor)):
            return packed_swiglu(rows, all_to_all(served[:, None], split=0, join=1), weights, tile)
        return swiglu(rows, *weights)

    return exchange(x, routes, line_up(routes), experts, 0, slots), jnp.sum(routes.counts - served)


def _is_on_cpu() -> bool:
    """Packing is used only on CPU, because its gain has been measured nowhere else."""
    return getattr(jax.sharding.get_abstract_mesh().abstract_device, "device_kind", None) == "cpu"
