"""Streams the documents of a text or JSONL file, compressed or not."""

import bz2
import codecs
import gzip
import json
import lzma
import posixpath
import zlib
from collections.abc import Iterable, Iterator
from typing import IO, Any

import zstandard

from grug.errors import ConfigError
from grug.train.sources import Source, reading

BLOCK_BYTES = 2**16
# One record is held whole. A longer line is nearly always a JSON array, which would be the entire corpus.
MAX_RECORD_BYTES = 2**26
JSONL_SUFFIXES = (".jsonl", ".ndjson", ".json")
ZSTD_SUFFIXES = (".zst", ".zstd")
OPENERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}


def read_documents(source: Source, text_key: str) -> Iterator[Iterable[str]]:
    """Each document as a run of pieces. A text file is one document, and a JSONL file has one on each line."""
    stem, compression = posixpath.splitext(source.path.lower())
    if compression not in (*OPENERS, *ZSTD_SUFFIXES):
        stem, compression = stem + compression, ""
    blocks = _blocks(source, compression)
    if stem.endswith(JSONL_SUFFIXES):
        for number, line in enumerate(_lines(blocks, source.name), start=1):
            if line.strip():
                yield [_record_text(line, text_key, f"{source.name}:{number}")]
    else:
        yield _decode(blocks, source.name)


def _blocks(source: Source, compression: str) -> Iterator[bytes]:
    with reading(source.name), source.filesystem.open(source.path, "rb") as raw:
        try:
            if compression in ZSTD_SUFFIXES:
                yield from _zstd_blocks(raw)
            else:
                stream = OPENERS[compression](raw) if compression else raw
                while block := stream.read(BLOCK_BYTES):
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
            f"{name}:{line}: not UTF-8 text. Convert it to UTF-8 text or JSONL; "
            "a compressed file's name must end in .gz, .bz2, .xz or .zst."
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
    text = record[text_key]
    if not isinstance(text, str):
        raise ConfigError(f'{place}: "{text_key}" is not a string. Correct the record, or set trainer.data.text_key.')
    # Scraped text holds halves of surrogate pairs, which JSON can express and UTF-8 cannot.
    return text.encode(errors="replace").decode()
