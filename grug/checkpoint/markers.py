"""Finds the files that `watch.checkpoints` names, and tells storage that is away from files that are gone."""

import fnmatch
import glob
import itertools
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import cast

from grug.errors import ConfigError, StorageError
from grug.storage import open_store
from grug.storage.objects import ObjectStore

_WILDCARD = re.compile(r"(\*\*/?|\*|\?|\[[^]]+\])")
_ESCAPED = re.compile(r"\[([*?[])\]")
_ABSENT = (FileNotFoundError, NotADirectoryError)
_OWN_SCHEMES = {"s3": "s3", "s3a": "s3", "gs": "gs", "gcs": "gs"}
_REQUESTS_AT_ONCE = 16


class MarkerGlob:
    """A pattern of paths or URLs. `env` has the credentials for S3 and GCS."""

    def __init__(self, pattern: str, env: Mapping[str, str]) -> None:
        scheme, _, path = pattern.rpartition("://")
        self.is_remote = scheme not in ("", "file")
        self._scheme = scheme
        self._path = path if self.is_remote else os.path.abspath(os.path.expanduser(path))
        self._env = env
        self._seen: list[str] = []
        self._device: int | None = None

    def find(self) -> dict[int, str]:
        """Each marker's path by its step. Raises StorageError unless storage has answered in full."""
        look = self._in_bucket if self._scheme in _OWN_SCHEMES else self._by_fsspec if self.is_remote else self._on_disk
        prefix = f"{self._scheme}://" if self.is_remote else ""
        return {step: prefix + path for path in sorted(look()) if (step := step_of(self._path, path)) is not None}

    def _on_disk(self) -> list[str]:
        """`glob` takes every error for absence, so the folder and each marker that it has lost are asked again."""
        fixed = itertools.takewhile(lambda part: not glob.has_magic(_ESCAPED.sub("", part)), Path(self._path).parts)
        folder = Path(*(_ESCAPED.sub(r"\1", part) for part in fixed))
        try:
            device = _filesystem_of(folder)
            found = glob.glob(self._path, recursive=True)
            for path in set(self._seen).difference(found):
                with suppress(*_ABSENT):
                    os.lstat(path)
                    found.append(path)
            steady = _filesystem_of(folder) == device
        except OSError as error:
            message = f"Cannot read {error.filename}: {error.strerror}. Check its mount and its permissions."
            raise StorageError(message, passing=not isinstance(error, PermissionError)) from None
        if not steady or (self._seen and not found and device != self._device):
            raise StorageError(f"The filesystem that held {folder} is gone. Mount it again.", passing=True)
        self._seen, self._device = found, device
        return found

    @cached_property
    def _bucket(self) -> ObjectStore:
        try:
            url = f"{_OWN_SCHEMES[self._scheme]}://{self._path.partition('/')[0]}"
            return cast(ObjectStore, open_store(url, self._env))
        except ConfigError as error:
            raise StorageError(str(error)) from None

    def _in_bucket(self) -> list[str]:
        """Goes down one level at a time, because a checkpoint may have far more objects than its parent folder."""
        name, *parts = (part for part in self._path.split("/") if part)
        keys, pool = [""], ThreadPoolExecutor(_REQUESTS_AT_ONCE, "grug-watcher")
        try:
            for index, part in enumerate(parts):
                below = pool.map(partial(_matches_below, self._bucket, parts[index:]), keys)
                keys = [key for matches in below for key in matches]
                if "**" in part:
                    break
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
        return [f"{name}/{key.removesuffix('/')}" for key in keys]

    def _by_fsspec(self) -> list[str]:
        import fsspec

        try:
            return list(fsspec.filesystem(self._scheme, use_listings_cache=False).glob(self._path))
        except Exception as error:  # Each filesystem has errors of its own.
            lasting = isinstance(error, ImportError | ValueError | TypeError | PermissionError)
            raise StorageError(f"Cannot list {self._scheme}://{self._path}: {error}", passing=not lasting) from None


def _filesystem_of(folder: Path) -> int:
    """The device that a folder is on, or would be. Raises OSError if the folder is there and cannot be listed."""
    with suppress(*_ABSENT):
        os.listdir(folder)
    for path in (folder, *folder.parents):
        with suppress(*_ABSENT):
            return path.stat().st_dev
    raise AssertionError("the root is always there")


def _matches_below(store: ObjectStore, parts: Sequence[str], folder: str) -> list[str]:
    """The keys in a folder that match the first of the pattern's remaining parts, or all of them if that has `**`."""
    part = parts[0]
    names: Iterable[str]
    if "**" in part:
        deep = _regex("/".join(parts))
        names = filter(deep.fullmatch, {name for key in store.walk(folder) for name in _with_parents(key)})
    elif glob.has_magic(part):
        names = (name for name in store.list(folder) if fnmatch.fnmatchcase(name, part))
    else:
        names = [part]
    # No store has a key with such a part.
    keys = [f"{folder}{name}/" for name in names if name not in (".", "..")]
    is_unchecked = len(parts) == 1 and not glob.has_magic(part)
    return [key for key in keys if not is_unchecked or store.exists(key.removesuffix("/"))]


def _with_parents(key: str) -> Iterator[str]:
    return itertools.accumulate(key.rstrip("/").split("/"), "{}/{}".format)


def step_of(pattern: str, path: str) -> int | None:
    """The last number in what the wildcards matched, so that one in the run's name is not taken for it."""
    if (match := _regex(pattern).fullmatch(path)) is None:
        return None
    wild = {at for group in range(1, len(match.groups()) + 1) for at in range(*match.span(group))}
    numbers = re.findall(r"[0-9]{1,18}", "".join(char if at in wild else " " for at, char in enumerate(path)))
    return int(numbers[-1]) if numbers else None


def _regex(pattern: str) -> re.Pattern[str]:
    parts = _WILDCARD.split(pattern)
    return re.compile("".join(_as_group(part) if index % 2 else re.escape(part) for index, part in enumerate(parts)))


def _as_group(wildcard: str) -> str:
    if wildcard.startswith("**"):
        return "((?:.*/)?)" if wildcard.endswith("/") else "(.*)"
    if wildcard.startswith("["):
        return f"((?={fnmatch.translate(wildcard + '*')})[^/])"
    return "([^/]*)" if wildcard == "*" else "([^/])"
