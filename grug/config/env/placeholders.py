"""Placeholders such as `{grug.rank}`, in a command and in `env` values."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from grug.config.nearest import nearest
from grug.config.tree import as_text

NAMES = (
    *("rank", "world_size", "local_rank", "node_rank"),
    *("coordinator", "coordinator_host", "coordinator_port", "run_name", "run_dir"),
)
EXPORTED = {f"GRUG_{name.upper()}": name for name in NAMES}

_PLACEHOLDER = re.compile(r"\{grug\.([\w.-]+)\}")


def has_placeholder(text: str) -> bool:
    return _PLACEHOLDER.search(text) is not None


def expand(text: str, known: Mapping[str, str]) -> str:
    """One pass, so that what a placeholder stands for is never itself expanded."""
    return _PLACEHOLDER.sub(lambda match: known.get(match[1], match[0]), text)


def config_values(config: Mapping[str, Any], prefix: str = "config.") -> dict[str, str]:
    """Each `config.KEY` of a plain config: text as it is, and anything else as JSON."""
    known = {}
    for name, value in config.items():
        known[prefix + name] = as_text(value)
        if isinstance(value, dict):
            known |= config_values(value, f"{prefix}{name}.")
    return known


def placeholder_problems(text: str, config: Mapping[str, str]) -> Iterator[str]:
    """Reports a name that is close to a known placeholder. Any other text in braces is left as it is."""
    for name in _PLACEHOLDER.findall(text):
        if name in NAMES or name in config:
            continue
        if name.startswith("config."):
            match = nearest(name, config, 0)
        else:
            match = f"config.{name}" if f"config.{name}" in config else nearest(name, NAMES, 0.7)
        if match:
            yield f"has the unknown placeholder {{grug.{name}}}. Did you mean {{grug.{match}}}?"
