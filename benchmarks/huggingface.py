"""Times importing and exporting a Hugging Face model against copying its files, and measures the memory of each.

Every case is a process of its own, and starts with none of its input in the page cache unless --warm is given. The copy
is `cp -r` and then `sync` of the copied files, since an export is durable when it ends. The import runs what a worker
does, on four CPU devices; its memory is the peak beyond the weights themselves. Two more cases show what no reader or
writer could avoid: filling those devices with zeros, and starting Python for the export.
"""

import argparse
import json
import os
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from measure import GRUG, Cost, cost_of, interleaved, judge, spread

# A layer takes 52 MiB in float32.
MODEL = {"hidden": 1024, "heads": 8, "kv_heads": 2, "head_dim": 64, "experts": 4, "expert_hidden": 1024, "vocab": 1024}
LAYERS = {"200 MiB": 4, "1 GiB": 20, "2 GiB": 40}
SELF = (sys.executable, __file__)
TARGET = 1.5


def on_four_devices(*overrides: str) -> tuple:
    os.environ.update(JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="4")
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    from support.meshes import mesh_of

    import grug

    return grug.load("tiny", overrides), mesh_of(data=1, expert=4)


def save(run_dir: str, layers: str) -> None:
    sizes = [f"trainer.model.{name}={size}" for name, size in (MODEL | {"layers": layers}).items()]
    resolved, mesh = on_four_devices(f"run.dir={run_dir}", *sizes)
    from support.saved_run import save_run

    save_run(resolved, mesh)


def import_model(folder: str, only_zeros: bool = False) -> None:
    resolved, mesh = on_four_devices(f"trainer.model.from={folder}")
    import jax
    import psutil

    from grug.huggingface.source import open_source
    from grug.train.step import Training

    wanted = {
        f"params.{name}": like for name, like in Training(resolved.config, mesh).abstract_inputs()[0].params.items()
    }
    # A worker has compiled something by the time that it reads.
    jax.jit(lambda: jax.numpy.ones(3))().block_until_ready()
    before, began, cpu = psutil.Process().memory_info().rss, time.perf_counter(), time.process_time()
    if only_zeros:
        shardings = {name: like.sharding for name, like in wanted.items()}
        zeros = jax.jit(lambda: jax.tree.map(jax.numpy.zeros_like, wanted), out_shardings=shardings)
        arrays = jax.block_until_ready(zeros())
    else:
        arrays = open_source(folder, resolved.config).read(wanted)
    seconds, peak = time.perf_counter() - began, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    held = sum(shard.data.nbytes for array in arrays.values() for shard in array.addressable_shards)
    print(json.dumps([seconds, time.process_time() - cpu, (peak - before - held) / 2**20]))


def compare(scratch: Path, label: str, dtype: str, arguments: argparse.Namespace) -> None:
    run_dir, model, out = scratch / "run", scratch / dtype, scratch / "out"
    export = [*GRUG, "export", str(run_dir), "--dtype", dtype]
    subprocess.run([*export, str(model)], check=True, capture_output=True)

    def prepare(source: Path) -> None:
        shutil.rmtree(out, ignore_errors=True)
        os.sync()
        for path in filter(Path.is_file, source.rglob("*")):
            with open(path, "rb") as file:
                while arguments.warm and file.read(1 << 20):
                    pass
                if not arguments.warm:
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def timed(source: Path, *command: str) -> Cost:
        prepare(source)
        return cost_of(command)

    def in_worker(role: str) -> Cost:
        prepare(model)
        return Cost(*json.loads(subprocess.check_output([*SELF, role, str(model)])))

    copy = 'cp -r --reflink=never "$0" "$1"'
    cases = {
        "copy": lambda: timed(model, "sh", "-c", f'{copy} && sync "$1"/*', str(model), str(out)),
        "copy, with no sync": lambda: timed(model, "sh", "-c", copy, str(model), str(out)),
        "import": partial(in_worker, "import"),
        "zeros on the devices": partial(in_worker, "zeros"),
        "starting grug export": lambda: cost_of([sys.executable, "-c", "import grug.cli.main, grug.cli.export"]),
        "export": lambda: timed(run_dir, "sh", "-c", '"$@" 2>/dev/null', "sh", *export, str(out)),
    }
    results = interleaved(cases, arguments.repeats)
    print(f"\n{label} of weights, as {dtype} files of {sum(f.stat().st_size for f in model.iterdir()) >> 20:,} MiB")
    for name, costs in results.items():
        memory = f", {spread([cost.peak_mib for cost in costs])} MiB" if name in ("import", "export") else ""
        print(f"  {name}: {spread([cost.seconds for cost in costs])} s{memory}")
    seconds = {name: statistics.median(cost.seconds for cost in costs) for name, costs in results.items()}
    for name in ("import", "export"):
        judge(f"  {name} / copy", seconds[name] / seconds["copy"], TARGET)
    shutil.rmtree(model)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--size", action="append", choices=LAYERS)
    parser.add_argument("--dtype", action="append", choices=("float32", "bfloat16"))
    parser.add_argument("--warm", action="store_true", help="start each case with its input in the page cache")
    arguments = parser.parse_args()
    for label in arguments.size or LAYERS:
        with tempfile.TemporaryDirectory(prefix="grug-huggingface-") as scratch:
            subprocess.run([*SELF, "save", f"{scratch}/run", str(LAYERS[label])], check=True)
            for dtype in arguments.dtype or ("float32", "bfloat16"):
                compare(Path(scratch), label, dtype, arguments)


if __name__ == "__main__":
    roles = {"save": save, "import": import_model, "zeros": partial(import_model, only_zeros=True)}
    if role := roles.get(sys.argv[1] if sys.argv[1:] else ""):
        role(*sys.argv[2:])
    else:
        main()
