"""A growing record, kept as numbered segments because storage cannot append.

A segment is written every few seconds, so that readers are up to date and little is lost with the launcher. Every few
minutes a pack repeats the latest segments in one object, so that a long history takes few requests. Packs are only a
shortcut: the segments stay, and stand in for a pack that is missing or damaged.
"""

import contextlib
import re
from collections.abc import Callable, Iterator
from typing import Generic, NamedTuple, TypeVar

from grug.errors import StorageError
from grug.storage import Store

Content = TypeVar("Content")

_PACK_NAME = re.compile(r"(\d+)-(\d+)\.jsonl\.zst")
_SEGMENTS_IN_A_PACK = 120
_FEWEST_WORTH_A_PACK = 4
_BYTES_IN_A_PACK = 16 << 20
# As many names as a cloud lists in one request.
PAGE = 1000


class Part(NamedTuple):
    """A segment, or the pack of the segments from `first` to `last`."""

    first: int
    last: int
    key: str

    @property
    def is_pack(self) -> bool:
        return self.last > self.first


class Segments:
    """The segments in one folder, which are numbered from 1, and their packs beside it."""

    def __init__(self, store: Store, folder: str, suffix: str) -> None:
        self.store = store
        self._folder = folder
        self._suffix = suffix

    def segment(self, number: int) -> Part:
        return Part(number, number, f"{self._folder}/{number:08d}{self._suffix}")

    def pack(self, first: int, last: int) -> Part:
        return Part(first, last, f"{self._folder}-packs/{first:08d}-{last:08d}.jsonl.zst")

    def between(self, first: int, last: int) -> Iterator[Part]:
        return map(self.segment, range(first, last + 1))

    def after(self, number: int) -> list[Part]:
        """The segments that follow this one. Earlier ones are not even listed."""
        return self._listed(self._folder, number)

    def _listed(self, folder: str, after: int) -> list[Part]:
        names = self.store.list(folder, after=f"{after:08d}{self._suffix}" if after else "")
        stems = (name.removesuffix(self._suffix) for name in names)
        return [self.segment(int(stem)) for stem in stems if stem.isdecimal()]

    def fewest_parts(self) -> list[Part]:
        """Packs, and the segments that no pack holds, oldest first."""
        parts: list[Part] = []
        covered = 0
        for match in filter(None, map(_PACK_NAME.fullmatch, self.store.list(f"{self._folder}-packs"))):
            first, last = int(match[1]), int(match[2])
            parts += [*self.between(covered + 1, first - 1), self.pack(first, last)]
            covered = last
        return parts + self.after(covered)


class PagedSegments(Segments):
    """Segments in subfolders of a thousand, because a filesystem reads a whole folder to list even its end."""

    def segment(self, number: int) -> Part:
        return Part(number, number, f"{self._page(number // PAGE)}/{number:08d}{self._suffix}")

    def after(self, number: int) -> list[Part]:
        """They are written in order, so only the newest is looked for, and one that has gone missing is noticed."""
        return list(self.between(number + 1, self.last(at_least=number)))

    def last(self, at_least: int = 0) -> int:
        """The number of the newest segment, or 0."""
        page = max(self._pages(first=at_least // PAGE), default=0)
        listed = self._listed(self._page(page), at_least)
        return max((part.last for part in listed), default=max(page * PAGE - 1, at_least))

    def _page(self, page: int) -> str:
        return f"{self._folder}/{page:05d}"

    def _pages(self, first: int) -> list[int]:
        names = self.store.list(self._folder, after=f"{first - 1:05d}" if first else "")
        return [int(name) for name in names if name.isdecimal()]


class Packer(Generic[Content]):
    """Remembers the contents of the segments that have been stored, until they are enough for a pack."""

    def __init__(self, segments: Segments, encode: Callable[[list[Content]], bytes]) -> None:
        self._segments = segments
        self._encode = encode
        self._contents: list[Content] = []
        self._bytes = self._last = 0

    def add(self, number: int, content: Content, size: int = 0) -> None:
        self._contents.append(content)
        self._bytes += size
        self._last = number

    def write_if_due(self, *, ended: bool) -> None:
        """`ended` says that no more segments are expected. A pack that storage does not take is left out."""
        if not (ended or len(self._contents) >= _SEGMENTS_IN_A_PACK or self._bytes >= _BYTES_IN_A_PACK):
            return
        contents, self._contents, self._bytes = self._contents, [], 0
        if len(contents) >= _FEWEST_WORTH_A_PACK:
            part = self._segments.pack(self._last - len(contents) + 1, self._last)
            with contextlib.suppress(StorageError):
                self._segments.store.create(part.key, self._encode(contents))
