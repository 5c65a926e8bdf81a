"""Finds each of the trainer's matrices in a model's files, from their headers alone. No JAX here."""

import itertools
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from grug.config.sections.trainer import ModelConfig
from grug.errors import ConfigError
from grug.huggingface import names
from grug.huggingface.safetensors import Tensor, read_header
from grug.pretrained.base import CONFIG, INDEX, WEIGHTS, Folder
from grug.rundir.concurrent_reads import concurrently
from grug.shapes import weights
from grug.text import count

_EXAMPLES = 3


@dataclass(frozen=True)
class StoredWeight:
    """One of the trainer's arrays, as the files have it."""

    shape: tuple[int, ...]
    """As the trainer has it."""
    is_transposed: bool
    parts: dict[tuple[int, ...], Tensor]
    """The matrix or vector of each layer and expert."""


def stored_weights(folder: Folder, model: ModelConfig) -> dict[str, StoredWeight]:
    """Raises ConfigError unless the files hold exactly the tensors of that model."""
    tensors = _tensors(folder)
    templates = _templates(tensors)
    found: dict[str, StoredWeight] = {}
    expected: dict[str, tuple[int, ...]] = {}
    for name, weight in weights(model).items():
        is_transposed = names.is_transposed(name, weight.inner)
        inner = weight.inner[::-1] if is_transposed else weight.inner
        is_fused = weight.experts is not None and "{expert}" not in templates[name]
        # How many matrices an expert has in a fused tensor.
        together = 1 if name == "expert_down" else 2
        parts = {}
        for index in itertools.product(*map(range, weight.shape[: -len(inner)])):
            key = names.tensor_name(templates[name], index)
            expected[key] = (model.experts, together * inner[0], inner[1]) if is_fused else inner
            if (tensor := tensors.get(key)) is not None:
                before = together * index[1] + (name == "expert_up") if is_fused else 0
                start = tensor.start + before * math.prod(inner) * tensor.itemsize
                parts[index] = replace(tensor, start=start, shape=inner)
        found[name] = StoredWeight(weight.shape, is_transposed, parts)
    _require_exactly(folder, expected, tensors)
    return found


def _templates(tensors: Collection[str]) -> dict[str, str]:
    """The spelling that the files use, which depends on the release that wrote them as well as on the family."""

    def is_used(part: str) -> bool:
        return any(f".{part}" in name for name in tensors)

    block = names.MIXTRAL_BLOCK if is_used(names.MIXTRAL_BLOCK) else names.BLOCK
    others = (each for each in (names.FUSED, names.MIXTRAL_PROJECTIONS) if is_used(each[0]))
    return names.templates(block, next(others, names.PROJECTIONS))


def _tensors(folder: Folder) -> dict[str, Tensor]:
    # As in transformers, the single file wins.
    if (tensors := read_header(folder, WEIGHTS)) is not None:
        return tensors
    files = _shards(folder)
    tensors = {}
    for file, listed in zip(files, concurrently(lambda file: read_header(folder, file), files), strict=True):
        if listed is None:
            raise ConfigError(f"{folder.path(file)} is missing, though {INDEX} lists it. Get that file.")
        if twice := sorted(listed.keys() & tensors.keys()):
            raise ConfigError(
                f"{folder.path(file)} and {tensors[twice[0]].file} both hold {twice[0]}. Get the model's files again."
            )
        tensors |= listed
    return tensors


def _shards(folder: Folder) -> list[str]:
    index = folder.read_json(INDEX)
    if index is None:
        raise ConfigError(
            f"{folder.url} has a {CONFIG}, but neither {WEIGHTS} nor {INDEX}. grug reads no PyTorch pickles: "
            "save the model as safetensors. For its architecture alone, use trainer.model.from."
        )
    places = index.get("weight_map")
    if not isinstance(places, dict) or not all(map(_is_inside, places.values())):
        raise ConfigError(f"{folder.path(INDEX)} has no weight_map of files in its own folder. Get that file again.")
    return sorted(set(places.values()))


def _is_inside(file: object) -> bool:
    return isinstance(file, str) and file.isprintable() and not {"", ".", ".."} & set(file.split("/"))


def _require_exactly(folder: Folder, expected: Mapping[str, tuple[int, ...]], tensors: Mapping[str, Tensor]) -> None:
    faults = {
        "missing": [name for name in expected if name not in tensors],
        "left over": [name for name in tensors if name not in expected],
        "of another shape": [
            f"{name} is {list(tensors[name].shape)} instead of {list(shape)}"
            for name, shape in expected.items()
            if name in tensors and tensors[name].shape != shape
        ],
    }
    lines = [
        f"  {count(len(found), 'tensor')} {fault}: {', '.join(found[:_EXAMPLES])}{', ...' if found[_EXAMPLES:] else ''}"
        for fault, found in faults.items()
        if found
    ]
    if lines:
        raise ConfigError(
            f"The weights in {folder.url} are not those that its {CONFIG} describes:",
            *lines,
            "Use the files of one whole model, as transformers saves it for causal language modelling.",
        )
