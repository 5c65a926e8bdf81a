"""From submission to the first step, and from a killed worker to the next, beside Ray Train's JaxTrainer."""

import argparse
import contextlib
import os
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import psutil
from measure import GRUG, interleaved
from restart_trainers import SAVE_EVERY, STEPS

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.cluster import Node, RayCluster, can_bridge
from support.harness import eventually

TRAINERS = Path(__file__).with_name("restart_trainers.py")
CLIENT = "import sys; from ray.job_submission import JobSubmissionClient; client = JobSubmissionClient(sys.argv[1])\n"
STOP = """
import time
for job in client.list_jobs():
    while job.submission_id and not client.get_job_status(job.submission_id).is_terminal():
        client.stop_job(job.submission_id)
        time.sleep(0.2)
"""
# By default Ray Train looks at its workers every 2 s.
PEER_ENV = {"RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.1", "JAX_PLATFORMS": "cpu"}


class Step(NamedTuple):
    ended: float
    pid: int
    number: int


class Times(NamedTuple):
    start: float
    restart: float


def steps(folder: Path, rank: int) -> list[Step]:
    notes = folder / f"rank-{rank}"
    lines = notes.read_text().split("\n")[:-1] if notes.exists() else []
    return [Step(float(ended), int(pid), int(number)) for ended, pid, number in map(str.split, lines)]


def on_client(cluster: RayCluster, command: Sequence[str], cwd: Path) -> None:
    env = os.environ | cluster.client_env
    done = subprocess.run([*cluster.client, *command], cwd=cwd, env=env, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stdout + done.stderr)


def submit_grug(cluster: RayCluster, folder: Path) -> list[str]:
    settings = [f"run.dir={folder}/run", f"run.steps={STEPS}", f"checkpoint.every_steps={SAVE_EVERY}"]
    settings += ["cluster.nodes=2", "cluster.processes_per_node=1", "cluster.devices_per_process=1", "mesh.expert=2"]
    return [*GRUG, "submit", "tiny", *settings, "--address", cluster.url, "--", "python", TRAINERS.name, "grug", folder]


def submit_peer(packages: Path | None, cluster: RayCluster, folder: Path) -> list[str]:
    runtime_env = {"working_dir": ".", "env_vars": PEER_ENV | ({"PYTHONPATH": str(packages)} if packages else {})}
    call = f"client.submit_job(entrypoint='python {TRAINERS.name} ray {folder}', runtime_env={runtime_env!r})"
    return [sys.executable, "-c", CLIENT + call, cluster.url]


def timeline(cluster: RayCluster, since: float) -> str:
    """When each process that now runs on the cluster began, in seconds after `since`."""
    # psutil's own time of boot is rounded to a second.
    origin = since - (time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)) + psutil.boot_time()
    births = []
    for node in (cluster.head, *cluster.nodes):
        for process in node.processes():
            with contextlib.suppress(psutil.Error):
                words = [Path(word).name for word in process.cmdline() if word]
                births.append((process.create_time() - origin, node.host, " ".join(words)[:60]))
    return "\n".join(f"  {at:5.2f} s  {host:5}  {name}" for at, host, name in sorted(births) if at > 0)


def trial(submit: partial[list[str]], cluster: RayCluster, root: Path) -> Times:
    folder = Path(tempfile.mkdtemp(dir=root))
    began = time.time()
    on_client(cluster, submit(folder), root / "code")
    eventually(lambda: len(steps(folder, 1)) >= 2.5 * SAVE_EVERY, "two checkpoints")
    before = steps(folder, 0)[0]
    print(f"after the submission:\n{timeline(cluster, began)}")
    killed = time.time()
    os.kill(steps(folder, 1)[0].pid, signal.SIGKILL)
    after = eventually(lambda: next((s for s in steps(folder, 0) if s.pid != before.pid), None), "the restart")
    print(f"after the kill:\n{timeline(cluster, killed)}")
    if after.number == 1:
        raise SystemExit("it started again from step 1, and not from a checkpoint")
    on_client(cluster, [sys.executable, "-c", CLIENT + STOP, cluster.url], root)
    times = Times(before.ended - began, after.ended - killed)
    print(f"{submit.func.__name__}: first step {times.start:.2f} s, restart {times.restart:.2f} s", flush=True)
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--peer-packages", type=lambda text: Path(text).resolve(), help="holds pandas and pyarrow")
    options = parser.parse_args()
    if not can_bridge():
        raise SystemExit("this needs network namespaces, which are not allowed here")
    with tempfile.TemporaryDirectory() as name, RayCluster(name, workers=[Node(), Node()], jobs=True) as cluster:
        root = Path(name)
        (root / "code").mkdir()
        shutil.copy(TRAINERS, root / "code")
        # A cluster's first job also pays for starting the Jobs API's agent.
        warm = "job = client.submit_job(entrypoint='true')\nwhile not client.get_job_status(job).is_terminal(): pass"
        on_client(cluster, [sys.executable, "-c", CLIENT + warm, cluster.url], root)
        submits = {"grug": partial(submit_grug, cluster), "peer": partial(submit_peer, options.peer_packages, cluster)}
        cases = {case: partial(trial, submit, cluster, root) for case, submit in submits.items()}
        results = interleaved(cases, options.repeats)
    for measure in Times._fields:
        pairs = zip(results["grug"], results["peer"], strict=True)
        ratios = [getattr(ours, measure) / getattr(theirs, measure) for ours, theirs in pairs]
        print(f"{measure}: {statistics.median(ratios):.2f}x JaxTrainer's time ({min(ratios):.2f} to {max(ratios):.2f})")


if __name__ == "__main__":
    main()
