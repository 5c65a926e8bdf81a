"""Reads a tokenizer's files, and keeps a copy of them with the run, so that it outlives the model that it came with."""

import contextlib
import hashlib
import json
import os
import posixpath
from collections.abc import Mapping

from grug.checkpoint.manager import split_path
from grug.config.env.passwords import mask_passwords
from grug.config.schema import LaunchConfig
from grug.config.sections.trainer import BYTE_TOKENIZER
from grug.errors import ConfigError, GrugError
from grug.pretrained.base import BESIDE_TOKENIZER, TOKENIZER
from grug.pretrained.folders import is_on_hub, is_on_web
from grug.rundir.directory import RunDirectory
from grug.storage import open_store
from grug.storage.retry import PATIENCE_SECONDS, Policy
from grug.train.sources import filesystem_of, reading

KEY = "trainer.data.tokenizer"

Files = dict[str, str]
"""The text of each, by its name."""


class TokenizerFiles:
    """Those of one run. `env` gives the credentials for its run directory and for the Hub."""

    def __init__(self, config: LaunchConfig, env: Mapping[str, str]) -> None:
        self._name, self._run, self._env = config.trainer.data.tokenizer, config.run, env
        self._seconds = config.faults.start_timeout
        self._key = f"tokenizers/{hashlib.sha256(mask_passwords(self._name).encode()).hexdigest()[:16]}.json"

    def current(self, *, whole: bool) -> Files:
        """What to train with: the file as it is now, or else the copy. A name on the Hub is looked up only once."""
        if self._name == BYTE_TOKENIZER:
            return {}
        if not is_path(self._name):
            return self._copy() or read_files(self._name, self._env, whole=whole)
        try:
            return read_files(self._name, self._env, whole=whole)
        except GrugError:
            if files := self._copy():
                return files
            raise

    def as_trained(self) -> Files:
        return self._copy() or read_files(self._name, self._env, whole=True)

    def keep(self, files: Files) -> None:
        store = open_store(str(self._run.dir), self._env).patient(self._seconds)
        if files and store.read(self._key) != (data := json.dumps(files).encode()):
            store.write(self._key, data)

    def _copy(self) -> Files | None:
        """This run's, or that of the run which it starts from."""
        if files := RunDirectory(open_store(str(self._run.dir), self._env)).read(self._key):
            return files
        if (source := self._run.init_from) and not (is_on_hub(source) or is_on_web(source)):
            with contextlib.suppress(GrugError):
                return RunDirectory(open_store(split_path(source)[0], self._env)).read(self._key)
        return None


def is_path(name: str) -> bool:
    if name.startswith("hf://"):
        return name.endswith(".json")
    is_plain = not (name.endswith(".json") or name.startswith(("/", ".", "~")) or "://" in name)
    return name != BYTE_TOKENIZER and (not is_plain or os.path.exists(name))


def read_files(name: str, env: Mapping[str, str], *, whole: bool) -> Files:
    """tokenizer.json and, if `whole`, what a model's folder has beside it for an export to pass on."""
    found = _from_path(name, whole) if is_path(name) else _from_hub(name, env, whole)
    return {file: data.decode(errors="replace") for file, data in found.items() if data is not None}


def _from_path(name: str, whole: bool) -> dict[str, bytes | None]:
    filesystem, path = filesystem_of(name, KEY)
    with reading(name, KEY):
        if not path.partition("?")[0].endswith(".json") and filesystem.isdir(path):
            name, path = f"{name.rstrip('/')}/{TOKENIZER}", f"{path}/{TOKENIZER}"
    with reading(name, KEY):
        found = {TOKENIZER: filesystem.cat_file(path)}
    folder, own = posixpath.split(path)
    for file in BESIDE_TOKENIZER if whole and own == TOKENIZER else ():
        # Training needs none of these, and a server may refuse a name that it lacks.
        with contextlib.suppress(GrugError), reading(name, KEY):
            found[file] = filesystem.cat_file(f"{folder}/{file}")
    return found


def _from_hub(name: str, env: Mapping[str, str], whole: bool) -> dict[str, bytes | None]:
    from grug.pretrained.hub import HubFolder

    try:
        folder = HubFolder(name, env, Policy(PATIENCE_SECONDS), first=TOKENIZER)
        found = {TOKENIZER: folder.read(TOKENIZER)}
    except ConfigError as error:
        raise ConfigError(f"{KEY}: {error}") from None
    for file in BESIDE_TOKENIZER if whole else ():
        with contextlib.suppress(ConfigError):
            found[file] = folder.read(file)
    return found
