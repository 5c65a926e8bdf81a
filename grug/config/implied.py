"""The settings that follow from others, once the layers are merged."""

import os
from collections.abc import Mapping

from grug.config import hardware
from grug.config.parsing.reader import Reader
from grug.config.tree import DEFAULT, Leaf, Tree, leaves, merge, values
from grug.errors import ConfigError


def with_implied(tree: Tree, layers: list[Tree], secrets: Mapping[str, str], reader: Reader) -> Tree:
    """`layers` are those that `tree` was merged from, weakest first."""
    tree = merge(tree, {"run": {"dir": _run_dir(tree["run"])}, "mesh": _default_free_axes_as_one(tree["mesh"])})
    tree = merge(tree, {"cluster": _implied_by_profile(tree["cluster"])})
    return merge(tree, _implied_by_model(tree, layers, secrets, reader))


def _run_dir(run: Tree) -> Leaf:
    if run["dir"].value is None:
        return Leaf(f"runs/{run['name'].value}", run["dir"].origin)
    path = run["dir"].value.removeprefix("file://").removeprefix("local://")
    return Leaf(os.path.expanduser(path), run["dir"].origin)


def _implied_by_profile(cluster: Tree) -> Tree:
    """The cluster settings that the profile implies. Stored ones are recomputed, as an override may affect them."""
    implied = [name for name, leaf in cluster.items() if isinstance(leaf, Leaf) and leaf.origin.endswith(" profile")]
    unset = {name: Leaf(1 if name == "nodes" else None, DEFAULT) for name in implied}
    cluster = cluster | unset
    found = hardware.implied_settings(values(cluster), nodes_given=cluster["nodes"].origin != DEFAULT)
    return unset | {name: Leaf(value, f"{cluster['accelerator'].value} profile") for name, value in found.items()}


def _implied_by_model(tree: Tree, layers: list[Tree], secrets: Mapping[str, str], reader: Reader) -> Tree:
    """The settings that `trainer.model.from` gives. A stored config has them already, and needs no source."""
    sources = [leaf.value for layer in layers for key, leaf in leaves(layer) if key == "trainer.model.from"]
    if not sources or sources[-1] is None or tree["run"]["command"].value is not None:
        return {}
    # Imported here, because these bring storage with them, and most plans do without.
    from grug.config.env.clients import client_env
    from grug.config.model_from import settings_from_model

    env = client_env({**values(tree["env"]), **secrets}, on_node=False)
    try:
        return {"trainer": settings_from_model(tree["trainer"], layers, env)}
    except ConfigError as error:
        reader.problems += error.problems
        reader.invalid_sections.add("trainer")
        return {}


def _default_free_axes_as_one(mesh: Tree) -> Tree:
    """Only one axis can be -1. If the user chose one, an axis that is -1 by default becomes 1."""
    free = [axis for axis, leaf in mesh.items() if leaf.value == -1]
    chosen = any(mesh[axis].origin != DEFAULT for axis in free)
    return {axis: Leaf(1, DEFAULT) for axis in free if chosen and mesh[axis].origin == DEFAULT}
