"""Turns documents into token ids, with bytes or with a Hugging Face tokenizer."""

import hashlib
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Protocol

from grug.config.sections.trainer import BYTE_TOKENIZER, BYTE_VOCAB
from grug.errors import ConfigError
from grug.pretrained.base import END_TOKENS, TOKENIZER
from grug.train.tokenizer_files import KEY, Files, read_files

# A tokenizer takes hundreds of bytes of memory for each character that it is given.
PIECE_CHARACTERS = 2**14
BATCH_CHARACTERS = 2**18
BLANK_LINE = "\n\n"
UP_TO_LAST_WORD = re.compile(r".*\S(?= \S)", re.DOTALL)


class Tokenizer(Protocol):
    """What building the corpus needs from a tokenizer."""

    size: int
    """One more than the largest id."""
    identity: str
    """Differs between tokenizers that give different ids."""

    def encode(self, documents: Iterable[Iterable[str]]) -> Iterator[Sequence[int]]:
        """The ids of the documents in runs of bounded length, with a separator after each document."""
        ...


class ByteTokenizer:
    """Makes each UTF-8 byte a token."""

    size = BYTE_VOCAB
    identity = BYTE_TOKENIZER

    def encode(self, documents: Iterable[Iterable[str]]) -> Iterator[Sequence[int]]:
        for piece in _pieces(documents):
            yield (BLANK_LINE if piece is None else piece).encode()


class HuggingFaceTokenizer:
    """Feeds a `tokenizers.Tokenizer` text in batches of bounded size."""

    def __init__(self, inner: Any) -> None:
        # A published file may cut or pad its input to a model's context length.
        inner.no_truncation()
        inner.no_padding()
        # If a document contains the name of a special token, encode it as ordinary text.
        inner.encode_special_tokens = True
        self._inner = inner
        self.size: int = max(inner.get_vocab().values(), default=0) + 1
        self.identity = hashlib.sha256(inner.to_str().encode()).hexdigest()
        ends = [found for name in END_TOKENS if (found := inner.token_to_id(name)) is not None]
        self._separator = ends[:1] or inner.encode(BLANK_LINE, add_special_tokens=False).ids

    def encode(self, documents: Iterable[Iterable[str]]) -> Iterator[Sequence[int]]:
        batch: list[str | None] = []
        characters = 0
        for piece in _pieces(documents):
            batch.append(piece)
            characters += len(piece or "")
            if characters >= BATCH_CHARACTERS:
                yield from self._encode_batch(batch)
                batch, characters = [], 0
        yield from self._encode_batch(batch)

    def _encode_batch(self, pieces: list[str | None]) -> Iterator[Sequence[int]]:
        try:
            encodings = self._inner.encode_batch_fast([piece or "" for piece in pieces], add_special_tokens=False)
        except Exception as error:  # The library raises nothing more specific.
            raise ConfigError(f"{KEY} cannot encode this corpus: {error}. Use another tokenizer.") from None
        for piece, encoding in zip(pieces, encodings, strict=True):
            yield self._separator if piece is None else encoding.ids


def load_tokenizer(name: str, files: Files | None = None) -> Tokenizer:
    """`files` are those of `name`, if they have been read."""
    if name == BYTE_TOKENIZER:
        return ByteTokenizer()
    try:
        import tokenizers
    except ImportError:
        raise ConfigError(
            f"{KEY}={name} needs the tokenizers package. Run: pip install 'grug-launch[tokenizers]'"
        ) from None
    files = files or read_files(name, os.environ, whole=False)
    try:
        return HuggingFaceTokenizer(tokenizers.Tokenizer.from_str(files[TOKENIZER]))
    except Exception as error:  # The library raises nothing more specific.
        cause = " ".join(str(error).split())
        raise ConfigError(
            f"{KEY}: cannot load {name} ({cause}). "
            f"Give {BYTE_TOKENIZER}, the path of a tokenizer.json, or a name on the Hugging Face Hub."
        ) from None


def _pieces(documents: Iterable[Iterable[str]]) -> Iterator[str | None]:
    """Text in pieces of bounded length, and None at the end of each document that has any.

    A cut falls before a space between two words, where tokenizers split anyway, if the piece has such a place.
    """
    for document in documents:
        text = ""
        for more in document:
            text, start = text + more, 0
            while len(text) - start > PIECE_CHARACTERS:
                words = UP_TO_LAST_WORD.match(text, start, start + PIECE_CHARACTERS)
                end = words.end() if words else start + PIECE_CHARACTERS
                yield text[start:end]
                start = end
            text = text[start:]
        if text:
            yield text
            yield None
