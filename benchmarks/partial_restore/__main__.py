"""Restoring the weights alone from a checkpoint with Adam's moments, beside Orbax's partial restore.

python benchmarks/partial_restore [disk] [s3] [--mib N] [--repeats N]
"""

import argparse
import contextlib
import json
import os
import socket
import socketserver
import statistics
import subprocess
import sys
import tempfile
import threading
import uuid
from functools import partial
from pathlib import Path

HERE = Path(__file__).parent
sys.path += [str(HERE.parent), str(HERE.parents[1] / "tests")]
from measure import GRUG, interleaved, judge, spread  # noqa: E402
from support import s3  # noqa: E402

TARGET = 1.1
ONE_WORKER = ("cluster.backend=local", "cluster.processes_per_node=1", "cluster.devices_per_process=4", "run.steps=1")
NAMES = {
    "numpy": "grug.restore, as numpy",
    "like": "grug.restore, onto shardings",
    "init_only": "run.init_only",
    "fresh": "a new run, with no restore",
    "orbax": "Orbax",
}
Figures = dict[str, float]


class Relay(socketserver.ThreadingTCPServer):
    """Stands before a server on loopback, and counts every byte that it answers with."""

    daemon_threads = True
    request_queue_size = 128

    def __init__(self, port: int) -> None:
        super().__init__(("127.0.0.1", 0), socketserver.BaseRequestHandler)
        self.port, self.answers = port, list[int]()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def finish_request(self, client: socket.socket, _: object) -> None:
        with socket.create_connection(("127.0.0.1", self.port)) as server:
            threading.Thread(target=self.forward, args=(server, client, self.answers), daemon=True).start()
            self.forward(client, server, [])

    @staticmethod
    def forward(source: socket.socket, sink: socket.socket, sizes: list[int]) -> None:
        with contextlib.suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(1 << 20):
                sizes.append(len(data))
                sink.sendall(data)


def run_job(job: str, place: str, folder: Path, mib: int) -> Figures:
    (result := folder / "result.json").write_text("{}")
    command = [sys.executable, str(HERE / "job.py"), job, place, str(mib), str(result)]
    if job in ("save", "init_only", "fresh"):
        settings = [f"run.dir={place if job == 'save' else folder / uuid.uuid4().hex}"]
        settings += [f"run.init_from={place}", "run.init_only=[params]"] if job == "init_only" else []
        command = [*GRUG, "run", "tiny", *ONE_WORKER, *settings, "--", *command]
    ended = subprocess.run(command, capture_output=True, text=True)
    if ended.returncode:
        raise SystemExit(f"{job} failed:\n{ended.stdout}{ended.stderr}")
    return json.loads(result.read_text())


def from_cold_disk(job: str, place: str, folder: Path, mib: int) -> Figures:
    os.sync()
    for file in filter(Path.is_file, Path(place).rglob("*")):
        with file.open("rb") as opened:
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return run_job(job, place, folder, mib)


def on_disk(folder: Path, mib: int, repeats: int) -> None:
    ours, theirs = str(folder / "run"), str(folder / "orbax")
    run_job("save", ours, folder, mib)
    run_job("orbax-save", theirs, folder, mib)
    cases = {job: partial(from_cold_disk, job, theirs if job == "orbax" else ours, folder, mib) for job in NAMES}
    results, medians = interleaved(cases, repeats), {}
    for job, runs in results.items():
        medians[job] = {field: statistics.median(each[field] for each in runs) for field in runs[0]}
        read, disk, peak = (medians[job][field] / (mib << 20) for field in ("rchar", "read_bytes", "peak"))
        seconds = spread([each["seconds"] for each in runs])
        print(f"{NAMES[job]}: {seconds} s; of the weights' size: read {read:.4f}, disk {disk:.4f}, peak {peak:.2f}")
    for job in ("numpy", "like", "init_only"):
        judge(f"{NAMES[job]}: bytes read, to the weights'", medians[job]["rchar"] / (mib << 20), TARGET)
    print(f"time onto shardings, to Orbax's: {medians['like']['seconds'] / medians['orbax']['seconds']:.2f}")
    print(f"peak of run.init_only, to a new run's: {medians['init_only']['peak'] / medians['fresh']['peak']:.2f}")


def on_s3(folder: Path, mib: int, _: int) -> None:
    """Orbax reads no s3://, and the server shares the cores, so only bytes are counted."""
    (folder / "server").mkdir()
    with s3.running_server(folder / "server") as cloud, Relay(cloud.proxy.port) as relay:
        os.environ.update(cloud.env, AWS_ENDPOINT_URL=f"http://127.0.0.1:{relay.server_address[1]}")
        run_job("save", f"{cloud.url}/run", folder, mib)
        for job in ("numpy", "like", "init_only"):
            relay.answers.clear()
            run_job(job, f"{cloud.url}/run", folder, mib)
            judge(f"{NAMES[job]}: bytes from S3, to the weights'", sum(relay.answers) / (mib << 20), TARGET)
        relay.shutdown()


def main() -> None:
    parts = {"disk": on_disk, "s3": on_s3}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help="disk, s3, or by default both")
    parser.add_argument("--mib", type=int, default=256, help="of weights; the checkpoint is three times that")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    if unknown := set(options.parts) - set(parts):
        parser.error(f"there is no part {min(unknown)}. Use disk or s3")
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[name]
    os.environ.update(JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="4")
    for name in options.parts or parts:
        with tempfile.TemporaryDirectory() as folder:
            parts[name](Path(folder), options.mib, options.repeats)


if __name__ == "__main__":
    main()
