"""Checks that a checkpoint can be a Hugging Face model, and writes it as one."""

import contextlib
import json
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from grug.checkpoint.arrays.grid import Box
from grug.checkpoint.arrays.loading import Loader
from grug.checkpoint.arrays.manifest import Leaf, read_manifest
from grug.config.schema import LaunchConfig
from grug.config.units import size
from grug.errors import ConfigError
from grug.huggingface.export import destination
from grug.huggingface.export.model_config import inexpressible, model_config, model_type_of
from grug.huggingface.export.tokenizer import ExportedTokenizer
from grug.huggingface.export.weights import SHARD_BYTES, ShardWriter, plan_shards
from grug.pretrained.base import INDEX
from grug.shapes import weights
from grug.storage import Store

DTYPES = ("float32", "bfloat16", "float16")


class Exporter:
    """One checkpoint, at `key` in `store`, and the config that saved it. Raises ConfigError if it is no such model."""

    def __init__(self, store: Store, key: str, config: LaunchConfig) -> None:
        place, model = store.path(key), config.trainer.model
        if config.run.command is not None:
            raise ConfigError(
                f"{place} was saved by a command of your own, and grug export knows only the built-in trainer's model. "
                "Read its arrays with grug.restore."
            )
        self._config, self._loader = config, Loader(store, key)
        saved = {leaf.folder: leaf for leaf in read_manifest(store, key).leaves}
        self._leaves = {
            name.removeprefix("params."): leaf for name, leaf in saved.items() if name.startswith("params.")
        }
        shapes = {name: leaf.shape for name, leaf in self._leaves.items()}
        if shapes != {name: weight.shape for name, weight in weights(model).items()} or "router_bias" not in saved:
            raise ConfigError(
                f"{place} does not hold the weights that its launch's config describes. Use another step."
            )
        problems = list(inexpressible(model))
        if self._is_nonzero(saved["router_bias"]):
            problems.append("router_bias, which trainer.model.router_bias_rate has moved from 0: none has such a bias")
        if problems:
            raise ConfigError(
                f"{place} is no Mixtral, Qwen3-MoE or OLMoE model, because of:",
                *(f"  {problem}" for problem in problems),
                "Read its arrays with grug.restore.",
            )
        self.model_type = model_type_of(model)

    def write(
        self,
        out: Store,
        tokenizer: ExportedTokenizer,
        dtype: str | None,
        say: Callable[[str], None],
        shard_bytes: int = SHARD_BYTES,
    ) -> int:
        """Returns the bytes of the weights."""
        trainer, dtype = self._config.trainer, dtype or self._leaves["embedding"].dtype
        shards = plan_shards(weights(trainer.model), self._leaves, self.model_type, dtype, shard_bytes)
        total = sum(band.box.size for bands in shards.values() for band in bands) * np.dtype(dtype).itemsize
        small = dict(tokenizer.files)
        if len(shards) > 1:
            places = {name: file for file, bands in shards.items() for band in bands for name in band.tensors}
            small[INDEX] = _json({"metadata": {"total_size": total}, "weight_map": dict(sorted(places.items()))})
        positions = max(trainer.data.sequence, tokenizer.positions)
        config = _json(model_config(trainer.model, dtype, positions, tokenizer.token_ids))
        with (
            destination.filling(out, [*shards, *small], config, say),
            contextlib.closing(ShardWriter(self._loader, dtype)) as writer,
        ):
            for file, bands in shards.items():
                say(f"writing {file}, {size(writer.size(bands))}")
                out.upload(file, writer.size(bands), partial(writer.pieces, bands))
            for file, data in small.items():
                out.upload(file, len(data), partial(_whole, data))
        return total

    def _is_nonzero(self, leaf: Leaf) -> bool:
        whole, values = Box.whole(leaf.shape), np.empty(leaf.shape, leaf.dtype)
        for chunk in whole.cells(leaf.chunk):
            self._loader.read_chunk(leaf, chunk, {whole: values}, shared=True)
        return bool(values.any())


def _json(data: Mapping[str, Any]) -> bytes:
    return json.dumps(data, indent=2).encode() + b"\n"


def _whole(data: bytes) -> list[memoryview]:
    return [memoryview(data)]
