"""The corpus as one long run of token ids in a file, which is built once on each node and read by offset."""

import fcntl
import hashlib
import json
import os
import sys
import tempfile
import zlib
from array import array
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import numpy as np

from grug.config.sections.trainer import DataConfig
from grug.errors import ConfigError
from grug.train.documents import read_documents
from grug.train.sources import Source, find_sources
from grug.train.tokenizer import Tokenizer, load_tokenizer
from grug.train.tokenizer_files import Files

# Raise this whenever the same files and tokenizer would give different tokens.
CACHE_FORMAT = 1
# Do not change these. Checkpoints store the fingerprint, so every resumed run would warn that its corpus has changed.
_SAMPLES, _SAMPLE_BYTES = 128, 1 << 16


class Corpus:
    """Reads token ids from the token file by offset.

    It uses `pread`, because the pages of a memory map would count as the worker's memory, and grow with the corpus.
    """

    def __init__(self, file: IO[bytes], typecode: str) -> None:
        self._file, self._typecode, self._width = file, typecode, array(typecode).itemsize
        self.tokens = os.fstat(file.fileno()).st_size // self._width

    def fingerprint(self) -> str:
        """The size, and a checksum of evenly spaced samples. Reading the whole corpus could take hours."""
        size, crc = self.tokens * self._width, 0
        for start in range(0, size, max(size // _SAMPLES, _SAMPLE_BYTES)):
            crc = zlib.crc32(os.pread(self._file.fileno(), _SAMPLE_BYTES, start), crc)
        return f"{self.tokens:,} tokens with the checksum {crc:08x}"

    def read(self, start: int, count: int) -> np.ndarray:
        data = os.pread(self._file.fileno(), count * self._width, start * self._width)
        return np.frombuffer(data, self._typecode).astype(np.int32)


@contextmanager
def open_corpus(data: DataConfig, vocab: int, tokenizer_files: Files | None = None) -> Iterator[Corpus]:
    sources = find_sources(data.paths)
    tokenizer = load_tokenizer(data.tokenizer, tokenizer_files)
    if tokenizer.size > vocab:
        raise ConfigError(
            f"trainer.data.tokenizer={data.tokenizer} has {tokenizer.size} tokens, more than "
            f"trainer.model.vocab={vocab}. Set trainer.model.vocab to at least {tokenizer.size}."
        )
    with open(_cached(sources, tokenizer, data), "rb") if sources else tempfile.TemporaryFile() as file:
        if not sources:
            _write_tokens(_python_manual(), tokenizer, file)
        corpus = Corpus(file, _typecode(tokenizer))
        if corpus.tokens <= data.sequence:
            raise ConfigError(
                f"trainer.data.paths: the corpus has {corpus.tokens} tokens, and trainer.data.sequence="
                f"{data.sequence} needs at least {data.sequence + 1}. Add text, or shorten the sequence."
            )
        yield corpus


def _python_manual() -> list[list[str]]:
    """The language reference that `help()` shows: about half a megabyte of English in every Python."""
    try:
        from pydoc_data.topics import topics
    except ImportError:
        raise ConfigError("This Python lacks pydoc_data, the default corpus. Set trainer.data.paths.") from None
    return [[text] for _, text in sorted(topics.items())]


def _cached(sources: Sequence[Source], tokenizer: Tokenizer, data: DataConfig) -> Path:
    """The finished token file. The first process to want it builds it, and the others wait for the lock."""
    identity = [CACHE_FORMAT, tokenizer.identity, data.text_key, [(file.name, file.version) for file in sources]]
    default = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "grug", "tokens")
    folder = Path(os.path.expanduser(data.cache_dir or default))
    path = folder / f"{hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:32]}.tokens"
    try:
        if not path.exists():
            folder.mkdir(parents=True, exist_ok=True)
            with open(path.with_suffix(".lock"), "w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                if not path.exists():
                    print(f"Tokenizing {len(sources)} file(s) into {path}", file=sys.stderr, flush=True)
                    documents = (text for source in sources for text in read_documents(source, data.text_key))
                    _build(path, documents, tokenizer)
    except OSError as error:
        raise ConfigError(
            f"trainer.data.cache_dir: cannot write tokens in {folder}: {error.strerror or error}. "
            "Set it to a writable folder with room for the corpus."
        ) from None
    return path


def _build(path: Path, documents: Iterable[Iterable[str]], tokenizer: Tokenizer) -> None:
    partial = path.with_suffix(".partial")
    try:
        with open(partial, "wb") as file:
            _write_tokens(documents, tokenizer, file)
            os.fsync(file.fileno())
        partial.rename(path)
    finally:
        partial.unlink(missing_ok=True)


def _write_tokens(documents: Iterable[Iterable[str]], tokenizer: Tokenizer, file: IO[bytes]) -> None:
    typecode = _typecode(tokenizer)
    for ids in tokenizer.encode(documents):
        file.write(array(typecode, ids))
    file.flush()


def _typecode(tokenizer: Tokenizer) -> str:
    """The narrowest unsigned type that holds every id, in the letters that `array` and numpy share."""
    return "B" if tokenizer.size <= 2**8 else "H" if tokenizer.size <= 2**16 else "I"
