"""A real S3 server on loopback, behind a proxy that causes faults (see `support.proxy`).

Import the fixtures that a test needs: `from support.s3 import s3, s3_server`.
"""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import time
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import pytest
from support.proxy import Proxy

_ACCESS_KEY, _SECRET_KEY = "grug-test", "grug-test-dummy"
_START_SECONDS = 90
# The server also takes BUCKET.DOMAIN as a host. No resolver knows the name, so such requests go through a proxy.
DOMAIN = "s3.test"


@dataclass(frozen=True)
class S3:
    # s3://BUCKET from `s3_server`, and a fresh folder within it from `s3`.
    url: str
    # All that a client needs in its environment.
    env: dict[str, str]
    proxy: Proxy

    @contextlib.contextmanager
    def outage(self, *, silent: bool = False) -> Iterator[None]:
        self.proxy.begin_outage(silent=silent)
        try:
            yield
        finally:
            self.proxy.end_outage()


@pytest.fixture
def s3(s3_server: S3, monkeypatch: pytest.MonkeyPatch) -> Iterator[S3]:
    """A fresh folder in the bucket. This process, and so its children, have the client's environment."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in s3_server.env.items():
        monkeypatch.setenv(name, value)
    yield S3(f"{s3_server.url}/{uuid.uuid4().hex}", s3_server.env, s3_server.proxy)
    s3_server.proxy.reset()


_RUNNING = pytest.StashKey[S3]()


@pytest.fixture(scope="session")
def s3_server(request: pytest.FixtureRequest, tmp_path_factory: pytest.TempPathFactory) -> S3:
    # Each module that imports a fixture gets its own copy of it, so the server is kept on the config.
    if _RUNNING not in request.config.stash:
        stack = contextlib.ExitStack()
        request.config.add_cleanup(stack.close)
        request.config.stash[_RUNNING] = stack.enter_context(running_server(tmp_path_factory.mktemp("seaweedfs")))
    return request.config.stash[_RUNNING]


@contextlib.contextmanager
def running_server(folder: Path) -> Iterator[S3]:
    weed = _find_weed()
    credentials = [{"accessKey": _ACCESS_KEY, "secretKey": _SECRET_KEY}]
    identity = {"name": "test", "credentials": credentials, "actions": ["Admin", "Read", "Write", "List"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    names = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]
    ports = dict(zip(names, _free_ports(len(names)), strict=True))
    options = {
        **ports,
        "dir": folder,
        "ip": "127.0.0.1",
        "ip.bind": "127.0.0.1",
        "master.telemetry": "false",
        "master.peers": "none",
        "master.volumeSizeLimitMB": 1024,
        "volume.max": 64,
        "volume.minFreeSpace": "0",
        "s3": "true",
        "s3.ip.bind": "127.0.0.1",
        "s3.domainName": DOMAIN,
        "s3.port.iceberg": 0,
        "s3.config": folder / "s3.json",
    }
    command = [weed, "server", *(f"-{name}={value}" for name, value in options.items())]
    # One volume is enough, and the default is seven.
    settings = {"HOME": str(folder), "WEED_MASTER_VOLUME_GROWTH_COPY_1": "1"}
    with open(folder / "log", "wb") as log:
        server = subprocess.Popen(command, cwd=folder, env=settings, stdout=log, stderr=log)
    proxy = Proxy(ports["s3.port"])
    env = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{proxy.port}",
        "AWS_ACCESS_KEY_ID": _ACCESS_KEY,
        "AWS_SECRET_ACCESS_KEY": _SECRET_KEY,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "no_proxy": "127.0.0.1",
    }
    try:
        _create_bucket("grug", ports["s3.port"], server, folder / "log")
        yield S3("s3://grug", env, proxy)
    finally:
        proxy.close()
        server.kill()
        server.wait()
        for port in ports.values():
            for leftover in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
                leftover.unlink()


def _find_weed() -> str:
    tools = Path(__file__).parents[2] / ".tools/seaweedfs/bin"
    weed = shutil.which("weed") or shutil.which("weed", path=tools)
    if weed is None:
        message = f"SeaweedFS's `weed` is neither on PATH nor in {tools}. Install seaweedfs from conda-forge."
        (pytest.fail if os.environ.get("CI") else pytest.skip)(message)
    return weed


def _free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def _create_bucket(bucket: str, port: int, server: subprocess.Popen, log: Path) -> None:
    """Returns once the server has stored objects, which is later than its port opens."""
    import botocore.session
    from botocore.config import Config
    from botocore.exceptions import BotoCoreError, ClientError

    client = botocore.session.Session().create_client(
        "s3",
        endpoint_url=f"http://127.0.0.1:{port}",
        region_name="us-east-1",
        aws_access_key_id=_ACCESS_KEY,
        aws_secret_access_key=_SECRET_KEY,
        config=Config(retries={"total_max_attempts": 1}, proxies={}),
    )
    deadline = time.monotonic() + _START_SECONDS
    while server.poll() is None and time.monotonic() < deadline:
        try:
            if not client.list_buckets()["Buckets"]:
                client.create_bucket(Bucket=bucket)
            # A new server accepts one object, and holds the next until it is about 15 s old.
            for key in ("first", "second"):
                client.put_object(Bucket=bucket, Key=key, Body=bytes(4096))
            return
        except (BotoCoreError, ClientError):
            time.sleep(0.1)
    pytest.fail(f"SeaweedFS did not start:\n{log.read_text()[-4000:]}")
