"""The step's memory according to the TPU compiler, which is libtpu."""

import importlib.util
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass

from grug.config.resolved import Resolved
from grug.errors import ConfigError
from grug.fit.asking import ask_compiler, first_line

_OFFLINE = {
    # libtpu otherwise asks the cloud's metadata service what it runs on. The answers do not reach the compiler.
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_ACCELERATOR_TYPE": "v4-8",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_WORKER_ID": "0",
    # It otherwise takes the lock in /tmp that a run on this machine needs.
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
}

_SIZE = r"(?P<number>[0-9.]+)(?P<unit>[KMGTPE]?)"
_OUT_OF_MEMORY = (
    rf"out of memory on HBM, the total memory required[^(]*\({_SIZE}",
    rf"out of memory in memory space hbm\. Used {_SIZE}",
    r"Allocation \(size=(?P<number>[0-9]+)(?P<unit>)\) would exceed memory (?!.*space=[vs]mem)",
)


@dataclass(frozen=True)
class Compiled:
    """The compiler's figures for one device."""

    device_bytes: int
    device_limit_bytes: int
    refusal: str | None = None
    """The compiler's out-of-memory error."""


def compile_step(resolved: Resolved, worker_env: Mapping[str, str]) -> Compiled:
    if not (os.environ.get("TPU_LIBRARY_PATH") or importlib.util.find_spec("libtpu")):
        raise ConfigError(
            "--fit compiles for a TPU with libtpu, which is not installed. It needs Linux on x86-64, and no TPU: "
            "pip install 'grug-launch[tpu]'"
        )
    config, answer = resolved.config, ask_compiler(resolved, worker_env, _OFFLINE)
    if "refusal" not in answer:
        return Compiled(answer["bytes"], answer["limit"])
    refusal = first_line(answer["refusal"])
    if (needed := bytes_refused(answer["refusal"])) is None:
        raise ConfigError(
            f"The step does not compile for {config.cluster.accelerator} {config.cluster.topology}: {refusal}",
            _advice(refusal),
        )
    return Compiled(needed, answer["limit"], refusal)


def bytes_refused(error: str) -> int | None:
    """What an error says that the step needs of the chip's main memory, or None if it is about something else."""
    for pattern in _OUT_OF_MEMORY:
        if match := re.search(pattern, error):
            return round(float(match["number"]) * 1024 ** " KMGTPE".index(match["unit"] or " "))
    return None


def _advice(refusal: str) -> str:
    if "mosaic" in refusal.lower() or "splash" in refusal.lower():
        return "Set trainer.model.attention=plain."
    if "vmem" in refusal.lower():
        return "Change --xla_tpu_scoped_vmem_limit_kib in env.LIBTPU_INIT_ARGS."
    if "ragged" in refusal.lower():
        return "Set trainer.model.dropless_dispatch=rounds."
    return "The run would fail in the same way. Check env.LIBTPU_INIT_ARGS and env.XLA_FLAGS."
