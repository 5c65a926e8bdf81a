"""A site's HTTP proxy, and a Jobs API that only tells its version."""

import contextlib
import http.server
import json
import subprocess
import sys
import threading
from dataclasses import dataclass
from pathlib import Path

_PROGRAM = Path(__file__).parents[1] / "backends/programs/site_proxy.py"
_NAMES = ("http_proxy", "https_proxy", "all_proxy", "grpc_proxy")


@dataclass(frozen=True)
class SiteProxy:
    url: str
    log: Path

    @property
    def env(self):
        """Every way to name it, and no exceptions."""
        values = dict.fromkeys(_NAMES, self.url) | {"no_proxy": ""}
        return values | {name.upper(): value for name, value in values.items()}

    def requests(self):
        return self.log.read_text().splitlines()


@contextlib.contextmanager
def site_proxy(folder, host="127.0.0.1", prefix=(), dashboard=None):
    """`prefix` runs it on a machine of a test cluster. It takes requests for dashboard.invalid to `dashboard`."""
    log = Path(folder) / "proxy.log"
    log.touch()
    target = [dashboard.removeprefix("http://")] if dashboard else []
    with subprocess.Popen([*prefix, sys.executable, _PROGRAM, host, log, *target], stdout=subprocess.PIPE) as process:
        try:
            yield SiteProxy(f"http://user:proxy-password@{host}:{int(process.stdout.readline())}", log)
        finally:
            process.kill()


@contextlib.contextmanager
def dashboard_of(version):
    """The port, on loopback, of a Jobs API of that Ray. It takes packages, but no job."""

    class Dashboard(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200 if self.path == "/api/version" else 404)
            self.end_headers()
            self.wfile.write(json.dumps({"ray_version": version}).encode())

        def do_PUT(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(200)
            self.end_headers()

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Dashboard) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()
