"""A fake of GCS on loopback (see `support.fake_gcs`), behind a proxy that causes faults (see `support.proxy`).

Import the fixture: `from support.gcs import gcs`.
"""

import contextlib
import os
import threading
from collections.abc import Iterator
from dataclasses import dataclass

import pytest
from support.fake_gcs import BUCKET, FakeGcs
from support.proxy import Proxy


@dataclass(frozen=True)
class Gcs:
    url: str
    # All that a client needs in its environment.
    env: dict[str, str]
    proxy: Proxy
    server: FakeGcs


@pytest.fixture
def gcs(monkeypatch: pytest.MonkeyPatch) -> Iterator[Gcs]:
    """A folder in an empty bucket. This process, and so its children, have the client's environment."""
    for name in [name for name in os.environ if name.startswith(("GOOGLE_", "GCE_"))]:
        monkeypatch.delenv(name)
    with running_server() as cloud:
        for name, value in cloud.env.items():
            monkeypatch.setenv(name, value)
        yield cloud


@contextlib.contextmanager
def running_server() -> Iterator[Gcs]:
    with FakeGcs() as server, contextlib.closing(Proxy(server.server_port)) as proxy:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        env = {
            "STORAGE_EMULATOR_HOST": f"http://127.0.0.1:{proxy.port}",
            # No client may use the developer's login, ask the metadata address, or reach Google.
            "CLOUDSDK_CONFIG": os.devnull,
            "NO_GCE_CHECK": "true",
            "GCSFS_NO_TELEMETRY": "1",
            "https_proxy": f"http://127.0.0.1:{server.server_port}",
            "no_proxy": "127.0.0.1",
        }
        try:
            yield Gcs(f"gs://{BUCKET}/run", env, proxy, server)
        finally:
            server.shutdown()
