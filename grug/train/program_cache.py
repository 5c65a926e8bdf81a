"""Loads the compiled step without tracing it, which takes longer than the rest of a restart together.

Nothing then sees the program, so the key has to cover all that makes it: the source, the config, the flags and the
devices. Where any of that differs, the step is traced, and the compile cache goes by the program itself.
"""

import hashlib
import json
import os
import pickle
import sys
import time
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import jax
import jaxlib
import numpy as np
from jax.experimental import serialize_executable
from jax.sharding import Mesh

from grug.config.env.compilation import FLAG_VARIABLES
from grug.config.schema import LaunchConfig
from grug.train.step import Training
from grug.worker.exchange import exchange
from grug.worker.link import site_module

_SOURCES = ("grug", "jax", "optax")


def source_digest() -> str:
    """Call it right after the imports. The files may change while a standby waits, and its code would not."""
    digest = hashlib.sha256(f"{sys.version} {jaxlib.__version__} {np.__version__}".encode())
    for name, module in sorted(sys.modules.copy().items()):
        if name.partition(".")[0] in _SOURCES and (file := getattr(module, "__file__", None)):
            digest.update(name.encode() + Path(file).read_bytes())
    return digest.hexdigest()


def compiled_step(training: Training, config: LaunchConfig, mesh: Mesh, source: str) -> Callable[..., Any]:
    """All ranks call it together."""
    cache = site_module("_grug_compile_cache")
    # Profile-guided estimation compiles again by itself, which only a jitted function does.
    if not cache.is_in_use() or jax.config.values["jax_enable_pgle"]:
        return training.step
    key = _key(config, mesh, f"{source} {training.model.end_token}")
    step = _load(cache.load(key), mesh)
    # Ranks may compile only all together, since on GPUs they share out the autotuning.
    if not exchange("step_missing", step is None) and step is not None:
        cache.count(True)
        return step
    del step
    began, lowered = time.monotonic(), training.step.lower(*training.abstract_inputs())
    hits, compiled = cache.hits(), lowered.compile()
    if cache.hits() > hits:
        # Serializing a program that was itself loaded leaves out its kernels, at least on CPUs, with no error.
        return compiled
    try:
        cache.store(key, pickle.dumps(serialize_executable.serialize(compiled)), time.monotonic() - began)
    except (ValueError, NotImplementedError, RuntimeError, TypeError, pickle.PicklingError):
        # Then each start traces it, and finds it in the cache by its text.
        return compiled
    return compiled


def _load(entry: bytes | None, mesh: Mesh) -> Callable[..., Any] | None:
    if entry is None:
        return None
    try:
        serialized, inputs, outputs = pickle.loads(entry)
        return serialize_executable.deserialize_and_load(serialized, inputs, outputs, None, list(mesh.devices.flat))
    except Exception:  # Unpickling can fail in any way, and each is a miss.
        return None


def _key(config: LaunchConfig, mesh: Mesh, source: str) -> str:
    devices = list(mesh.devices.flat)
    client, trainer = devices[0].client, config.trainer
    made_of = [
        source,
        [asdict(trainer.model), asdict(trainer.optimizer), asdict(config.offload)],
        [trainer.data.batch, trainer.data.sequence, trainer.data.microbatches],
        [config.cluster.accelerator, config.cluster.nodes, config.cluster.slices, config.cluster.topology],
        [os.environ.get(name) for name in FLAG_VARIABLES],
        jax.config.values,
        [client.platform, client.platform_version, list(mesh.shape.items())],
        [(each.id, each.process_index, each.device_kind, getattr(each, "coords", None)) for each in devices],
        # As in JAX's own key, a program for CPUs belongs to one process.
        jax.process_index() if client.platform == "cpu" else None,
    ]
    return "grug-step-" + hashlib.sha256(json.dumps(made_of, sort_keys=True, default=repr).encode()).hexdigest()
