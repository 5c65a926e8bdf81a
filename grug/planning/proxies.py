"""Exempts the gang's own gRPC traffic from a site's proxy, and nothing else.

The agent in `process/site` does so for JAX's coordinator. This reaches what it cannot: a Python that starts without the
agent, and the connections that libtpu makes between hosts. Gloo and NCCL use no proxy.
"""

from collections.abc import Mapping

# gRPC reads no others, and none in upper case.
_PROXIES = ("grpc_proxy", "https_proxy", "http_proxy")
# libtpu dials every other host, at addresses that it finds out itself.
_PRIVATE_NETWORKS = ("10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16")


def direct_grpc(env: Mapping[str, str], coordinator_host: str, *, across_tpu_hosts: bool) -> dict[str, str]:
    """The variables to add to a worker's `env`."""
    hosts = [coordinator_host, "localhost", "127.0.0.1"]
    if across_tpu_hosts:
        hosts += [*_PRIVATE_NETWORKS, *env.get("TPU_WORKER_HOSTNAMES", "").split(",")]
    elif not any(env.get(name) for name in _PROXIES):
        return {}
    # Only gRPC reads this one, and then it no longer reads `no_proxy`.
    exempt = env.get("no_grpc_proxy", env.get("no_proxy", "")).split(",")
    return {"no_grpc_proxy": ",".join(dict.fromkeys(filter(None, map(str.strip, [*exempt, *hosts]))))}
