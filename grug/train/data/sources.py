"""Finds the files that a setting such as `trainer.data.paths` names."""

import glob
import os
import posixpath
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import fsspec

from grug.config.sections.trainer import TrainerConfig
from grug.errors import ConfigError, GrugError, NotHere, StorageError

PATHS_KEY = "trainer.data.paths"
EVAL_KEY = "trainer.eval.paths"
# The options of each storage client that a config's `env` can give it in the launcher, which lacks those variables.
_CLIENT_OPTIONS = {
    "s3": {
        "key": "AWS_ACCESS_KEY_ID",
        "secret": "AWS_SECRET_ACCESS_KEY",
        "token": "AWS_SESSION_TOKEN",
        "profile": "AWS_PROFILE",
        "endpoint_url": "AWS_ENDPOINT_URL",
    },
    "gs": {"token": "GOOGLE_APPLICATION_CREDENTIALS", "endpoint_url": "STORAGE_EMULATOR_HOST"},
}
# The metadata that changes with a file's content on local disks, S3, GCS and HTTP. Locally, `created` is the ctime.
VERSION_FIELDS = ("size", "mtime", "created", "ETag", "etag", "generation", "LastModified", "Last-Modified")


class Absent(NotHere):
    """A path names no file."""


@dataclass(frozen=True)
class FileSet:
    """The files of one corpus, as the config gives them."""

    key: str
    """The setting that holds `paths`."""
    paths: Sequence[str]
    text_key: str


@dataclass(frozen=True)
class Source:
    """One file of a corpus. `version` changes whenever its content does."""

    filesystem: fsspec.AbstractFileSystem
    path: str
    size: int
    version: str
    key: str
    """The setting that names it."""

    @cached_property
    def name(self) -> str:
        return str(self.filesystem.unstrip_protocol(self.path)).removeprefix("file://")

    @property
    def holds_tokens(self) -> bool:
        return self.path.lower().endswith((".npy", ".bin"))


def source_key(name: str) -> str:
    return f"trainer.data.sources.{name}.paths"


def file_sets(trainer: TrainerConfig) -> list[FileSet]:
    """Those that the run reads: for training, and then for validation."""
    data = trainer.data
    used = sorted({name for weights in data.stages().values() for name in weights})
    sets = [FileSet(PATHS_KEY, data.paths, data.text_key)]
    sets += [FileSet(source_key(n), data.sources[n].paths, data.sources[n].text_key or data.text_key) for n in used]
    return [each for each in [*sets, FileSet(EVAL_KEY, trainer.eval.paths, data.text_key)] if each.paths]


def find_sources(files: FileSet) -> list[Source]:
    """The files of each pattern in turn, sorted by name, so that every node sees the same order."""
    sources: list[Source] = []
    problems: list[str] = []
    for pattern in files.paths:
        try:
            sources += expand(pattern, files.key, os.environ)
        except ConfigError as error:
            problems += error.problems
    if problems:
        raise ConfigError(*problems)
    return sources


def filesystem_of(url: str, key: str, env: Mapping[str, str]) -> tuple[fsspec.AbstractFileSystem, str]:
    """The filesystem and path of `url`, which is the value of the setting `key`."""
    scheme = url.partition("://")[0]
    variables = _CLIENT_OPTIONS.get(scheme, {}) if "://" in url else {}
    is_own = all(env.get(name) == os.environ.get(name) for name in variables.values())
    options = {} if is_own else {option: env[name] for option, name in variables.items() if env.get(name)}
    try:
        filesystem, path = fsspec.core.url_to_fs(url, **options)
    except ImportError as error:
        extra = {"s3": "s3", "gs": "gcs"}.get(scheme)
        fix = f"Run: pip install 'grug-launch[{extra}]'" if extra else str(error)
        raise NotHere(f"{key}: {url} needs a package that is not installed. {fix}") from None
    except (ValueError, OSError) as error:
        raise ConfigError(f"{key}: cannot open {url}: {error}. Give a local path or an fsspec URL.") from None
    return filesystem, path


@contextmanager
def reading(name: str, key: str) -> Iterator[None]:
    """Turns a failure of storage into an error that names the file."""
    try:
        yield
    except (GrugError, MemoryError):
        raise
    except FileNotFoundError:
        raise Absent(f"{key}: {name} does not exist. Check the path.") from None
    except (PermissionError, IsADirectoryError, NotADirectoryError) as error:
        raise NotHere(f"{key}: cannot read {name}: {error}. Check the path and its permissions.") from None
    except Exception as error:  # Each storage client has exceptions of its own.
        raise StorageError(f"{key}: cannot read {name}: {error}. Check the connection and credentials.") from None


def expand(pattern: str, key: str, env: Mapping[str, str]) -> list[Source]:
    if not pattern:
        raise ConfigError(f"{key} holds an empty path. Remove it.")
    filesystem, path = filesystem_of(pattern, key, env)
    with reading(pattern, key):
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
        # Megatron's index describes the token file beside it.
        names = sorted(name for name in files if not (name.endswith(".idx") and f"{name[:-4]}.bin" in files))
        sources = [_source(filesystem, name, files[name], key) for name in names]
    if not sources:
        raise Absent(f"{key}: {pattern} matches no file. Check the path.")
    return sources


def _hidden(file: str, folder: str) -> bool:
    return any(part.startswith(".") for part in posixpath.relpath(file, folder).split("/"))


def _source(filesystem: fsspec.AbstractFileSystem, name: str, info: dict[str, Any], key: str) -> Source:
    # A folder's listing may describe a link rather than the file that it points to.
    if info.get("islink"):
        info = filesystem.info(name)
    return Source(filesystem, name, info.get("size") or 0, str([info.get(field) for field in VERSION_FIELDS]), key)
