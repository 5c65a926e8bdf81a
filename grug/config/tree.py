"""Checked settings with their origins, and how a stronger layer goes over a weaker one."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

DEFAULT = "default"
CONFIG_OBJECT = "config object"
SHELL = "shell"
COMMAND_LINE = "command line"


@dataclass(frozen=True)
class Leaf:
    value: Any
    origin: str


Tree = dict[str, Any]
"""Each value is a Leaf or a Tree. A list is one leaf, so a stronger layer replaces it whole."""


def merge(weaker: Any, stronger: Any) -> Any:
    if not (isinstance(weaker, dict) and isinstance(stronger, dict)):
        return stronger
    return weaker | {name: merge(weaker.get(name), child) for name, child in stronger.items()}


def leaves(tree: Tree, prefix: str = "") -> Iterator[tuple[str, Leaf]]:
    for name, child in tree.items():
        if isinstance(child, Leaf):
            yield prefix + name, child
        else:
            yield from leaves(child, f"{prefix}{name}.")


def values(tree: Any) -> Any:
    return tree.value if isinstance(tree, Leaf) else {name: values(child) for name, child in tree.items()}


def flatten(plain: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each value of a plain config, under its dotted key."""
    for name, value in plain.items():
        if isinstance(value, dict):
            yield from flatten(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def as_text(value: Any) -> str:
    """Text as it is, and any other plain value as JSON."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
