"""Settings as a tree of values with their origins, the merge of two layers, and helpers for plain values."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

# The origins of values that come from no file. Run directories store these strings.
DEFAULT = "default"
CONFIG_OBJECT = "config object"
SHELL = "shell"
COMMAND_LINE = "command line"

NOT_UNICODE = "holds bytes that are not UTF-8. Convert it to UTF-8"


@dataclass(frozen=True)
class Leaf:
    """One setting's value, and where it was given."""

    value: Any
    origin: str


class Entry(NamedTuple):
    """What one layer says about a `Deferred` setting, as a node that has not been read yet."""

    level: int
    node: Any


class Deferred(Leaf):
    """A setting that can be read only once every layer is known. Its value is their entries, weakest first."""


Tree = dict[str, Any]
"""Each value is a Leaf or a Tree. A list is one leaf, so a stronger layer replaces it whole."""


def merge(weaker: Any, stronger: Any) -> Any:
    if isinstance(weaker, Deferred) and isinstance(stronger, Deferred):
        return Deferred(weaker.value + stronger.value, stronger.origin)
    if not (isinstance(weaker, dict) and isinstance(stronger, dict)):
        return stronger
    return weaker | {name: merge(weaker.get(name), child) for name, child in stronger.items()}


def leaves(tree: Tree, prefix: str = "") -> Iterator[tuple[str, Leaf]]:
    """Each leaf, under its dotted key."""
    for name, child in tree.items():
        if isinstance(child, Leaf):
            yield prefix + name, child
        else:
            yield from leaves(child, f"{prefix}{name}.")


def values(tree: Any) -> Any:
    """The tree as plain data, without its origins."""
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


def is_unicode(text: str) -> bool:
    """Whether a config can hold this text. Python reads bytes that are not UTF-8 as lone surrogates."""
    return not re.search("[\ud800-\udfff]", text)
