"""The header of a safetensors file: its length in 8 bytes, then JSON that places each tensor in the rest.

The `safetensors` package reads only whole local files, and writes only tensors that are all in memory.
"""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from grug.errors import ConfigError
from grug.pretrained.base import Folder
from grug.storage.base import PAGE_BYTES

# The types that hold plain weights, with numpy's name and the size of each.
DTYPES = {"F64": ("float64", 8), "F32": ("float32", 4), "F16": ("float16", 2), "BF16": ("bfloat16", 2)}
_LENGTH_BYTES = 8
# The format's own limit.
_MAX_HEADER_BYTES = 100_000_000
_LFS_POINTER = b"version "


@dataclass(frozen=True)
class Tensor:
    file: str
    start: int
    """Of its first byte in the file."""
    dtype: str
    itemsize: int
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.itemsize


def read_header(folder: Folder, file: str) -> dict[str, Tensor] | None:
    """None if the file is absent. Raises ConfigError unless it has room for all that its header lists."""

    def broken(fault: str) -> ConfigError:
        return ConfigError(f"{folder.path(file)} {fault}. Get that file again.")

    prefix = bytearray(_LENGTH_BYTES)
    if folder.read_into(file, 0, memoryview(prefix)) is None:
        return None
    if prefix == _LFS_POINTER:
        raise ConfigError(f"{folder.path(file)} is a Git LFS pointer, and not the weights. Run `git lfs pull` there.")
    length = int.from_bytes(prefix, "little")
    if not 0 < length <= _MAX_HEADER_BYTES:
        raise broken("is not a safetensors file")
    text = bytearray(length)
    if folder.read_into(file, _LENGTH_BYTES, memoryview(text)) != length:
        raise broken("is cut short")
    try:
        entries = json.loads(text)
        entries.pop("__metadata__", None)
        tensors = {name: _tensor(folder, file, name, entry, _LENGTH_BYTES + length) for name, entry in entries.items()}
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise broken("has a damaged header") from None
    end = _LENGTH_BYTES + length
    for tensor in sorted(tensors.values(), key=lambda tensor: (tensor.start, tensor.nbytes)):
        if tensor.start != end:
            raise broken("has a damaged header")
        end += tensor.nbytes
    if not folder.reaches(file, end):
        raise broken(f"is cut short of the {end:,} bytes that its header describes")
    return tensors


def _tensor(folder: Folder, file: str, name: str, entry: Mapping[str, Any], data_start: int) -> Tensor:
    if entry["dtype"] not in DTYPES:
        raise ConfigError(
            f"{folder.path(file)}: {name} has the type {entry['dtype']}, and the built-in trainer lacks quantised "
            f"weights. Use a model in one of {', '.join(DTYPES)}."
        )
    start, end = entry["data_offsets"]
    tensor = Tensor(file, data_start + start, *DTYPES[entry["dtype"]], tuple(entry["shape"]))
    if tensor.nbytes != end - start or any(type(number) is not int for number in (start, *tensor.shape)):
        raise ValueError(name)
    return tensor


def encode_header(shapes: Mapping[str, tuple[int, ...]], dtype: str) -> bytes:
    """For tensors that follow it in this order. Its padding lets them go to a disk in whole pages."""
    code, itemsize = next((code, size) for code, (name, size) in DTYPES.items() if name == dtype)
    entries: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, shape in shapes.items():
        start, end = end, end + math.prod(shape) * itemsize
        entries[name] = {"dtype": code, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-(_LENGTH_BYTES + len(text)) % PAGE_BYTES)
    return len(text).to_bytes(_LENGTH_BYTES, "little") + text
