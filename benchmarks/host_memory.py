"""The forecast of host memory beside the measured peak, for CPU runs that differ in every way that it considers."""

import json
import subprocess
import sys
import tempfile

from measure import GRUG

SMALL = "trainer.model.hidden=256 trainer.model.expert_hidden=512 trainer.model.layers=4"
LARGE = "trainer.model.hidden=512 trainer.model.expert_hidden=1024 trainer.model.layers=6"
ONE = "cluster.processes_per_node=1 mesh.expert=2"
FOUR = "cluster.processes_per_node=4 cluster.devices_per_process=1"
CASES = {
    "tiny": "",
    "small": SMALL,
    "small, 4 processes": f"{SMALL} {FOUR}",
    "large, 1 process": f"{LARGE} {ONE}",
    "large, staging 64 MiB": f"{LARGE} checkpoint.staging_per_process=64MiB",
    "large, optimizer offload": f"{LARGE} offload.optimizer=true",
    "small, 1 process, all offloads": f"{SMALL} {ONE} offload.optimizer=true offload.master_weights=true "
    "offload.activations=true",
    "small, long batch": f"{SMALL} trainer.data.batch=16 trainer.data.sequence=256",
    "deep, remat, decay 0": f"{SMALL} trainer.model.layers=12 trainer.model.remat=true trainer.data.sequence=256 "
    "allocator.dirty_decay_ms=0",
}
COMMON = "cluster.backend=local run.steps=6 checkpoint.every_steps=2 trainer.data.batch=4 trainer.data.sequence=32"


def main() -> None:
    for name, overrides in CASES.items():
        if sys.argv[1:] and name not in sys.argv[1:]:
            continue
        with tempfile.TemporaryDirectory() as folder:
            run = [*GRUG, "run", "tiny", f"run.dir={folder}", *COMMON.split(), *overrides.split()]
            subprocess.run(run, check=True, capture_output=True)
            memory = json.loads(subprocess.check_output([*GRUG, "report", folder, "--json"]))["host_memory"]
        forecast, measured = memory["peak_bytes_per_node"], memory["measured_bytes_per_node"]
        print(
            f"{name:32}forecast {forecast >> 20:5} MiB, measured {measured >> 20:5} MiB: {forecast / measured:.2f}x",
            flush=True,
        )


if __name__ == "__main__":
    main()
