"""Files of token ids that another tool has made. They are read where they are, a range at a time."""

import io
import math
import posixpath
import struct
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from grug.errors import ConfigError
from grug.storage import Store, open_store
from grug.train.data.sources import Source, reading

_HEADER_BYTES = 4096
_MEGATRON = b"MMIDIDX\0\0"
_MEGATRON_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
# llm.c and modded-nanogpt begin a file with 256 numbers, of which the first gives the type.
_LLM_C_TYPES = {struct.pack("<i", 20240520): "<u2", struct.pack("<i", 20240801): "<u4"}
_LLM_C_HEADER_BYTES = 1024


class Layout(NamedTuple):
    tokens: int
    dtype: str
    offset: int = 0


class Ranges:
    """Reads parts of files. On a disk, S3 and GCS, a request that fails or stalls is made again for `seconds`."""

    def __init__(self, env: Mapping[str, str], seconds: float) -> None:
        self._env, self._seconds = env, seconds
        self._stores: dict[str, Store] = {}

    def read(self, source: Source, start: int, end: int) -> bytes:
        """Fewer bytes if the file is shorter."""
        name = source.name
        if not name.startswith(("/", "s3://", "gs://")):
            with reading(name, source.key):
                return bytes(source.filesystem.cat_file(source.path, start, end))
        root = "/" if name.startswith("/") else "/".join(name.split("/")[:3])
        if root not in self._stores:
            self._stores[root] = open_store(root, self._env).patient(self._seconds)
        return self._stores[root].read_range(posixpath.normpath(name.removeprefix(root)).lstrip("/"), start, end) or b""


def layout_of(source: Source, token_dtype: str | None, ranges: Ranges) -> Layout:
    """What the file or its index says, and otherwise `token_dtype`."""
    head = ranges.read(source, 0, min(_HEADER_BYTES, source.size)) if source.size else b""
    if head.startswith(np.lib.format.MAGIC_PREFIX):
        return _numpy_layout(source, head)
    dtype: str | None
    if head[:4] in _LLM_C_TYPES:
        dtype, offset = _LLM_C_TYPES[head[:4]], _LLM_C_HEADER_BYTES
    else:
        dtype, offset = _megatron_type(source) or token_dtype, 0
    if dtype is None:
        raise ConfigError(
            f"{source.key}: {source.name} does not say what type its token ids have. "
            "Set trainer.data.token_dtype: uint16 is usual for a vocabulary of up to 65,536, and uint32 above."
        )
    tokens, rest = divmod(source.size - offset, np.dtype(dtype).itemsize)
    if rest or tokens < 0:
        raise ConfigError(
            f"{source.key}: the {source.size:,} bytes of {source.name} are no whole number of {np.dtype(dtype)} ids. "
            "Copy it again, or correct trainer.data.token_dtype."
        )
    return Layout(tokens, np.dtype(dtype).str, offset)


def _numpy_layout(source: Source, head: bytes) -> Layout:
    file, place = io.BytesIO(head), f"{source.key}: {source.name}"
    try:
        is_first_version = np.lib.format.read_magic(file) == (1, 0)
        read = np.lib.format.read_array_header_1_0 if is_first_version else np.lib.format.read_array_header_2_0
        shape, by_columns, dtype = read(file)
    except (ValueError, SyntaxError) as error:
        raise ConfigError(f"{place} has a damaged header ({error}). Copy it again.") from None
    if dtype.kind not in "iu" or by_columns:
        found = "an array in Fortran order" if by_columns else dtype
        raise ConfigError(f"{place} holds {found}. Save the token ids as integers, in C order.")
    if file.tell() + math.prod(shape) * dtype.itemsize != source.size:
        raise ConfigError(f"{place} does not hold the {math.prod(shape):,} ids that its header names. Copy it again.")
    return Layout(math.prod(shape), dtype.str, file.tell())


def _megatron_type(source: Source) -> str | None:
    path = f"{source.path[:-4]}.idx"
    with reading(source.name, source.key):
        head = source.filesystem.cat_file(path, 0, 18) if source.filesystem.exists(path) else b""
    # The magic, a version of 8 bytes, and the type.
    return _MEGATRON_TYPES.get(head[17]) if head.startswith(_MEGATRON) and len(head) == 18 else None


def checked_ids(data: bytes, dtype: str, source: Source, vocab: int) -> np.ndarray:
    ids = np.frombuffer(data, dtype)
    if ids.size and not 0 <= ids.min() <= ids.max() < vocab:
        raise ConfigError(
            f"{source.key}: {source.name} has the id {ids.min() if ids.min() < 0 else ids.max()}, which is outside "
            f"trainer.model.vocab={vocab}. Raise that, or correct trainer.data.token_dtype."
        )
    return ids
