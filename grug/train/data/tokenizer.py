"""Turns documents into token ids, with bytes or with a Hugging Face tokenizer."""

import hashlib
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from grug.config.sections.data import BYTE_TOKENIZER, BYTE_VOCAB
from grug.config.sections.trainer import TrainerConfig
from grug.errors import ConfigError, NotHere
from grug.pretrained.base import TOKENIZER
from grug.pretrained.end_token import USUAL_NAMES, declared_end_token

# A tokenizer takes hundreds of bytes of memory for each character that it is given.
PIECE_CHARACTERS = 2**14
# It shares the pieces of a batch among all cores.
BATCH_CHARACTERS = max(16, 2 * (os.cpu_count() or 1)) * PIECE_CHARACTERS
BLANK_LINE = "\n\n"
UP_TO_LAST_WORD = re.compile(r".*\S(?= \S)", re.DOTALL)
KEY = "trainer.data.tokenizer"
END_KEY = "trainer.data.end_token"

Files = dict[str, str]
"""A tokenizer's files: the text of each, by its name."""
Piece = str | None
"""Some of a document's text, or None for its end."""


@dataclass(frozen=True)
class Separator:
    """What follows each document."""

    ids: Sequence[int]
    text: str | None
    """None for an id that the tokenizer has no text for."""
    origin: str
    is_token: bool = True
    """Whether it is one id that text does not otherwise give, so that attention can stop at it."""

    def __str__(self) -> str:
        if not self.is_token:
            return f"{'a blank line' if self.ids else 'nothing'} ({self.origin})"
        spelling = "" if self.text is None else f"{self.text!r}, "
        return f"{spelling}id {self.ids[0]} ({self.origin})"


class Tokenizer(ABC):
    size: int
    """One more than the largest id."""
    identity: str
    """Differs between tokenizers that give different ids."""

    @abstractmethod
    def encode(self, pieces: Iterable[Piece], separator: Sequence[int]) -> Iterator[Sequence[int]]:
        """The ids of each piece."""

    @abstractmethod
    def id_of(self, text: str) -> int | None:
        """Of the one token with that text."""

    @abstractmethod
    def text_of(self, token: int) -> str | None: ...

    def own_separator(self) -> Separator:
        return self._blank_line("this tokenizer declares no end token")

    def separator_by_spelling(self) -> Separator:
        """That of a run whose checkpoint records none: the first of the usual names that the tokenizer has."""
        origin = "kept from the run's start"
        found = [Separator([token], name, origin) for name in USUAL_NAMES if (token := self.id_of(name)) is not None]
        return found[0] if found else self._blank_line(origin)

    def _blank_line(self, origin: str) -> Separator:
        return Separator(list(next(self.encode([BLANK_LINE], []))), BLANK_LINE, origin, is_token=False)


class ByteTokenizer(Tokenizer):
    """Makes each UTF-8 byte a token."""

    size = BYTE_VOCAB
    identity = BYTE_TOKENIZER

    def encode(self, pieces: Iterable[Piece], separator: Sequence[int]) -> Iterator[Sequence[int]]:
        return (separator if piece is None else piece.encode() for piece in pieces)

    def id_of(self, text: str) -> int | None:
        return ord(text) if len(text) == 1 and text.isascii() else None

    def text_of(self, token: int) -> str | None:
        return chr(token) if token < 128 else None


class HuggingFaceTokenizer(Tokenizer):
    """Feeds a `tokenizers.Tokenizer` text in batches of bounded size."""

    def __init__(self, inner: Any, files: Files) -> None:
        # A published file may cut or pad its input to a model's context length.
        inner.no_truncation()
        inner.no_padding()
        # If a document contains the name of a special token, encode it as ordinary text.
        inner.encode_special_tokens = True
        self._inner, self._files = inner, files
        self.size = max(inner.get_vocab().values(), default=0) + 1
        self.identity = hashlib.sha256(inner.to_str().encode()).hexdigest()

    def id_of(self, text: str) -> int | None:
        return self._inner.token_to_id(text)

    def text_of(self, token: int) -> str | None:
        return self._inner.id_to_token(token)

    def own_separator(self) -> Separator:
        if declared := declared_end_token(self._inner, self._files):
            return Separator([declared.id], self.text_of(declared.id), declared.origin)
        if not (blank_line := super().own_separator()).ids:
            raise ConfigError(
                f"{KEY} declares no end token and drops blank lines, so nothing would separate the documents. "
                f'Set {END_KEY} to a token, or to "" if you want none.'
            )
        return blank_line

    def encode(self, pieces: Iterable[Piece], separator: Sequence[int]) -> Iterator[Sequence[int]]:
        batch: list[Piece] = []
        characters = 0
        for piece in pieces:
            batch.append(piece)
            characters += len(piece or "")
            if characters >= BATCH_CHARACTERS:
                yield from self._encode_batch(batch, separator)
                batch, characters = [], 0
        yield from self._encode_batch(batch, separator)

    def _encode_batch(self, pieces: list[Piece], separator: Sequence[int]) -> Iterator[Sequence[int]]:
        try:
            encodings = self._inner.encode_batch_fast([piece or "" for piece in pieces], add_special_tokens=False)
        except Exception as error:  # The library raises nothing more specific.
            raise ConfigError(f"{KEY} cannot encode this corpus: {error}. Use another tokenizer.") from None
        for piece, encoding in zip(pieces, encodings, strict=True):
            yield separator if piece is None else encoding.ids


def load_tokenizer(trainer: TrainerConfig, files: Files) -> Tokenizer:
    if (name := trainer.data.tokenizer) == BYTE_TOKENIZER:
        return ByteTokenizer()
    try:
        import tokenizers
    except ImportError:
        raise NotHere(
            f"{KEY}={name} needs the tokenizers package. Run: pip install 'grug-launch[tokenizers]'"
        ) from None
    try:
        tokenizer = HuggingFaceTokenizer(tokenizers.Tokenizer.from_str(files[TOKENIZER]), files)
    except Exception as error:  # The library raises nothing more specific.
        cause = " ".join(str(error).split())
        raise ConfigError(
            f"{KEY}: cannot load {name} ({cause}). "
            f"Give {BYTE_TOKENIZER}, the path of a tokenizer.json, or a name on the Hugging Face Hub."
        ) from None
    if tokenizer.size > trainer.model.vocab:
        raise ConfigError(
            f"{KEY}={name} has {tokenizer.size} tokens, more than "
            f"trainer.model.vocab={trainer.model.vocab}. Set trainer.model.vocab to at least {tokenizer.size}."
        )
    return tokenizer


def choose_separator(trainer: TrainerConfig, tokenizer: Tokenizer, kept: Separator | None = None) -> Separator:
    """The user's, or else the one that the run has `kept` so far, or else the tokenizer's own."""
    given = trainer.data.end_token
    if given is None:
        separator = kept or tokenizer.own_separator()
    elif isinstance(given, int):
        separator = Separator([given], tokenizer.text_of(given), END_KEY)
    elif not given:
        separator = Separator([], "", END_KEY, is_token=False)
    elif (token := tokenizer.id_of(given)) is not None:
        separator = Separator([token], given, END_KEY)
    else:
        raise ConfigError(
            f"{END_KEY}={given!r} is no token of {trainer.data.tokenizer}. Give one token's text, or an id."
        )
    if not (separator.is_token or trainer.model.attend_across_documents):
        raise ConfigError(
            "trainer.model.attend_across_documents=false needs a token to stop at, and documents end with "
            f"{separator}. Set {END_KEY} to one that your text does not use, such as 0 with bytes."
        )
    return separator


def in_pieces(documents: Iterable[Iterable[str]]) -> Iterator[Piece]:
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
