"""Deleting a large checkpoint from S3 and from GCS, beside fsspec's recursive `rm`, with a delay on each request.

python benchmarks/deletes.py [s3] [gcs] [--objects N] [--latency SECONDS] [--repeats N]
"""

import argparse
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import gcsfs.core
import s3fs
import urllib3
from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials
from measure import interleaved

from grug.checkpoint import manager
from grug.checkpoint.catalog import Checkpoint
from grug.rundir.directory import RunDirectory
from grug.storage import open_store

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support import gcs, s3
from support.fake_gcs import Stored

HERO_OBJECTS, TARGET_SECONDS = 356_000, 300
CHUNKS_PER_LEAF = 704
CHECKPOINT = Checkpoint(step=1, attempt=1, run_id="0")
FOLDER = f"run/{CHECKPOINT.key}"

Fill = Callable[[list[str]], None]


@contextmanager
def s3_server() -> Iterator[tuple[Any, Fill]]:
    with tempfile.TemporaryDirectory() as folder, s3.running_server(Path(folder)) as cloud:
        keys = Credentials(cloud.env["AWS_ACCESS_KEY_ID"], cloud.env["AWS_SECRET_ACCESS_KEY"])
        connections = urllib3.PoolManager(maxsize=4)

        # A bare request takes a fraction of the time of a client's.
        def put(name: str) -> None:
            request = AWSRequest("PUT", f"{cloud.env['AWS_ENDPOINT_URL']}/grug/{name}")
            S3SigV4Auth(keys, "s3", cloud.env["AWS_REGION"]).add_auth(request)
            answer = connections.request("PUT", request.url, headers=dict(request.headers))
            assert answer.status == 200, answer.data

        def fill(names: list[str]) -> None:
            with ThreadPoolExecutor(4) as pool:
                list(pool.map(put, names))

        yield cloud, fill


@contextmanager
def gcs_server() -> Iterator[tuple[Any, Fill]]:
    with gcs.running_server() as cloud:
        yield cloud, lambda names: cloud.server.objects.update(dict.fromkeys(names, Stored(b"")))


def by_grug(bucket: str) -> float:
    directory = RunDirectory(open_store(f"{bucket}/run"))
    directory.store.list("")
    began = time.perf_counter()
    manager.delete(directory, CHECKPOINT)
    return time.perf_counter() - began


class BatchingGcsfs(gcsfs.core.GCSFileSystem):
    # gcsfs sends batches only to Google's own address.
    on_google = True


def by_fsspec(bucket: str) -> float:
    scheme, root = bucket.split("://")
    files = s3fs.S3FileSystem() if scheme == "s3" else BatchingGcsfs(token="anon")
    files.ls(f"{root}/run")
    began = time.perf_counter()
    files.rm(f"{root}/{FOLDER}", recursive=True)
    return time.perf_counter() - began


def measure(cloud: Any, fill: Fill, delete: Callable[[str], float], options: argparse.Namespace) -> tuple[float, int]:
    """The seconds and the requests of one delete. It has a process of its own, since this one is the server."""
    chunks = (divmod(n, CHUNKS_PER_LEAF) for n in range(options.objects - 1))
    fill([f"{FOLDER}/_grug/commit.json", *(f"{FOLDER}/params.leaf{leaf}/c.{chunk}.0" for leaf, chunk in chunks)])
    cloud.proxy.reset()
    cloud.proxy.latency = options.latency
    bucket = cloud.url.removesuffix("/run")
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        seconds = process.submit(delete, bucket).result()
    requests = cloud.proxy.count()
    cloud.proxy.reset()
    assert not open_store(bucket).exists(FOLDER), f"{delete.__name__} has left objects"
    return seconds, requests


def main() -> None:
    servers = {"s3": s3_server, "gcs": gcs_server}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clouds", nargs="*", help="s3, gcs, or by default both")
    parser.add_argument("--objects", type=int, default=HERO_OBJECTS // 10)
    parser.add_argument("--latency", type=float, default=0.03)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    if unknown := set(options.clouds) - set(servers):
        parser.error(f"there is no cloud {min(unknown)}. Use s3 or gcs")
    for name in [name for name in os.environ if name.startswith(("AWS_", "GOOGLE_", "GCE_"))]:
        del os.environ[name]
    for name in options.clouds or servers:
        with servers[name]() as (cloud, fill):
            os.environ.update(cloud.env)
            cases = {"grug": by_grug, f"{name}fs": by_fsspec}
            measures = {case: partial(measure, cloud, fill, delete, options) for case, delete in cases.items()}
            results = interleaved(measures, options.repeats)
        medians = []
        for case, runs in results.items():
            seconds, requests = zip(*runs, strict=True)
            medians.append(statistics.median(seconds))
            spread = f"{medians[-1]:.1f} s ({min(seconds):.1f} to {max(seconds):.1f})"
            print(f"{name}, {case}: {spread}, {max(requests)} requests")
        ours, peer = medians
        scaled = ours * HERO_OBJECTS / options.objects
        verdict = "met" if scaled < TARGET_SECONDS else "MISSED"
        print(f"{ours / peer:.2f} times the peer's time")
        print(f"scaled to {HERO_OBJECTS:,} objects: {scaled:.0f} s, target {TARGET_SECONDS}: {verdict}", flush=True)


if __name__ == "__main__":
    main()
