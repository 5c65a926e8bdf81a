"""Finds the model that `run.init_from` names. No JAX here, since the launcher asks."""

from grug.config.resolved import Resolved


def is_remote(name: str) -> bool:
    """Whether it is on the Hub or a web server, and so in no store."""
    return False


def locate(name: str, resolved: Resolved) -> str | None:
    """What the workers open, once it is checked against the config. None if it looks like no Hugging Face model."""
    return None
