"""Opens the corpora of a run, and builds those that the cache lacks. All ranks do that together.

Rank 0 alone lists the files and loads the tokenizer, and tells the others which folder of the cache each corpus has.
On a restart, that is all that they need.
"""

import hashlib
import json
import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import asdict, dataclass
from functools import cached_property, partial
from typing import Any

from grug.checkpoint.manager import split_path
from grug.config.schema import LaunchConfig
from grug.errors import ConfigError, GrugError, StorageError
from grug.huggingface.locating import is_remote
from grug.storage import Store, open_store
from grug.storage.retry import PATIENCE_SECONDS
from grug.train.data.building import Build, Encoder, say, share_out
from grug.train.data.cache import IN_RUN_DIR, CorpusFolder, users_cache
from grug.train.data.corpus import Corpus
from grug.train.data.gang import Gang
from grug.train.data.index import Indexer
from grug.train.data.sources import EVAL_KEY, PATHS_KEY, FileSet, Source, file_sets, find_sources
from grug.train.data.token_files import Ranges
from grug.train.data.tokenizer import Separator, Tokenizer, choose_separator, in_pieces, load_tokenizer
from grug.train.data.tokenizer_files import TokenizerFiles

# Raise this whenever the same files and tokenizer would give different tokens or parts.
CACHE_FORMAT = 2
_NOTE_USE_SECONDS = 3600

Record = dict[str, Any] | str
"""What a checkpoint keeps about the data. In older ones it is only the fingerprint of `trainer.data.paths`."""


@dataclass(frozen=True)
class Data:
    corpora: dict[str, Corpus]
    """By the setting that holds their paths."""
    text_bytes: dict[str, int | None]
    """The UTF-8 size of each. None if it has token files."""
    separator: Separator
    record: dict[str, Any]


def _warn_of_changes(saved: Record, record: dict[str, Any]) -> None:
    before = {PATHS_KEY: saved} if isinstance(saved, str) else saved["fingerprints"]
    for key, now in record["fingerprints"].items():
        if before.get(key, now) != now:
            effect = "The batches differ from an unbroken run's, and may repeat text."
            effect = "Its losses do not compare with the earlier ones." if key == EVAL_KEY else effect
            say(f"warning: {key}: the corpus has changed since the checkpoint, from {before[key]} to {now}. {effect}")


class DataOpener:
    """Making one finds missing files and a wrong tokenizer, and so fails before a restore, which may take minutes."""

    def __init__(self, config: LaunchConfig, gang: Gang) -> None:
        self._config, self._trainer, self._gang = config, config.trainer, gang
        self._sets = {each.key: each for each in file_sets(config.trainer)}
        # Half, so that an outage ends the attempt under its own name and not as a hang.
        self._patience = max(PATIENCE_SECONDS, config.faults.step_timeout / 2)
        self._ranges = Ranges(os.environ, self._patience)
        self._listed: dict[str, list[Source]] = {}
        self._folders: dict[str, CorpusFolder] = {}
        self._told: dict[str, Any] = {}
        if gang.rank == 0:
            self._listed = {key: find_sources(files) for key, files in self._sets.items()}
            _ = self._tokenizer

    @contextmanager
    def open(self, saved: Record | None = None) -> Iterator[Data]:
        """`saved` is from the checkpoint that the run goes on from."""
        data, closed, sequence = self._open(saved), threading.Event(), self._trainer.data.sequence
        for key, corpus in data.corpora.items():
            if corpus.tokens < (needed := 2 if key == EVAL_KEY else sequence + 1):
                raise ConfigError(
                    f"{key}: the corpus has {corpus.tokens} tokens, and trainer.data.sequence={sequence} "
                    f"needs at least {needed}. Add text, or shorten the sequence."
                )
        if saved and self._gang.rank == 0:
            _warn_of_changes(saved, data.record)

        def keep_noting_use() -> None:
            while not closed.wait(_NOTE_USE_SECONDS):
                self._note_use()

        threading.Thread(target=keep_noting_use, name="grug-token-cache", daemon=True).start()
        try:
            yield data
        finally:
            closed.set()

    def _open(self, saved: Record | None) -> Data:
        gang = self._gang
        [self._told] = gang.exchange("data/plan", self._plan(saved) if gang.rank == 0 else None)
        for key, told in self._told["corpora"].items():
            self._folders[key] = CorpusFolder(self._cache(told["cache"]).child(told["folder"]))
        self._note_use()
        indices = {key: index for key, folder in self._folders.items() if (index := folder.index()) is not None}
        missing = gang.exchange("data/missing", [key for key in self._folders if key not in indices])
        for number, key in enumerate(self._sets):
            if any(key in keys for keys in missing):
                indices[key] = self._build(self._sets[key], f"data/{number}")

        corpora = {key: self._indexer(key).corpus(indices[key]["segments"]) for key in self._folders}
        fingerprints = {key: indices[key]["fingerprint"] for key in self._folders}
        if not (self._trainer.data.paths or self._trainer.data.sources):
            corpora[PATHS_KEY] = _python_manual(self._encoder)
            fingerprints[PATHS_KEY] = corpora[PATHS_KEY].fingerprint(self._encoder.dtype)
        record = {
            "fingerprints": fingerprints,
            "separator": self._told["separator"],
            "tokenizer": self._told["tokenizer"],
        }
        text_bytes = {key: indices[key]["text_bytes"] for key in self._folders}
        return Data(corpora, text_bytes, Separator(**self._told["separator"]), record)

    def _note_use(self) -> None:
        """A cache on a disk may be each node's own."""
        for key, folder in self._folders.items():
            if (self._gang.local_rank if os.path.isabs(folder.store.url) else self._gang.rank) == 0:
                folder.note_use(self._sets[key].paths, self._trainer.data.tokenizer)

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        files = TokenizerFiles(self._config, os.environ, self._config.faults.start_timeout)
        if self._gang.rank:
            return load_tokenizer(self._trainer, files.as_trained())
        tokenizer = load_tokenizer(self._trainer, current := files.current())
        files.keep(current)
        return tokenizer

    @cached_property
    def _encoder(self) -> Encoder:
        return Encoder(self._tokenizer, Separator(**self._told["separator"]))

    def _plan(self, saved: Record | None) -> dict[str, Any]:
        tokenizer, data = self._tokenizer, self._trainer.data
        separator = choose_separator(self._trainer, tokenizer, self._kept_separator(saved))
        corpora = {}
        encoding = [CACHE_FORMAT, tokenizer.identity, separator.ids, separator.is_token, data.token_dtype]
        for key, sources in self._listed.items():
            folder = _digest([*encoding, self._sets[key].text_key, [(each.name, each.version) for each in sources]])
            corpora[key] = {"folder": folder, "cache": self._cache_that_has(folder), "sizes": _sizes_digest(sources)}
        trained = {source.name for key, sources in self._listed.items() if key != EVAL_KEY for source in sources}
        if seen := [source.name for source in self._listed.get(EVAL_KEY, ()) if source.name in trained]:
            say(f"warning: {EVAL_KEY} has {seen[0]}, which the run also trains on. Leave it out of one of them.")
        return {"separator": asdict(separator), "tokenizer": tokenizer.identity, "corpora": corpora}

    def _kept_separator(self, saved: Record | None) -> Separator | None:
        """A run goes on with the separator that it began with, whatever the tokenizer's files say by now."""
        if isinstance(saved, str):
            return self._tokenizer.separator_by_spelling()
        if saved and saved["tokenizer"] == self._tokenizer.identity:
            return Separator(**saved["separator"])
        return None

    def _cache_that_has(self, folder: str) -> str:
        """`own`, or `parent` for a corpus that the run which this one starts from has built."""
        parent = self._config.run.init_from
        if parent and not (is_remote(parent) or self._trainer.data.cache_dir):
            with suppress(GrugError):
                if CorpusFolder(self._cache("parent").child(folder)).has_index():
                    return "parent"
        return "own"

    def _cache(self, whose: str) -> Store:
        run, given = self._config.run, self._trainer.data.cache_dir
        if whose == "parent":
            return open_store(split_path(str(run.init_from))[0]).child(IN_RUN_DIR).patient(self._patience)
        if given or self._config.cluster.on_this_machine:
            return open_store(given or users_cache()).patient(self._patience)
        # The one place that every node is known to share.
        return open_store(str(run.dir)).child(IN_RUN_DIR).patient(self._patience)

    def _sources(self, key: str) -> list[Source]:
        if key not in self._listed:
            sources, rank = find_sources(self._sets[key]), self._gang.rank
            if _sizes_digest(sources) != self._told["corpora"][key]["sizes"]:
                raise ConfigError(f"{key}: rank {rank} finds other files than rank 0. Give every node the same.")
            self._listed[key] = sources
        return self._listed[key]

    def _build(self, files: FileSet, topic: str) -> dict[str, Any]:
        """First all ranks share the work. If the cache proves to be each node's own, that node's ranks do the rest."""
        gang, folder = self._gang, self._folders[files.key]
        build = Build(folder, self._sources(files.key), files.text_key)
        for turn, (member, members) in enumerate([(gang.rank, gang.size), (gang.local_rank, gang.ranks_per_node)]):
            with gang.working():
                is_needed, before = folder.index() is None, folder.contents()
            # The shares are the same on all ranks only if none has yet added a part.
            gang.wait(f"{topic}/{turn}/listed")
            unfinished = build.unfinished(before) if is_needed else {}
            with build.showing_progress(files.key, before) if unfinished and member == 0 else nullcontext():
                for job in share_out(unfinished, members)[member]:
                    build.run(job, self._encoder, before, gang.working)
                gang.wait(f"{topic}/{turn}/built")
            if is_needed and member == 0:
                with gang.working():
                    if not build.unfinished(contents := folder.contents()):
                        folder.finish(self._indexer(files.key).index(contents, self._encoder.dtype))
            gang.wait(f"{topic}/{turn}/finished")
        if (index := folder.index()) is None:
            raise StorageError(f"{folder.store.url} lost parts while it was built. A restart goes on with it.", True)
        return index

    def _indexer(self, key: str) -> Indexer:
        return Indexer(self._folders[key], partial(self._sources, key), self._ranges, self._trainer)


def _python_manual(encoder: Encoder) -> Corpus:
    """The language reference that `help()` shows: about half a megabyte of English in every Python."""
    try:
        from pydoc_data.topics import topics
    except ImportError:
        raise ConfigError("This Python lacks pydoc_data, the default corpus. Set trainer.data.paths.") from None
    ids = encoder.encode(in_pieces([text] for _, text in sorted(topics.items())))
    return Corpus([len(ids)], lambda _, first, count: ids[first : first + count])


def _sizes_digest(sources: Sequence[Source]) -> str:
    """Each node's copy of a file has a time of its own, and may have another path."""
    return _digest([(source.size, source.holds_tokens) for source in sources])


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:32]
