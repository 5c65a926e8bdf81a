"""Reads a checkpoint as nested dicts and lists of numpy arrays. No JAX here."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from grug.checkpoint.arrays import interop
from grug.checkpoint.arrays.dotted import dotted, is_within, keys_of
from grug.checkpoint.arrays.grid import Box
from grug.checkpoint.arrays.loading import READ_THREADS, Loader, as_saved_kind, dtype_of
from grug.checkpoint.arrays.manifest import Leaf, Manifest
from grug.storage import Store

_EMPTY: dict[str, Callable[[], Any]] = {"Dict": dict, "List": list, "Tuple": list, "None": lambda: None}


class _Key(NamedTuple):
    label: str | int
    in_sequence: bool


# The keys that lead to a leaf, and what is there.
_Placed = tuple[Sequence[_Key], Any]


def read(store: Store, key: str, manifest: Manifest, subtree: str | None) -> Any:
    """A PRNG key comes as its data, an enum's member as its name, and a leaf that is not stored as None."""
    loader = Loader(store, key)
    entries = interop.read_entries(loader.check_file(interop.TREE, manifest.files[interop.TREE]), manifest)
    placed = list(_places(entries, manifest))
    if subtree is not None:
        placed = [(_below(subtree, keys), value) for keys, value in placed if is_within(_name(keys), subtree)]
    arrays = _read_arrays(loader, [value for _, value in placed if isinstance(value, Leaf)])
    return _nest([(keys, arrays[value.path] if isinstance(value, Leaf) else value) for keys, value in placed])


def _read_arrays(loader: Loader, leaves: list[Leaf]) -> dict[str, Any]:
    arrays = {leaf.path: np.empty(leaf.shape, dtype_of(leaf)) for leaf in leaves}
    pool = ThreadPoolExecutor(READ_THREADS, "grug-read")
    try:
        reads = [
            pool.submit(loader.read_chunk, leaf, chunk, {Box.whole(leaf.shape): arrays[leaf.path]}, shared=True)
            for leaf in leaves
            for chunk in Box.whole(leaf.shape).cells(leaf.chunk)
        ]
        for each in reads:
            each.result()
    finally:
        pool.shutdown(cancel_futures=True)
    return {leaf.path: as_saved_kind(leaf, arrays[leaf.path]) for leaf in leaves}


def _places(entries: list[interop.Entry], manifest: Manifest) -> Iterator[_Placed]:
    """Orbax's record has the empty nodes, and tells a list from a dict. The manifest has the keys as they were."""
    texts = {dotted(path): text for path, text in (manifest.resume.others if manifest.resume else {}).items()}
    labels = {
        entry.keys[: depth + 1]: label
        for entry in entries
        if isinstance(entry.value, Leaf) and len(exact := keys_of(entry.value.path)) == len(entry.keys)
        for depth, label in enumerate(exact)
    }
    for entry in entries:
        keys = [
            _Key(labels.get(entry.keys[: depth + 1], key), in_sequence)
            for depth, (key, in_sequence) in enumerate(zip(entry.keys, entry.in_sequence, strict=True))
        ]
        if isinstance(entry.value, Leaf):
            yield keys if keys_of(entry.value.path) else [], entry.value
        else:
            yield keys, texts.get(_name(keys), _EMPTY[entry.value]())


def _name(keys: Sequence[_Key]) -> str:
    return ".".join(str(key.label) for key in keys)


def _below(subtree: str, keys: Sequence[_Key]) -> Sequence[_Key]:
    depth = next(depth for depth in range(len(keys) + 1) if is_within(_name(keys[:depth]), subtree))
    # A key may have dots of its own, and the subtree end at one of them.
    rest = _name(keys[:depth])[len(subtree) + 1 :]
    return [_Key(rest, False), *keys[depth:]] if rest else keys[depth:]


def _nest(placed: list[_Placed]) -> Any:
    if len(placed) == 1 and not placed[0][0]:
        return placed[0][1]
    children: defaultdict[_Key, list[_Placed]] = defaultdict(list)
    for keys, value in placed:
        children[keys[0] if keys else _Key("", False)].append((keys[1:], value))
    nested = {key.label: _nest(each) for key, each in children.items()}
    return list(nested.values()) if children and all(key.in_sequence for key in children) else nested
