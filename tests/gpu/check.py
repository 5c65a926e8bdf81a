"""Runs grug on one GPU, and prints a table of figures. It needs no Ray, network or pytest.

scripts/test-optional gpu [--rehearse]

With --rehearse, a small model takes the same steps on a CPU. That tests this file, and says nothing about a GPU.
"""

import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from support.harness import LOCAL, SMALL_MODEL, Harness, eventually, program

from grug.config.loading import load
from grug.config.profiles import PROFILES
from grug.config.units import size
from grug.planning.plan import plan
from grug.text import allocator_text, columns

PROGRAMS = Path(__file__).parent / "programs"
ONE_DEVICE = [LOCAL, "cluster.processes_per_node=1", "cluster.devices_per_process=1", "mesh.expert=1"]
# 280M parameters, in arrays that are larger than a checkpoint's chunks.
MODEL = [
    "trainer.model={layers: 4, hidden: 1024, heads: 8, kv_heads: 4, head_dim: 128, vocab: 32000, experts: 16}",
    *("trainer.model.expert_hidden=1024", "trainer.model.remat=true", "trainer.data={batch: 16, sequence: 2048}"),
    "trainer.optimizer.learning_rate=5e-4",
    # So that a resumed run can be held to the very same losses.
    "env.XLA_FLAGS=--xla_gpu_deterministic_ops=true",
]
STEPS, SAVE_EVERY = 100, 40


def accelerator():
    """The settings for this machine's first GPU."""
    query = ["nvidia-smi", "--query-gpu=name,memory.total", "--format=csv,noheader,nounits"]
    try:
        name, mebibytes = subprocess.check_output(query, text=True).splitlines()[0].rsplit(", ", 1)
    except (OSError, subprocess.CalledProcessError, IndexError):
        sys.exit("nvidia-smi finds no GPU. Run this on a machine with one, or try it on a CPU with --rehearse.")
    known = max((each for each in PROFILES if each in name.lower()), key=len, default=None)
    other = ["cluster.accelerator=other", "cluster.accelerator_profile.like=a100"]
    memory = f"cluster.accelerator_profile.device_memory={mebibytes}MiB"
    return name, [*([f"cluster.accelerator={known}"] if known else other), memory]


class Checks:
    """Each check yields rows of the table, as (name, figures), and asserts what must hold."""

    def __init__(self, cli, words, has_gpu):
        self.cli, self.words, self.has_gpu = cli, words, has_gpu
        self.unbroken = {}
        (cli.folder / "held-out.txt").write_text("A function returns a value to its caller. " * 200)

    def launch(self, name, *words):
        self.cli.run_dir = str(self.cli.folder / name)
        cache = f"recovery.compile_cache={self.cli.folder}/programs"
        return self.cli.launch(
            *self.words, cache, f"checkpoint.every_steps={SAVE_EVERY}", "checkpoint.keep_last=1", *words
        )

    def gap(self):
        """The largest between this run's losses and the unbroken run's."""
        return max(abs(loss - self.unbroken[step]) for step, loss in self.cli.losses() if step in self.unbroken)

    def train(self):
        self.launch("unbroken", f"run.steps={STEPS}", "trainer.eval.paths=held-out.txt").finish()
        report, self.unbroken = self.cli.report(), dict(self.cli.losses())
        steps, held_out = report["steps"], report["metrics"]["eval_loss"]["value"]
        mfu = [step["mfu"] for step in steps if "mfu" in step]
        speed = f"{1000 * statistics.median(step['seconds'] for step in steps):.0f} ms a step"
        speed += f", MFU {statistics.median(mfu):.1%}" if mfu else ""
        yield "train", f"loss {self.unbroken[1]:.2f} to {self.unbroken[STEPS]:.2f}, held out {held_out:.2f}; {speed}"
        yield "save", _save_text(report["saves"][-1])
        yield "allocator", allocator_text(allocator := self.cli.status()["workers"][0]["allocator"])
        assert self.unbroken[STEPS] < self.unbroken[1] - 1, "the loss has not fallen"
        assert allocator["kind"] == "jemalloc", "jemalloc is not in effect"

    def kill_and_resume(self):
        cli = self.cli
        # The same program as the unbroken run's, with too many steps to end before the signal comes.
        run = self.launch("broken", "run.steps=1e6", "recovery.snapshot_every_steps=10")
        run.expect("saved step")
        os.kill(cli.status()["workers"][0]["pid"], signal.SIGKILL)
        began = time.monotonic()
        eventually(lambda: (now := cli.status())["attempts"] == 2 and now["step"] > (now["resumed_from"] or 1e9))
        seconds = time.monotonic() - began
        cli("stop", cli.run_dir)
        run.finish(75)
        report = cli.report()
        waited = report["snapshots"]["median_blocked_seconds"]
        yield (
            "snapshot",
            f"{size(report['snapshots']['bytes'])}, training waited {waited:.3f} s",
        )
        yield "kill", f"training again within {seconds:.1f} s, from {report['recoveries'][0]['source']}"
        stopped_at = cli.saved_steps()[-1]
        cli("resume", cli.run_dir, f"run.steps={max(stopped_at + 5, STEPS)}")
        yield "resume", f"from the checkpoint of step {stopped_at}; losses differ by {self.gap():.2g} in {STEPS} steps"
        assert report["recoveries"][0]["source"] != "storage", "the restart did not use the snapshot"
        assert self.gap() == 0, "the losses are not those of the unbroken run"

    def offload(self):
        self.launch(
            "offload", "run.steps=5", "offload={optimizer: true, master_weights: true, activations: true}"
        ).finish()
        self.cli("resume", self.cli.run_dir, "run.steps=10")
        report = self.cli.report()
        yield (
            "offload",
            f"{1000 * report['steps'][-1]['seconds']:.0f} ms a step; over a resume, losses differ by {self.gap():.2g}",
        )
        yield "offloaded save", _save_text(report["saves"][-1])
        assert self.gap() < 0.05, "the losses are not those of the run without offload"

    def dropless(self):
        words = ["trainer.model={capacity_factor: null, attend_across_documents: false}", "trainer.data.end_token=0"]
        self.launch(
            "dropless", "run.steps=20", "checkpoint.at_end=false", "trainer.data.microbatches=2", *words
        ).finish()
        first, *_, last = self.cli.report()["steps"]
        took = f"{1000 * last['seconds']:.0f} ms a step"
        yield (
            "dropless",
            f"in 2 microbatches, by document: loss {first['loss']:.2f} to {last['loss']:.2f}, {took}",
        )
        assert last["loss"] < first["loss"] - 0.5 and last["dropped"] == 0

    def out_of_memory(self):
        self.launch("oom", "faults.max_restarts=0", *program(PROGRAMS / "too_large.py")).finish(1)
        failure = self.cli.status()["failure"]
        yield (
            "out of memory",
            f"reported as {failure['kind']} in {failure['memory']} memory, for {size(failure['bytes'] or 0)}",
        )
        assert (failure["kind"], failure["memory"]) == ("oom", "device")

    def in_one_process(self):
        # Autotuning's scratch would count in the peak.
        words = ["tiny", *self.words, "env.XLA_FLAGS=--xla_gpu_autotune_level=0"]
        worker = plan(load(words[0], words[1:], shell={})).workers[0].env
        env = self.cli.env | {name: text for name, text in worker.items() if name.startswith(("XLA_", "JAX_"))}
        done = subprocess.run(
            [sys.executable, PROGRAMS / "measure.py", *words], env=env, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        found = json.loads(done.stdout.splitlines()[-1])
        yield (
            "attention",
            "error beside plain: {:.2%} causal, {:.2%} by document, {:.2%} in pieces".format(*found["attention"]),
        )
        yield "host copies", "{} from the device, {} from pinned memory".format(*found["copies"])
        if self.has_gpu:
            fit = self.cli.json("plan", *words, "--fit")["fit"]
            estimate = sum(item["bytes"] for item in fit["items"])
            peak = size(found["peak"])
            yield (
                "--fit",
                f"{fit['method']} {size(fit['device_bytes'])}, by shapes {size(estimate)}, measured {peak}",
            )
            assert abs(fit["device_bytes"] / found["peak"] - 1) < 0.15, "--fit is more than 15% from the peak"
        assert max(found["attention"]) < 0.03, "fused attention does not agree with the plain one"
        assert found["copies"] == [1, 1], "a save copies more than once"


def _save_text(save):
    return f"{size(save['bytes'])} in {save['total_seconds']:.2f} s; training waited {save['blocked_seconds']:.2f} s"


def main(rehearse):
    began, rows, failures = time.monotonic(), [], []
    name, hardware = ("a CPU, as a rehearsal", []) if rehearse else accelerator()
    with tempfile.TemporaryDirectory() as folder, Harness(folder) as cli:
        checks = Checks(cli, [*ONE_DEVICE, *hardware, *(SMALL_MODEL if rehearse else MODEL)], not rehearse)
        for check in (
            checks.train,
            checks.kill_and_resume,
            checks.offload,
            checks.dropless,
            checks.out_of_memory,
            checks.in_one_process,
        ):
            print(f"{time.monotonic() - began:4.0f} s  {check.__name__}", file=sys.stderr, flush=True)
            try:
                rows.extend(check())
            except Exception as error:  # Time on a GPU is scarce, so the other checks still run.
                failures.append(f"{check.__name__} failed: {type(error).__name__}: {str(error)[-3000:]}")
                rows.append((check.__name__, "FAILED"))
                for process in cli.survivors():
                    process.kill()
    print(*failures, f"On {name}, in {time.monotonic() - began:.0f} s:", *columns(rows), sep="\n")
    return 1 if failures else 0


if __name__ == "__main__":
    if sys.argv[1:] not in ([], ["--rehearse"]):
        sys.exit(__doc__)
    sys.exit(main(rehearse=bool(sys.argv[1:])))
