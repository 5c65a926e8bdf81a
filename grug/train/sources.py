"""Finds the files that `trainer.data.paths` names. The launcher uses this too, so it needs neither JAX nor numpy."""

import glob
import posixpath
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import fsspec

from grug.errors import ConfigError, GrugError, StorageError

# The metadata that changes with a file's content on local disks, S3, GCS and HTTP. Locally, `created` is the ctime.
VERSION_FIELDS = ("size", "mtime", "created", "ETag", "etag", "generation", "LastModified", "Last-Modified")


@dataclass(frozen=True)
class Source:
    """One file of the corpus. `version` changes whenever its content does."""

    filesystem: fsspec.AbstractFileSystem
    path: str
    version: str

    @property
    def name(self) -> str:
        return str(self.filesystem.unstrip_protocol(self.path)).removeprefix("file://")


def find_sources(patterns: Sequence[str]) -> list[Source]:
    """The files of each pattern in turn, sorted by name, so that every node sees the same order."""
    sources: list[Source] = []
    problems: list[str] = []
    for pattern in patterns:
        try:
            sources += _expand(pattern)
        except ConfigError as error:
            problems += error.problems
    if problems:
        raise ConfigError(*problems)
    return sources


def filesystem_of(url: str, key: str) -> tuple[fsspec.AbstractFileSystem, str]:
    """The filesystem and path of `url`, which is the value of the setting `key`."""
    try:
        filesystem, path = fsspec.core.url_to_fs(url)
    except ImportError as error:
        fix = "Run: pip install 'grug-launch[s3]'" if url.startswith("s3") else str(error)
        raise ConfigError(f"{key}: {url} needs a package that is not installed. {fix}") from None
    except (ValueError, OSError) as error:
        raise ConfigError(f"{key}: cannot open {url}: {error}. Give a local path or an fsspec URL.") from None
    return filesystem, path


@contextmanager
def reading(name: str, key: str = "trainer.data.paths") -> Iterator[None]:
    """Turns a failure of storage into an error that names the file."""
    try:
        yield
    except (GrugError, MemoryError):
        raise
    except FileNotFoundError:
        raise ConfigError(f"{key}: {name} does not exist. Check the path.") from None
    except (PermissionError, IsADirectoryError, NotADirectoryError) as error:
        raise ConfigError(f"{key}: cannot read {name}: {error}. Check the path and its permissions.") from None
    except Exception as error:  # Each storage client has exceptions of its own.
        raise StorageError(f"{key}: cannot read {name}: {error}. Check the connection and credentials.") from None


def _expand(pattern: str) -> list[Source]:
    if not pattern:
        raise ConfigError("trainer.data.paths holds an empty path. Remove it.")
    filesystem, path = filesystem_of(pattern, "trainer.data.paths")
    with reading(pattern):
        # A file whose own name has brackets is that file, and not a pattern.
        if glob.has_magic(path) and not filesystem.exists(path):
            matches = filesystem.glob(path, detail=True)
        else:
            matches = {path: filesystem.info(path)}
        files: dict[str, dict[str, Any]] = {}
        for name, info in matches.items():
            if info["type"] == "directory":
                inside = filesystem.find(name, detail=True)
                files |= {file: about for file, about in inside.items() if not _hidden(file, name)}
            else:
                files[name] = info
        sources = [Source(filesystem, name, _version(filesystem, name, files[name])) for name in sorted(files)]
    if not sources:
        raise ConfigError(f"trainer.data.paths: {pattern} matches no file. Check the path.")
    return sources


def _hidden(file: str, folder: str) -> bool:
    return any(part.startswith(".") for part in posixpath.relpath(file, folder).split("/"))


def _version(filesystem: fsspec.AbstractFileSystem, name: str, info: dict[str, Any]) -> str:
    # A folder's listing may describe a link rather than the file that it points to.
    if info.get("islink"):
        info = filesystem.info(name)
    return str([info.get(field) for field in VERSION_FIELDS])
