"""The token cache: a folder for each tokenized corpus, on a disk, S3 or GCS.

    FILE-PART-TOKENS-BYTES-PROGRESS.tokens    the ids of one part of one file; PROGRESS is in thousandths of the file
    FILE-PARTS.end                            says how many parts that file has
    index.json                                written last; the parts in order, and the layout of each token file
    used.json                                 what the corpus is, and when a run last read it

Each object appears whole, and its content follows from its name. So any number of ranks and runs can build a corpus
together with no lock, and a build goes on from whatever is there.
"""

import contextlib
import json
import os
import re
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from grug.config.env.passwords import mask_passwords
from grug.errors import ConfigError, StorageError
from grug.storage import Store

IN_RUN_DIR = "tokens"
_INDEX, _USED = "index.json", "used.json"
_PART = re.compile(r"(\d+)-(\d+)-(\d+)-(\d+)-(\d+)\.tokens")
_END = re.compile(r"(\d+)-(\d+)\.end")
_FOLDER = re.compile("[0-9a-f]{32}")
# Format 1 of the cache was one file for each corpus.
_FLAT_FILE = re.compile(r"[0-9a-f]{32}\.(tokens|partial|lock)")


def users_cache() -> str:
    return os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "grug", "tokens")


class Part(NamedTuple):
    file: int
    number: int
    tokens: int
    text_bytes: int
    progress: int

    @property
    def name(self) -> str:
        return "{}-{}-{}-{}-{}.tokens".format(*self)


@dataclass
class Contents:
    """What has been built so far, by the number of each file."""

    parts: dict[int, dict[int, Part]] = field(default_factory=dict)
    lengths: dict[int, int] = field(default_factory=dict)

    def is_whole(self, file: int) -> bool:
        return len(self.parts.get(file, ())) == self.lengths.get(file)

    def in_order(self, file: int) -> list[Part]:
        return sorted(self.parts.get(file, {}).values())


class CorpusFolder:
    """One corpus in the cache."""

    def __init__(self, store: Store) -> None:
        self.store = store

    def contents(self) -> Contents:
        found = Contents()
        for name in self.store.list(""):
            if match := _PART.fullmatch(name):
                part = Part(*map(int, match.groups()))
                found.parts.setdefault(part.file, {})[part.number] = part
            elif match := _END.fullmatch(name):
                found.lengths[int(match[1])] = int(match[2])
        return found

    def add(self, part: Part, ids: bytes) -> None:
        self._write(part.name, ids)

    def end_file(self, file: int, parts: int) -> None:
        self._write(f"{file}-{parts}.end", b"")

    def index(self) -> dict[str, Any] | None:
        return self._json(_INDEX)

    def has_index(self) -> bool:
        return self.store.exists(_INDEX)

    def finish(self, index: dict[str, Any]) -> None:
        self._write(_INDEX, json.dumps(index).encode())

    def read(self, name: str, start: int, end: int) -> bytes:
        """A part that is gone or cut short ends this attempt, and the next one makes it again."""
        if len(data := self.store.read_range(name, start, end) or b"") == end - start:
            return data
        self.store.delete(_INDEX)
        self.store.delete(name)
        raise StorageError(f"{self.store.path(name)} is gone or cut short. A restart tokenizes it again.", passing=True)

    def note_use(self, paths: Sequence[str], tokenizer: str) -> None:
        """A cache that is read-only is still good to train from."""
        about = mask_passwords({"paths": list(paths), "tokenizer": tokenizer, "used": time.time()})
        with contextlib.suppress(StorageError):
            self.store.write(_USED, json.dumps(about).encode())

    def about(self) -> dict[str, Any] | None:
        return self._json(_USED)

    def _json(self, name: str) -> dict[str, Any] | None:
        """One that is damaged is made again, as a missing one is."""
        try:
            return dict(json.loads(self.store.read(name) or b""))
        except (ValueError, TypeError):
            return None

    def _write(self, name: str, data: bytes) -> None:
        try:
            self.store.write(name, data)
        except StorageError as error:
            if error.passing:
                raise
            cause = str(error).replace("run.dir", "trainer.data.cache_dir")
            raise ConfigError(f"trainer.data.cache_dir: cannot write tokens. {cause}") from None


def cached_corpora(cache: Store) -> Iterator[dict[str, Any]]:
    """What `grug tokens` lists. Anything else in the folder is not grug's, and is left out."""
    files, folders = cache.entries("")
    for name in filter(_FOLDER.fullmatch, folders):
        folder = CorpusFolder(cache.child(name))
        if about := folder.about():
            index = folder.index()
            parts = () if index else folder.contents().parts.values()
            tokens = index["tokens"] if index else sum(part.tokens for each in parts for part in each.values())
            yield {"name": name, **about, "tokens": tokens, "finished": index is not None}
    for name in filter(_FLAT_FILE.fullmatch, files if os.path.isabs(cache.url) else ()):
        stat = os.stat(cache.path(name))
        unknown: dict[str, Any] = {"paths": [], "tokenizer": None, "tokens": None, "finished": name.endswith(".tokens")}
        yield {"name": name, "used": max(stat.st_atime, stat.st_mtime), **unknown}


def remove_corpus(cache: Store, name: str) -> None:
    """The index goes first, so that a removal that is interrupted leaves what a build can go on from."""
    if _FOLDER.fullmatch(name):
        cache.delete(f"{name}/{_INDEX}")
    cache.delete(name)
