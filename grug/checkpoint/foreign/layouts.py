"""Tells from its files who wrote a folder. No JAX here, since the launcher asks."""

from grug.storage import Store


def locate(store: Store) -> tuple[str, str] | None:
    """The format and the URL of the checkpoint that a folder is or holds, or None if it looks like none."""
    return None
