"""Installs the peers, and runs the workload once through one writer."""

import importlib.metadata
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from measure import GRUG

from grug.hostmem.allocator import find_jemalloc

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
EVERY = 100
MARIN_MALLOC_CONF = "background_thread:true,dirty_decay_ms:0,muzzy_decay_ms:0,narenas:2"
ON_FOUR_DEVICES = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "4"}


def call(command: Sequence[object], **env: str) -> str:
    done = subprocess.run(list(map(str, command)), env=os.environ | env, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{' '.join(map(str, command))} exited with {done.returncode}:\n{(done.stdout + done.stderr)[-3000:]}")
    return done.stdout


@cache
def levanter_python() -> str:
    return call([ROOT / "scripts/install-levanter"]).strip()


@cache
def orbax_python() -> str:
    pins = [f"{name}=={importlib.metadata.version(name)}" for name in ("orbax-checkpoint", "jax", "jaxlib")]
    return call([ROOT / "scripts/install-peer", "orbax", *pins], PYTHON=sys.executable).strip()


def run_case(
    writer: str, *overrides: str, mib: int = 512, saves: int = 10, linger: int = 0, restore: bool = False
) -> dict[str, float]:
    (ROOT / ".tools").mkdir(exist_ok=True)
    # Beside the checkout, since /tmp may be memory.
    with tempfile.TemporaryDirectory(prefix="saves-", dir=ROOT / ".tools") as folder:
        figures: dict[str, float] = {}
        for job in ["train", *["restore"] * restore]:
            if job == "restore":
                _leave_page_cache(Path(folder))
            words = [HERE / "workload.py", writer, job, folder, mib, saves, EVERY, linger]
            cluster = ["cluster.backend=local", "cluster.processes_per_node=1", "cluster.devices_per_process=4"]
            if writer == "grug":
                cadence = [f"run.steps={(saves + 1) * EVERY - 1}", f"checkpoint.every_steps={EVERY}"]
                run = ["run", "tiny", f"run.dir={folder}/run", *cluster, *cadence, "checkpoint.at_end=false"]
                # No peer deletes a checkpoint either.
                run += [f"checkpoint.keep_last={saves}"]
                call([*GRUG, *run, *overrides, "--", sys.executable, *words])
            elif writer == "levanter" and overrides:
                run = ["run", "tiny", f"run.dir={folder}/run", *cluster, *overrides]
                call([*GRUG, *run, "--", levanter_python(), *words], MARIN_PREFIX=folder)
            elif writer == "levanter":
                allocator = {"LD_PRELOAD": find_jemalloc(None), "MALLOC_CONF": MARIN_MALLOC_CONF}
                call([levanter_python(), *words], **ON_FOUR_DEVICES, **allocator, MARIN_PREFIX=folder)
            else:
                call([orbax_python(), *words], **ON_FOUR_DEVICES)
            figures |= json.loads(Path(folder, f"{job}.json").read_text())
    os.sync()
    return figures


def _leave_page_cache(folder: Path) -> None:
    os.sync()
    for path in folder.rglob("*"):
        if path.is_file():
            with path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
