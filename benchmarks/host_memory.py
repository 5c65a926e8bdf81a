"""The forecast of host memory beside the measured peak, for CPU runs that differ in every way that it considers.

Arguments name the cases to run, by default all. The forecast depends on the JAX that is installed, so run this with
.venv's Python and with .tools/newest's.
"""

import json
import subprocess
import sys
import tempfile
from importlib.metadata import version

from measure import GRUG


def model(**settings: object) -> str:
    return " ".join(f"trainer.model.{name}={value}" for name, value in settings.items())


def batch(rows: int, sequence: int) -> str:
    return f"trainer.data.batch={rows} trainer.data.sequence={sequence}"


SMALL = model(hidden=256, expert_hidden=512, layers=4)
LARGE = model(hidden=512, expert_hidden=1024, layers=6)
ONE = "cluster.processes_per_node=1 mesh.expert=2"
FOUR = "cluster.processes_per_node=4 cluster.devices_per_process=1"
OFFLOADS = "offload.optimizer=true offload.master_weights=true offload.activations=true"
# The forecast's constants come from these.
FITTED = {
    "smallest": f"{model(hidden=32, expert_hidden=32, layers=1)} {batch(8, 16)} {ONE}",
    "tiny": "",
    "tiny-x3": f"{model(hidden=192, expert_hidden=384, layers=4)} {batch(16, 64)}",
    "small": SMALL,
    "small-4-processes": f"{SMALL} {FOUR}",
    "small-long-batch": f"{SMALL} {batch(16, 256)}",
    "large-1-process": f"{LARGE} {ONE}",
    "large-little-staging": f"{LARGE} checkpoint.staging_per_process=64MiB",
    "large-vocabulary": f"{model(hidden=224, expert_hidden=256, layers=2, vocab=16384)} {batch(8, 128)}",
    "vocabulary-short-batch": model(hidden=224, expert_hidden=256, layers=2, vocab=32768),
    "deep-remat-no-decay": f"{SMALL} {model(layers=12, remat='true')} {batch(4, 256)} allocator.dirty_decay_ms=0",
}
# No constant may be tuned on these.
HELD_OUT = {
    "tiny-x2": f"{model(hidden=128, expert_hidden=320, layers=3)} {batch(16, 64)}",
    "many-experts": f"{model(hidden=320, expert_hidden=256, layers=5, experts=16, top_k=4)} {batch(8, 64)}",
    "larger-vocabulary": f"{model(hidden=160, expert_hidden=320, layers=3, vocab=32768)} {batch(4, 96)}",
    "one-layer": f"{model(hidden=96, expert_hidden=192, layers=1)} {batch(8, 64)}",
    "dropless": f"{model(hidden=160, expert_hidden=448, layers=3, capacity_factor='null')} {batch(8, 96)}",
    "shared-expert": f"{model(hidden=448, expert_hidden=768, layers=4, shared_experts=1)} {batch(4, 64)}",
    "all-offloads": f"{SMALL} {ONE} {OFFLOADS}",
    "optimizer-offload": f"{LARGE} offload.optimizer=true",
    "no-decay": f"{model(hidden=176, expert_hidden=352, layers=3)} {batch(8, 64)} allocator.dirty_decay_ms=0",
    "remat": f"{model(hidden=144, expert_hidden=288, layers=8, remat='true')} {batch(4, 192)}",
    "narrow-deep": f"{model(hidden=80, expert_hidden=240, layers=7)} {batch(8, 48)}",
    "wide-shallow": f"{model(hidden=384, expert_hidden=640, layers=2)} {batch(8, 80)}",
    "tiny-x4": f"{model(hidden=208, expert_hidden=416, layers=5)} {batch(12, 64)}",
    "four-processes": f"{model(hidden=112, expert_hidden=384, layers=3)} {batch(8, 64)} {FOUR}",
    "gpt2-vocabulary": f"{model(hidden=128, expert_hidden=256, layers=2, vocab=50304)} {batch(8, 48)}",
    "vocabulary-1-process": f"{model(hidden=288, expert_hidden=384, layers=3, vocab=24576)} {batch(4, 64)} {ONE}",
    "vocabulary-4-processes": f"{model(hidden=192, expert_hidden=192, layers=2, vocab=12288)} {batch(8, 96)} {FOUR}",
    "narrow-vocabulary": f"{model(hidden=96, expert_hidden=320, layers=4, vocab=40960)} {batch(8, 64)}",
    "wide-vocabulary": f"{model(hidden=352, expert_hidden=352, layers=2, vocab=8192)} {batch(8, 80)}",
    "narrow-1-process": f"{model(hidden=176, expert_hidden=256, layers=2, vocab=20480)} {batch(8, 64)} {ONE}",
}
COMMON = f"cluster.backend=local run.steps=6 checkpoint.every_steps=2 {batch(4, 32)}"


def main() -> None:
    cases = FITTED | HELD_OUT
    if unknown := set(sys.argv[1:]) - set(cases):
        raise SystemExit(f"There is no case {min(unknown)}. Choose from {', '.join(cases)}.")
    print(f"JAX {version('jax')}", flush=True)
    for name in sys.argv[1:] or cases:
        with tempfile.TemporaryDirectory() as folder:
            run = [*GRUG, "run", "tiny", f"run.dir={folder}", *COMMON.split(), *cases[name].split()]
            subprocess.run(run, check=True, capture_output=True)
            memory = json.loads(subprocess.check_output([*GRUG, "report", folder, "--json"]))["host_memory"]
        forecast, measured = memory["peak_bytes_per_node"], memory["measured_bytes_per_node"]
        print(
            f"{name:24}{'fitted' if name in FITTED else 'held out':10}"
            f"forecast {forecast >> 20:5} MiB, measured {measured >> 20:5} MiB: {forecast / measured:.2f}x",
            flush=True,
        )


if __name__ == "__main__":
    main()
