"""Objects that a state holds in several places, such as the tied weights of a Flax NNX module.

Flattening a pytree forgets them, so a restored tree would have copies that then train apart.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import jax

from grug.checkpoint.arrays.manifest import Aliases
from grug.checkpoint.arrays.names import KeyPath, exact_name


def find_aliases(tree: Any) -> Aliases:
    """For each mutable object that the tree holds more than once, its places."""
    places: defaultdict[int, list[KeyPath]] = defaultdict(list)
    # Flattening may make nodes on the way, and one that is freed would pass its id on.
    alive = []

    def visit(path: KeyPath, node: Any) -> bool:
        if not _has_identity(node):
            return False
        alive.append(node)
        places[id(node)].append(path)
        return len(places[id(node)]) > 1

    jax.tree_util.tree_flatten_with_path(tree, is_leaf=visit, is_leaf_takes_path=True)
    return tuple(tuple(map(exact_name, paths)) for paths in places.values() if len(paths) > 1)


def tie(tree: Any, aliases: Aliases) -> Any:
    """The tree with one object at all the places of each group."""
    groups = {name: number for number, names in enumerate(aliases) for name in names}
    made: dict[int, Any] = {}

    def rebuild(node: Any, path: KeyPath) -> Any:
        if not _is_node(node):
            return node
        group = groups.get(exact_name(path))
        if group in made:
            return made[group]
        children, structure = children_of(node)
        node = structure.unflatten([rebuild(child, (*path, *key)) for key, child in children])
        if group is not None:
            made[group] = node
        return node

    return rebuild(tree, ()) if groups else tree


def children_of(node: Any) -> tuple[Sequence[tuple[KeyPath, Any]], Any]:
    """One level of a tree: each child with its key, and the structure that holds them."""
    return jax.tree_util.tree_flatten_with_path(node, is_leaf=lambda path, _: bool(path), is_leaf_takes_path=True)


def _is_node(node: Any) -> bool:
    return not jax.tree_util.all_leaves([node])


def _has_identity(node: Any) -> bool:
    """JAX code treats plain containers and frozen dataclasses as values, so copies of those behave the same."""
    if node is None or isinstance(node, dict | list | tuple) or not _is_node(node):
        return False
    return not getattr(getattr(node, "__dataclass_params__", None), "frozen", False)
