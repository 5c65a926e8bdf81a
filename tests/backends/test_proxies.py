"""A site's proxy carries none of Ray's traffic, and the Jobs API's only if nothing else can."""

import pytest
from support.cluster import Node, RayCluster, can_bridge, refusing_address
from support.site_proxy import dashboard_of, site_proxy

from grug.errors import LaunchError
from grug.rundir.jobs_api import JobsApi

TWO_NODES = ["cluster.nodes=2", "cluster.processes_per_node=1"]
SHOW_PROXY = ["--", "sh", "-c", 'echo "sees ${https_proxy##*@} but [$RAY_grpc_enable_http_proxy]"']


@pytest.fixture
def proxy(tmp_path):
    with site_proxy(tmp_path) as proxy:
        yield proxy


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
def test_a_forwarded_port_is_never_asked_of_the_proxy(proxy, monkeypatch, host):
    for name, value in proxy.env.items():
        monkeypatch.setenv(name, value)
    with dashboard_of("2.61.0") as port:
        assert JobsApi(f"{host}:{port}").ray_version() == "2.61.0"
    with refusing_address() as address, pytest.raises(LaunchError, match="Connection refused"):
        JobsApi(address.replace("127.0.0.1", host)).ray_version()
    assert proxy.requests() == []


def test_a_private_ray_leaves_the_proxy_to_the_workers(cli, proxy):
    output = cli.run(*SHOW_PROXY, env=proxy.env | {"RAY_grpc_enable_http_proxy": "1"})
    assert output.count(f"sees {proxy.url.partition('@')[2]} but [1]") == 2
    assert proxy.requests() == []


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A cluster, and a proxy that all of its machines can reach."""
    if not can_bridge():
        pytest.skip("network namespaces are not allowed here")
    folder = tmp_path_factory.mktemp("cluster")
    with RayCluster(folder, workers=[Node(), Node()], jobs=True) as cluster:
        if not cluster.namespaced:
            pytest.skip("the nodes share loopback")
        with site_proxy(folder, cluster.head.address, cluster.on(cluster.head), cluster.url) as proxy:
            yield cluster, proxy


@pytest.fixture
def cluster(site):
    return site[0]


@pytest.fixture
def shared_proxy(site):
    site[1].log.write_text("")
    return site[1]


def test_a_cluster_that_can_be_reached_is_reached_directly(cli, cluster, shared_proxy):
    cli.use(cluster)
    cli.env |= shared_proxy.env
    on_nodes = [f"cluster.runtime_env.env_vars.{name}={value}" for name, value in shared_proxy.env.items() if value]

    cli("submit", "tiny", f"run.dir={cli.run_dir}", "--address", cluster.url, *TWO_NODES, *on_nodes, *SHOW_PROXY)

    assert cli.ended()["state"] == "finished"
    assert cli("logs", cli.run_dir, "--rank", "1") == f"sees {shared_proxy.url.partition('@')[2]} but []\n"
    assert shared_proxy.requests() == []


def test_a_node_joins_its_cluster_directly(cli, cluster, shared_proxy):
    cli.use(cluster, cluster.head)
    env = shared_proxy.env | {"RAY_grpc_enable_http_proxy": "1"}
    cli.run(f"cluster.address={cluster.address}", *TWO_NODES, "--", "true", env=env)
    assert shared_proxy.requests() == []


def test_a_dashboard_that_only_the_proxy_reaches_takes_the_job_and_tells_of_it(cli, cluster, shared_proxy):
    cli.use(cluster)
    cli.env = {name: value for name, value in cli.env.items() if not name.lower().endswith("_proxy")}
    cli.env["ALL_PROXY"] = shared_proxy.url
    words = ["submit", "tiny", f"run.dir={cli.run_dir}", *TWO_NODES, "--address"]

    cli(*words, "dashboard.invalid:8265", "--", "true")

    assert cli.ended()["state"] == "finished"
    # The workers print nothing, so this is the job's log.
    assert "2 workers on 2 cpu nodes" in cli("logs", cli.run_dir)
    assert {request.split()[0] for request in shared_proxy.requests()} == {"GET", "PUT", "POST"}

    refused = cli(*words, "elsewhere.invalid:8265", code=3)
    assert f"directly or through the proxy {shared_proxy.url.partition('@')[2]}: HTTP Error 403" in refused
    socks = cli(*words, "dashboard.invalid:8265", code=3, env={"ALL_PROXY": shared_proxy.url.replace("http", "socks5")})
    assert "is no HTTP proxy" in socks
    assert "proxy-password" not in refused + socks
    assert "proxy" not in cli(*words, "dashboard.invalid:8265", code=3, env={"no_proxy": ".invalid"})
