"""A corpus's index: its segments in order, and what is costly to work out. It is written once the parts are whole.

A segment is the name of a part in the cache or the number of a token file, and then its tokens, dtype and offset.
"""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np

from grug.config.sections.trainer import TrainerConfig
from grug.errors import ConfigError
from grug.train.data.cache import Contents, CorpusFolder
from grug.train.data.corpus import READ_THREADS, Corpus
from grug.train.data.sources import Source
from grug.train.data.token_files import Ranges, checked_ids, layout_of

Segments = Sequence[Sequence[Any]]


@dataclass(frozen=True)
class Indexer:
    """Makes and reads the index of one corpus."""

    folder: CorpusFolder
    sources: Callable[[], Sequence[Source]]
    """Lists the files, which only a corpus with token files needs once it is built."""
    ranges: Ranges
    trainer: TrainerConfig

    def index(self, contents: Contents, dtype: str) -> dict[str, Any]:
        """`dtype` is that of the parts."""
        sources = self.sources()

        def segments_of(file: int) -> Segments:
            if sources[file].holds_tokens:
                return [(file, *layout_of(sources[file], self.trainer.data.token_dtype, self.ranges))]
            return [(part.name, part.tokens, dtype, 0) for part in contents.in_order(file)]

        with ThreadPoolExecutor(READ_THREADS) as pool:
            segments = [each for own in pool.map(segments_of, range(len(sources))) for each in own]
        corpus, is_text = self.corpus(segments), not any(source.holds_tokens for source in sources)
        text_bytes = sum(part.text_bytes for parts in contents.parts.values() for part in parts.values())
        return {
            "tokens": corpus.tokens,
            "text_bytes": text_bytes if is_text else None,
            "fingerprint": corpus.fingerprint(dtype if is_text else "<u4"),
            "segments": segments,
        }

    def corpus(self, segments: Segments) -> Corpus:
        sources = self.sources() if any(isinstance(segment[0], int) for segment in segments) else []

        def read(number: int, first: int, count: int) -> np.ndarray:
            place, _, dtype, offset = segments[number]
            start, end = (offset + each * np.dtype(dtype).itemsize for each in (first, first + count))
            if isinstance(place, str):
                return np.frombuffer(self.folder.read(place, start, end), dtype)
            source = sources[place]
            if len(data := self.ranges.read(source, start, end)) != end - start:
                raise ConfigError(f"{source.key}: {source.name} is gone or cut short. Put it back, and resume.")
            return checked_ids(data, dtype, source, self.trainer.model.vocab)

        is_remote = not all(map(os.path.isabs, [self.folder.store.url, *(source.name for source in sources)]))
        return Corpus([segment[1] for segment in segments], read, is_remote=is_remote)
