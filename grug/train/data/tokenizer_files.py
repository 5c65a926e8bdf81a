"""Reads a tokenizer's files, and keeps a copy of them with the run, so that it outlives the model that it came with."""

import contextlib
import hashlib
import json
import os
import posixpath
import re
from collections.abc import Callable, Mapping, Sequence

from grug.checkpoint.manager import split_path
from grug.config.env.passwords import mask_passwords
from grug.config.schema import LaunchConfig
from grug.config.sections.data import BYTE_TOKENIZER
from grug.errors import ConfigError, GrugError, StorageError
from grug.huggingface.locating import is_remote
from grug.pretrained.base import BESIDE_TOKENIZER, TOKENIZER
from grug.pretrained.folders import open_folder
from grug.rundir.directory import RunDirectory
from grug.storage import Store, open_store
from grug.storage.retry import PATIENCE_SECONDS, Policy
from grug.train.data.sources import filesystem_of, reading
from grug.train.data.tokenizer import KEY, Files

# These are read as their model is, with the config's credentials and the site's proxies, which fsspec would not use.
_IN_FOLDER = re.compile(r"(?P<folder>(s3|https?)://[^?]+)/tokenizer\.json(?P<query>\?.*)?")


class TokenizerFiles:
    """Those of one run. `env` gives credentials, and an outage of the run directory is waited out for `seconds`."""

    def __init__(self, config: LaunchConfig, env: Mapping[str, str], seconds: float = PATIENCE_SECONDS) -> None:
        self._name, self._run, self._env = config.trainer.data.tokenizer, config.run, env
        self._seconds = seconds
        self._key = f"tokenizers/{hashlib.sha256(mask_passwords(self._name).encode()).hexdigest()[:16]}.json"

    def current(self) -> Files:
        """What to train with: the file as it is now, or else the copy. A name on the Hub is looked up only once."""
        if not is_path(self._name):
            return self.as_trained()
        try:
            return read_files(self._name, self._env)
        except GrugError:
            if files := self._copy():
                return files
            raise

    def as_trained(self) -> Files:
        return {} if self._name == BYTE_TOKENIZER else self._copy() or read_files(self._name, self._env)

    def keep(self, files: Files) -> None:
        store = self._own_store()
        if files and store.read(self._key) != (data := json.dumps(files).encode()):
            store.write(self._key, data)

    def _own_store(self) -> Store:
        return open_store(str(self._run.dir), self._env).patient(self._seconds)

    def _copy(self) -> Files | None:
        """This run's, or that of the run which it starts from."""
        if files := RunDirectory(self._own_store()).read(self._key):
            return files
        if (source := self._run.init_from) and not is_remote(source):
            with contextlib.suppress(GrugError):
                return RunDirectory(open_store(split_path(source)[0], self._env)).read(self._key)
        return None


def is_path(name: str) -> bool:
    if name.startswith("hf://"):
        return name.endswith(".json")
    is_plain = not (name.endswith(".json") or name.startswith(("/", ".", "~")) or "://" in name)
    return name != BYTE_TOKENIZER and (not is_plain or os.path.exists(name))


def read_files(name: str, env: Mapping[str, str]) -> Files:
    """tokenizer.json, and what a model's folder has beside it. That names the end token, and an export passes it on."""
    found = _by_fsspec(name, env) if is_path(name) and not _IN_FOLDER.fullmatch(name) else _from_folder(name, env)
    return {file: data.decode("utf-8-sig", errors="replace") for file, data in found.items() if data is not None}


def _by_fsspec(name: str, env: Mapping[str, str]) -> dict[str, bytes | None]:
    filesystem, path = filesystem_of(name, KEY, env)
    with reading(name, KEY):
        if filesystem.isdir(path):
            name, path = f"{name.rstrip('/')}/{TOKENIZER}", f"{path}/{TOKENIZER}"

    def read(path: str) -> bytes:
        with reading(name, KEY):
            return bytes(filesystem.cat_file(path))

    folder, own = posixpath.split(path)
    return {TOKENIZER: read(path)} | _optional(
        lambda file: read(f"{folder}/{file}"), BESIDE_TOKENIZER if own == TOKENIZER else ()
    )


def _from_folder(name: str, env: Mapping[str, str]) -> dict[str, bytes | None]:
    try:
        if parts := _IN_FOLDER.fullmatch(name):
            folder = open_folder(parts["folder"] + (parts["query"] or ""), env)
        else:
            from grug.pretrained.hub import HubFolder

            folder = HubFolder(name, env, Policy(PATIENCE_SECONDS), first=TOKENIZER)
        if (definition := folder.read(TOKENIZER)) is None:
            raise ConfigError(f"{name} does not exist. Check the path.")
    except ConfigError as error:
        raise ConfigError(f"{KEY}: {error}") from None
    return {TOKENIZER: definition} | _optional(folder.read, BESIDE_TOKENIZER)


def _optional(read: Callable[[str], bytes | None], files: Sequence[str]) -> dict[str, bytes | None]:
    """A server may refuse a name that it lacks. An outage must not pass for that: it could change the end token."""
    found = {}
    for file in files:
        try:
            found[file] = read(file)
        except GrugError as error:
            if isinstance(error, StorageError) and error.passing:
                raise
    return found
