"""Tokenizes a corpus's text files into the cache. The ranks share the files, and each uses all of its node's cores."""

import heapq
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from grug.errors import StorageError
from grug.text import clock, number
from grug.train.data.cache import Contents, CorpusFolder, Part
from grug.train.data.documents import read_documents
from grug.train.data.sources import Source
from grug.train.data.tokenizer import Piece, Separator, Tokenizer, in_pieces

# About what one core tokenizes in a few seconds, and so what an interruption loses.
PART_CHARACTERS = 2**24
# Each rank that shares a file reads all of it, and more would only wait for that.
MOST_READERS = 32
PROGRESS_SECONDS = 10.0


@dataclass(frozen=True)
class Encoder:
    """Turns text into the ids that are stored."""

    tokenizer: Tokenizer
    separator: Separator

    @property
    def dtype(self) -> str:
        """The narrowest that holds every id."""
        return np.min_scalar_type(max([self.tokenizer.size - 1, *self.separator.ids])).str

    def encode(self, pieces: Iterable[Piece]) -> np.ndarray:
        dtype, runs = self.dtype, self.tokenizer.encode(pieces, self.separator.ids)
        arrays = (np.frombuffer(ids, "u1") if isinstance(ids, bytes) else np.array(ids, dtype) for ids in runs)
        return np.concatenate([np.zeros(0, dtype), *arrays])

    def text_bytes(self, pieces: Iterable[Piece]) -> int:
        """A blank line between documents is text, and an end token is not."""
        end = "" if self.separator.is_token or not self.separator.ids else self.separator.text or ""
        return sum(len((end if piece is None else piece).encode()) for piece in pieces)


class Job(NamedTuple):
    """One rank's share of a file: every `readers`-th part, from the part `reader` on."""

    file: int
    reader: int
    readers: int


def share_out(sizes: Mapping[int, int], ranks: int) -> list[list[Job]]:
    """Each rank's jobs, from the size of each file by its number. A file that would hold up the rest is shared."""
    total = max(sum(sizes.values()), 1)
    readers = {file: min(max(-(-ranks * size // total), 1), MOST_READERS) for file, size in sizes.items()}
    jobs: list[list[Job]] = [[] for _ in range(ranks)]
    loads = [(0.0, rank) for rank in range(ranks)]
    for file in sorted(sizes, key=lambda file: -sizes[file] / readers[file]):
        idlest = [heapq.heappop(loads) for _ in range(readers[file])]
        for reader, (load, rank) in enumerate(idlest):
            jobs[rank].append(Job(file, reader, readers[file]))
            heapq.heappush(loads, (load + (sizes[file] + 1) / readers[file], rank))
    return jobs


@dataclass(frozen=True)
class Build:
    """One corpus on its way into the cache."""

    folder: CorpusFolder
    sources: Sequence[Source]
    text_key: str

    def unfinished(self, contents: Contents) -> dict[int, int]:
        """The size of each text file that lacks a part, by its number."""
        return {file: size for file, size in self._sizes().items() if not contents.is_whole(file)}

    def _sizes(self) -> dict[int, int]:
        return {file: source.size for file, source in enumerate(self.sources) if not source.holds_tokens}

    def run(
        self, job: Job, encoder: Encoder, before: Contents, working: Callable[[], AbstractContextManager[None]]
    ) -> None:
        """Each part is made inside `working`, so that a long build is not taken for a hang, and a hang still is."""

        def store(number: int, pieces: list[Piece], progress: int) -> None:
            ids = encoder.encode(pieces)
            self.folder.add(Part(job.file, number, len(ids), encoder.text_bytes(pieces), progress), ids.tobytes())

        parts, done, count = self._parts(job.file), before.parts.get(job.file, {}), 0
        storing: Future[None] | None = None
        # The next part is read while the tokenizer's threads work on this one.
        with ThreadPoolExecutor(1, thread_name_prefix="grug-tokenize") as pool:
            while True:
                with working():
                    part = next(parts, None)
                    is_own = count % job.readers == job.reader and count not in done
                    if storing and (part is None or is_own):
                        storing.result()
                    if part is None:
                        if job.reader == 0:
                            self.folder.end_file(job.file, count)
                        return
                    if is_own:
                        storing = pool.submit(store, count, *part)
                count += 1

    def _parts(self, file: int) -> Iterator[tuple[list[Piece], int]]:
        """Each with how far into the file it ends, in thousandths."""
        pieces: list[Piece] = []
        characters, share = 0, 0.0

        def note(read: float) -> None:
            nonlocal share
            share = read

        for piece in in_pieces(read_documents(self.sources[file], self.text_key, note)):
            pieces.append(piece)
            # A short piece costs more memory than its characters do.
            characters += max(len(piece or ""), 64)
            if characters >= PART_CHARACTERS:
                yield pieces, round(1000 * share)
                pieces, characters = [], 0
        if pieces:
            yield pieces, 1000

    def progress(self, contents: Contents) -> tuple[float, int]:
        """The share of the text that is done, and its tokens."""
        sizes, done = self._sizes(), 0.0
        for file, size in sizes.items():
            if parts := contents.in_order(file):
                done += size * parts[-1].progress / 1000 * len(parts) / (parts[-1].number + 1)
        tokens = sum(part.tokens for parts in contents.parts.values() for part in parts.values())
        return done / max(sum(sizes.values()), 1), tokens

    @contextmanager
    def showing_progress(self, name: str, before: Contents) -> Iterator[None]:
        """Prints how far the whole gang is, which the cache's listing tells."""
        ended, began, (first, _) = threading.Event(), time.monotonic(), self.progress(before)

        def keep_showing() -> None:
            pause = PROGRESS_SECONDS
            while not ended.wait(pause):
                with suppress(StorageError):
                    asked = time.monotonic()
                    share, tokens = self.progress(self.folder.contents())
                    now = time.monotonic()
                    pause = max(PROGRESS_SECONDS, 10 * (now - asked))
                    left = f", {clock((now - began) * (1 - share) / (share - first))} left" if share > first else ""
                    say(f"Tokenizing {name}: {share:.0%}, {number(tokens)} tokens{left}")

        so_far = f", from {first:.0%} on" if before.parts else ""
        say(f"Tokenizing {name}, {len(self._sizes()):,} file(s), into {self.folder.store.url}{so_far}")
        threading.Thread(target=keep_showing, name="grug-tokenize", daemon=True).start()
        try:
            yield
        finally:
            ended.set()


def say(line: str) -> None:
    print(line, file=sys.stderr, flush=True)
