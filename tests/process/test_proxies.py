"""Two workers behind a site's proxy: the gang's own traffic is direct, and storage and downloads are not."""

import http.server
import socket
import sys
import threading
from pathlib import Path

import pytest
from support.harness import LOCAL, SMALL_MODEL, loop, program
from support.proxy import Proxy
from support.s3 import s3, s3_server  # noqa: F401

import grug
from grug.planning.plan import RankInfo, materialize

PROGRAMS = Path(__file__).with_name("programs")
NAMES = ["http_proxy", "https_proxy", "all_proxy", "grpc_proxy"]
# A gang that dials the proxy never gets through, and ends at this deadline.
ONE_TRY = [LOCAL, "run.steps=2", "faults.max_restarts=0", "faults.start_timeout=100s"]


def every_name(proxy):
    values = dict.fromkeys(NAMES, f"http://127.0.0.1:{proxy.port}") | {"no_proxy": "intranet.invalid"}
    return values | {name.upper(): value for name, value in values.items()}


def words(values, prefix=""):
    return [f"{prefix}{name}={value}" for name, value in values.items()]


@pytest.fixture
def outside(cli):
    """A URL that refuses connections, so that only the proxy can answer for it."""
    cli.env = {name: value for name, value in cli.env.items() if not name.lower().endswith("_proxy")}
    with socket.socket() as unreachable:
        unreachable.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{unreachable.getsockname()[1]}"


@pytest.fixture
def proxy(cli, outside):
    class Download(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: 7\r\n\r\nweights")

        def log_message(self, *_):
            pass

    cli.env["DOWNLOAD"] = f"{outside}/weights"
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Download) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        proxy = Proxy(server.server_port)
        yield proxy
        proxy.close()
        server.shutdown()


def assert_only_downloads_used(proxy, output):
    assert output.count("downloaded: weights") == 2
    assert (proxy.count("GET"), proxy.count("CONNECT")) == (2, 0)


def test_the_built_in_trainer_reaches_its_storage_through_the_shells_proxy(cli, outside, s3):  # noqa: F811
    cli.run_dir = s3.url
    cli.env |= s3.env | {"AWS_ENDPOINT_URL": outside} | every_name(s3.proxy)
    output = cli.run(*ONE_TRY, *SMALL_MODEL)
    assert "saved step 2" in output and "detected proxy" not in output
    assert s3.proxy.count("PUT", f"^{outside}/.*/checkpoints/") > 2 and s3.proxy.count("CONNECT") == 0


def test_a_loop_that_sets_its_own_proxy_and_exceptions(cli, proxy):
    own = every_name(proxy) | {"no_grpc_proxy": "other.invalid"}
    output = cli.run(*ONE_TRY, *loop(PROGRAMS / "scenarios.py", "SetsItsOwnProxy", *words(own)))
    assert_only_downloads_used(proxy, output)
    assert f"a child's grpc_proxy: {own['grpc_proxy']}" in output


def test_a_wrapped_command_that_sets_its_own_proxy(cli, proxy):
    own = words({name: value for name, value in every_name(proxy).items() if name != "grpc_proxy"})
    assert_only_downloads_used(proxy, cli.run(*ONE_TRY, *program(PROGRAMS / "plain_jax.py", *own)))


def test_a_wrapped_command_that_runs_without_the_agent_and_has_the_configs_proxy(cli, proxy):
    command = ["--", sys.executable, "-I", PROGRAMS / "plain_jax.py"]
    assert_only_downloads_used(proxy, cli.run(*ONE_TRY, *words(every_name(proxy), "env."), *command))


def exempt(node_env, *overrides):
    info = RankInfo(0, 2, 0, 0, "10.1.2.3:20000")
    env = materialize(grug.load("tiny", overrides, shell={}), info, node_env).env
    assert env.get("no_proxy") == node_env.get("no_proxy")
    return env["no_grpc_proxy"].split(",") if "no_grpc_proxy" in env else None


@pytest.mark.parametrize("name", ["no_proxy", "no_grpc_proxy"])
def test_a_programs_own_grpc_keeps_its_exceptions(name):
    assert exempt({"https_proxy": "http://proxy:3128", name: "a.invalid, b.invalid"})[:3] == [
        "a.invalid",
        "b.invalid",
        "10.1.2.3",
    ]


def test_nothing_is_set_where_there_is_no_proxy():
    assert exempt({}) is None


def test_the_hosts_of_a_tpu_slice_are_exempt():
    hosts = [
        "cluster.accelerator=v5p",
        "cluster.nodes=2",
        "cluster.processes_per_node=1",
        "cluster.devices_per_process=4",
    ]
    found = exempt({"TPU_WORKER_HOSTNAMES": "tpu-0,tpu-1"}, *hosts, "cluster.topology=2x2x2")
    assert {"tpu-0", "tpu-1", "10.0.0.0/8"} <= set(found)
