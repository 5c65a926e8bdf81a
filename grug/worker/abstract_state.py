"""The shapes and shardings that `init_state` would produce, found without running it."""

from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import Jaxpr, Var
from jax.sharding import AbstractMesh, Mesh, NamedSharding, Sharding

from grug.checkpoint.arrays.reader import Wanted


def describe(init_state: Callable[[], Any], mesh: Mesh) -> Any:
    """The abstract state: a tree of shapes and dtypes. A leaf has a sharding only if the code states one.

    Asking the compiler instead would be wrong for the likes of `zeros_like(weights)`: run eagerly that takes the
    weights' sharding, but under jit nothing ties it to them, and a whole optimizer would come back replicated.
    """
    made_outside: list[Sharding | None] = []

    def traced() -> Any:
        state = init_state()
        made_outside.extend(map(_concrete_sharding, jax.tree.leaves(state)))
        return state

    program, shapes = jax.make_jaxpr(traced, return_shape=True)()
    leaves, structure = jax.tree.flatten(shapes)
    stated = _stated_shardings(program.jaxpr, [])
    in_host = [getattr(aval, "memory_space", None) == jax.memory.Space.Host for aval in program.out_avals]
    return jax.tree.unflatten(
        structure,
        [
            Wanted(leaf.shape, leaf.dtype, _on_devices(concrete or sharding, mesh), host)
            for leaf, concrete, sharding, host in zip(leaves, made_outside, stated, in_host, strict=True)
        ],
    )


def _concrete_sharding(leaf: Any) -> Sharding | None:
    concrete = isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer)
    return leaf.sharding if concrete and leaf.committed else None


def _stated_shardings(jaxpr: Jaxpr, of_inputs: list[Sharding | None]) -> list[Sharding | None]:
    known: dict[Var, Sharding | None] = dict(zip(jaxpr.invars, of_inputs, strict=True))

    def sharding_of(variable: Any) -> Sharding | None:
        stated = known.get(variable) if isinstance(variable, Var) else None
        # On a mesh with explicit axes, the sharding is part of the type.
        typed = getattr(variable.aval, "sharding", None)
        return stated or (typed if typed is not None and any(typed.spec) else None)

    for equation in jaxpr.eqns:
        params, found = equation.params, []
        match equation.primitive.name:
            case "device_put":
                found = params["devices"]
            case "sharding_constraint":
                found = [params["sharding"]]
            case "jit":
                inner = _stated_shardings(params["jaxpr"].jaxpr, list(map(sharding_of, equation.invars)))
                found = [
                    out if isinstance(out, Sharding) else within
                    for out, within in zip(params["out_shardings"], inner, strict=True)
                ]
        known |= {out: each for out, each in zip(equation.outvars, found, strict=False) if isinstance(each, Sharding)}
    return list(map(sharding_of, jaxpr.outvars))


def _on_devices(sharding: Sharding | None, mesh: Mesh) -> Sharding | None:
    if not (isinstance(sharding, NamedSharding) and isinstance(sharding.mesh, AbstractMesh)):
        return sharding
    if sharding.mesh.shape != mesh.shape:
        return None
    return sharding.update(mesh=Mesh(mesh.devices, mesh.axis_names, axis_types=sharding.mesh.axis_types))
