"""The shapes and shardings that `init_state` would produce, found without running it where that is possible."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
from jax.extend.core import Jaxpr, Var
from jax.sharding import AbstractMesh, Mesh, NamedSharding, Sharding

from grug.checkpoint.arrays.leaves import FlatTree, Wanted, array_type, is_array, type_text
from grug.checkpoint.arrays.matching import shortened
from grug.errors import ConfigError
from grug.worker.leaks import trace_watched

LEAKS = "it keeps arrays outside the state's leaves, as in a closure, a static field, a cache or a global"


class Untraceable(Exception):
    """`init_state` needs the values of its arrays, or keeps some where they cannot be restored."""


def describe(init_state: Callable[[], Any], mesh: Mesh) -> FlatTree:
    """The abstract state: a shape and dtype for each array, and a sharding only if the code states one.

    Asking the compiler instead would be wrong for the likes of `zeros_like(weights)`: run eagerly that takes the
    weights' sharding, but under jit nothing ties it to them, and a whole optimizer would come back replicated.
    """
    try:
        like, leaks = trace_watched(lambda: _trace(init_state, mesh))
    except Exception as error:
        # Libraries answer a tracer with errors of every kind. One that has another cause comes again in a real call.
        first_line = str(error).strip().partition("\n")[0]
        raise Untraceable(f"tracing it raises {type(error).__name__}: {first_line}") from None
    if leaks:
        raise Untraceable(LEAKS)
    return like


def describe_values(state: Any) -> FlatTree:
    """The abstract state of a real one, or of one that is given as shapes."""
    flat = FlatTree.of(state)
    return FlatTree([(name, _describe_leaf(leaf)) for name, leaf in flat.leaves], flat.structure)


def describe_given(like: Any, mesh: Mesh) -> FlatTree:
    """The abstract state that the user has stated. `jax.eval_shape` may give shardings that name no devices."""
    flat = describe_values(like)
    leaves = [
        (name, replace(leaf, sharding=_on_devices(leaf.sharding, mesh)) if isinstance(leaf, Wanted) else leaf)
        for name, leaf in flat.leaves
    ]
    return FlatTree(leaves, flat.structure)


def require_alike(like: FlatTree, state: FlatTree) -> None:
    """A `like=` that is wrong would otherwise show only at the first restart."""
    given, made = ({name: type_text(*array_type(leaf)) for name, leaf in tree.arrays.items()} for tree in (like, state))
    problems = [
        f"{name}: {given.get(name, 'nothing')} in like, and {made.get(name, 'nothing')} from init_state"
        for name in {**made, **given}
        if given.get(name) != made.get(name)
    ]
    if problems:
        raise ConfigError("worker.restore_or_init(like=) must describe what init_state gives.", *shortened(problems))


def _trace(init_state: Callable[[], Any], mesh: Mesh) -> FlatTree:
    result: list[FlatTree] = []

    def traced() -> list[Any]:
        result.append(FlatTree.of(init_state()))
        return [leaf for _, leaf in result[0].leaves if isinstance(leaf, jax.core.Tracer)]

    program = jax.make_jaxpr(traced)()
    outputs = (
        Wanted(aval.shape, aval.dtype, _on_devices(sharding, mesh), _is_on_host(aval), aval.weak_type)
        for aval, sharding in zip(program.out_avals, _stated_shardings(program.jaxpr, []), strict=True)
    )
    flat = result.pop()
    leaves = [(name, next(outputs) if isinstance(x, jax.core.Tracer) else _describe_leaf(x)) for name, x in flat.leaves]
    return FlatTree(leaves, flat.structure)


def _describe_leaf(leaf: Any) -> Any:
    if isinstance(leaf, int | float | complex) or not is_array(leaf):
        return leaf
    is_stated = isinstance(leaf, jax.ShapeDtypeStruct) or (isinstance(leaf, jax.Array) and leaf.committed)
    sharding = leaf.sharding if is_stated else None
    return Wanted(leaf.shape, leaf.dtype, sharding, weak_type=getattr(leaf, "weak_type", False))


def _is_on_host(aval: Any) -> bool:
    return getattr(aval, "memory_space", None) == jax.memory.Space.Host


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
