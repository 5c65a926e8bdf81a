"""`grug.restore`."""

import operator
import os
import warnings
from typing import Any

from grug.checkpoint import manager
from grug.checkpoint.arrays.dotted import dotted, is_within, suggest_subtree
from grug.checkpoint.arrays.manifest import Damaged, Manifest, read_manifest
from grug.errors import ConfigError
from grug.reading import as_numpy
from grug.storage import Store


def restore(path: str | os.PathLike[str], like: Any = None, step: int | None = None, subtree: str | None = None) -> Any:
    """The state in a checkpoint, or only its `subtree`, such as `params` or `params.layers.0`.

    `path` is a checkpoint, or a run directory for the one of `step` or else the newest. It may be on s3:// or gs://.
    The result is nested dicts and lists of numpy arrays. Given `like`, a tree of arrays or `jax.ShapeDtypeStruct`, it
    has that tree's structure, shardings and floating types. Every process that those shardings span must then call it.
    """
    url, step = _checked(path, step, subtree)
    if type(like) is int and subtree is None:
        raise ConfigError(f"grug.restore: the second argument is like=, a tree. For a step, write step={like}.")
    directory, checkpoint = manager.open_checkpoint(url, step)
    if like is not None:
        # JAX takes a second to import, and a script that wants numpy may have no use for it.
        from grug.reading import onto_devices

        if (agreed := onto_devices.newest_seen(like, checkpoint.step)) != checkpoint.step:
            directory, checkpoint = manager.open_checkpoint(url, agreed)
    store, key = directory.store, checkpoint.key
    try:
        manifest = read_manifest(store, key)
        if subtree is not None:
            _require_subtree(store.path(key), manifest, subtree)
        if like is None:
            return as_numpy.read(store, key, manifest, subtree)
        tree, notice = onto_devices.read(store, key, manifest, like, subtree)
    except Damaged:
        _require_still_there(store, key)
        raise
    if notice is not None:
        warnings.warn(notice, stacklevel=2)
    return tree


def _checked(path: Any, step: Any, subtree: Any) -> tuple[str, int | None]:
    if not isinstance(path, str | os.PathLike):
        raise ConfigError(f"grug.restore: path is a {type(path).__name__}. Give a run directory or a checkpoint.")
    if not isinstance(subtree, str | None):
        raise ConfigError(f"grug.restore(subtree={subtree!r}): give one name, such as 'params' or 'params.layers.0'.")
    if step is not None and (isinstance(step, bool) or not hasattr(step, "__index__")):
        raise ConfigError(f"grug.restore(step={step!r}): give a whole number, or None for the newest checkpoint.")
    return os.fsdecode(path), None if step is None else operator.index(step)


def _require_subtree(place: str, manifest: Manifest, subtree: str) -> None:
    paths = [*(leaf.path for leaf in manifest.leaves), *(manifest.resume.others if manifest.resume else ())]
    names = list(map(dotted, paths))
    if not any(is_within(name, subtree) for name in names):
        raise ConfigError(f"{place} has nothing called {subtree!r}. {suggest_subtree(subtree, names)}")


def _require_still_there(store: Store, key: str) -> None:
    """A live run deletes its old checkpoints, which must not look like damage."""
    if not store.exists(f"{key}/_grug/commit.json"):
        raise ConfigError(
            f"{store.path(key)} was deleted while it was being read. Try again, and to be sure of a live run's "
            "checkpoint, first keep it with grug checkpoints --keep."
        ) from None
