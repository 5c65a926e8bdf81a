"""What each offload switch does to one chip's memory, by the TPU compiler's analysis. It needs no TPU.

python benchmarks/offload.py [ROW ...]
"""

import sys
from pathlib import Path

import grug
from grug.config.hardware import mesh_sizes
from grug.shapes import state_bytes

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.tpu import step_memory

PRESET, SMALL_BATCH = "olmoe-1b-7b", "trainer.data.batch=4"
SWITCHES = ["optimizer", "master_weights", "activations"]
ROWS = {"none": [], **{switch: [switch] for switch in SWITCHES}, "all": SWITCHES}


def main(names: list[str]) -> None:
    if unknown := [name for name in names if name not in ROWS]:
        sys.exit(f"There is no row {unknown[0]}. Use {', '.join(ROWS)}.")
    config = grug.load(PRESET, [SMALL_BATCH]).config
    state = state_bytes(config, mesh_sizes(config.mesh, config.cluster.devices))
    sizes = dict(zip(SWITCHES, (state.optimizer, state.weights, state.activations), strict=True))
    print("| Offload | Its size, MiB | Device, MiB | Host, MiB | Device saving, as a share of the size |")
    print("|---|---|---|---|---|")
    baseline = None
    for name in (name for name in ROWS if name in names):
        peak = step_memory(PRESET, SMALL_BATCH, *(f"offload.{switch}=true" for switch in ROWS[name]))
        size = sum(sizes[switch] for switch in ROWS[name])
        share = f"{(baseline - peak['device']) / size:.0%}" if baseline else ""
        if name == "none":
            baseline = peak["device"]
        print(f"| {name} | {size >> 20:,} | {peak['device'] >> 20:,} | {peak['host'] >> 20:,} | {share} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:] or list(ROWS))
