"""Streams the documents of a Parquet file, or of a text or JSONL file, compressed or not."""

import bz2
import codecs
import gzip
import json
import lzma
import posixpath
import zlib
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import IO, Any

import zstandard

from grug.errors import ConfigError, NotHere
from grug.train.data.sources import Source, reading

BLOCK_BYTES = 2**16
# One record is held whole. A longer line is nearly always a JSON array, which would be the entire corpus.
MAX_RECORD_BYTES = 2**26
JSONL_SUFFIXES = (".jsonl", ".ndjson", ".json")
PARQUET_SUFFIXES = (".parquet", ".pq")
PARQUET_ROWS = 256
ZSTD_SUFFIXES = (".zst", ".zstd")
OPENERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}


OnProgress = Callable[[float], object]
"""Gets the share of the file that has been read."""


def read_documents(
    source: Source, text_key: str, on_progress: OnProgress = float
) -> Generator[Iterable[str], None, None]:
    """Each document as a run of pieces. A text file is one document, and the others have one in each line or row."""
    stem, compression = posixpath.splitext(source.path.lower())
    if compression in PARQUET_SUFFIXES:
        yield from ([text] for text in _parquet_texts(source, text_key, on_progress))
        return
    if compression not in (*OPENERS, *ZSTD_SUFFIXES):
        stem, compression = stem + compression, ""
    blocks = _blocks(source, compression, on_progress)
    if stem.endswith(JSONL_SUFFIXES):
        for number, line in enumerate(_lines(blocks, source.name), start=1):
            if line.strip():
                yield [_record_text(line, text_key, f"{source.name}:{number}")]
    else:
        yield _decode(blocks, source.name)


@contextmanager
def _opened(source: Source) -> Iterator[IO[bytes]]:
    # s3fs would fetch 50 MiB for the first byte, which is all that a check wants.
    options = {"block_size": 4 << 20} if source.name.startswith("s3") else {}
    with reading(source.name, source.key), source.filesystem.open(source.path, "rb", **options) as raw:
        yield raw


def _parquet_texts(source: Source, text_key: str, on_progress: OnProgress) -> Iterator[str]:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise NotHere(f"{source.key}: {source.name} needs pyarrow. Run: pip install 'grug-launch[parquet]'") from None
    with _opened(source) as raw:
        try:
            file = pyarrow.parquet.ParquetFile(raw, buffer_size=1 << 20, pre_buffer=False)
            if text_key not in (names := file.schema_arrow.names):
                raise ConfigError(
                    f'{source.name}: no "{text_key}" column. '
                    f"Set trainer.data.text_key; the columns here are: {', '.join(names[:10])}."
                )
            row = 0
            for batch in file.iter_batches(PARQUET_ROWS, columns=[text_key]):
                on_progress((row + len(batch)) / file.metadata.num_rows)
                for text in batch.column(0).to_pylist():
                    row += 1
                    yield _checked_text(text, text_key, f"{source.name}, row {row}")
        except (pyarrow.ArrowException, UnicodeDecodeError, OSError) as error:
            # Arrow reports damaged pages as a bare OSError with no errno.
            if isinstance(error, MemoryError) or getattr(error, "errno", None) is not None:
                raise
            cause = " ".join(str(error).split())
            raise ConfigError(f"{source.name}: not a whole Parquet file ({cause}). Copy it again.") from None


def _blocks(source: Source, compression: str, on_progress: OnProgress) -> Iterator[bytes]:
    with _opened(source) as raw:
        try:
            if compression in ZSTD_SUFFIXES:
                blocks = _zstd_blocks(raw)
            else:
                blocks = iter(partial((OPENERS[compression](raw) if compression else raw).read, BLOCK_BYTES), b"")
            for block in blocks:
                on_progress(min(raw.tell() / source.size, 1) if source.size else 0)
                yield block
        except (EOFError, OSError, zlib.error, lzma.LZMAError, zstandard.ZstdError) as error:
            # gzip and bz2 report damage as an OSError with no errno.
            if not compression or getattr(error, "errno", None) is not None:
                raise
            raise ConfigError(
                f"{source.name}: not a whole {compression} file ({error}). Copy it again, or correct its suffix."
            ) from None


def _zstd_blocks(raw: IO[bytes]) -> Iterator[bytes]:
    # zstandard's file reader takes a cut-off file for a complete one, so the frames are followed here.
    decompressor, frame = zstandard.ZstdDecompressor(), None
    # Each call returns all that its input expands to, so the input is small.
    while data := raw.read(1024):
        while data:
            frame = frame or decompressor.decompressobj()
            yield frame.decompress(data)
            data, frame = (frame.unused_data, None) if frame.eof else (b"", frame)
    if frame is not None:
        raise EOFError("it ends in the middle of a frame")


def _decode(blocks: Iterable[bytes], name: str) -> Iterator[str]:
    decoder, line = codecs.getincrementaldecoder("utf-8-sig")(), 1
    try:
        for block in blocks:
            yield decoder.decode(block)
            line += block.count(b"\n")
        yield decoder.decode(b"", final=True)
    except UnicodeDecodeError as error:
        line += error.object.count(b"\n", 0, error.start)
        raise ConfigError(
            f"{name}:{line}: not UTF-8 text. Convert it to UTF-8 text or JSONL. A compressed file's name "
            "must end in .gz, .bz2, .xz or .zst, Parquet's in .parquet, and a token file's in .npy or .bin."
        ) from None


def _lines(blocks: Iterable[bytes], name: str) -> Iterator[bytes]:
    unfinished, number = bytearray(), 1
    for block in blocks:
        *ends, rest = block.split(b"\n")
        for end in ends:
            yield bytes(unfinished + end)
            unfinished.clear()
        number += len(ends)
        unfinished += rest
        if len(unfinished) > MAX_RECORD_BYTES:
            raise ConfigError(
                f"{name}:{number}: the line is over {MAX_RECORD_BYTES >> 20} MiB. Put one JSON object on each line."
            )
    yield bytes(unfinished)


def _record_text(line: bytes, text_key: str, place: str) -> str:
    try:
        record = json.loads(line.decode("utf-8-sig"))
    except (ValueError, RecursionError) as error:
        cause = f"{error.msg}, column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
        raise ConfigError(f"{place}: not valid JSON ({cause}). Put one JSON object on each line.") from None
    if not isinstance(record, dict):
        raise ConfigError(f'{place}: not a JSON object. Write each line as {{"{text_key}": "..."}}.')
    if text_key not in record:
        fields = ", ".join(list(record)[:10]) or "none"
        raise ConfigError(f'{place}: no "{text_key}" field. Set trainer.data.text_key; the fields here are: {fields}.')
    return _checked_text(record[text_key], text_key, place)


def _checked_text(text: Any, text_key: str, place: str) -> str:
    if not isinstance(text, str):
        raise ConfigError(f'{place}: "{text_key}" is not a string. Correct the record, or set trainer.data.text_key.')
    # Scraped text holds halves of surrogate pairs, which JSON can express and UTF-8 cannot.
    return text.encode(errors="replace").decode()
