import os

import pytest
from support.harness import Harness

os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["JAX_NUM_CPU_DEVICES"] = "4"
# No test may ask a cloud's metadata service for credentials or topology.
os.environ.update(AWS_EC2_METADATA_DISABLED="true", NO_GCE_CHECK="true", TPU_SKIP_MDS_QUERY="1")


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: starts real processes or takes seconds; left out by scripts/test --fast")
    config.addinivalue_line("markers", "both_ends: CI runs it on the newest JAX as well as on the oldest")
    config.addinivalue_line("markers", "xdist_group: tests of one group run in the same pytest worker")


# First, so that `-m` and xdist see the marks.
@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "cli" in item.fixturenames:
            item.add_marker(pytest.mark.slow)
        if "jax" in vars(item.module) and not item.get_closest_marker("slow"):
            item.add_marker(pytest.mark.both_ends)
    share_between_workers(items)


def share_between_workers(items):
    """One pytest worker takes all that starts Ray clusters. The other begins with the files that start no `grug`.

    A cluster fills both cores in bursts. Two at once starve each other, and so would a test with a short deadline.
    """
    clusters = {item.path for item in items if item.path.parent.name == "backends" or "RayCluster" in vars(item.module)}
    runs = {item.path for item in items if "cli" in item.fixturenames}
    items.sort(key=lambda item: (item.path not in clusters, item.path in runs))
    for item in items:
        group = "clusters" if item.path in clusters else f"{item.path.parent.name}.{item.path.stem}"
        item.add_marker(pytest.mark.xdist_group(group))


@pytest.fixture
def cli(tmp_path):
    """The real `grug` command, in a folder of its own. The test fails if it leaves a process behind."""
    with Harness(tmp_path) as harness:
        yield harness


@pytest.fixture
def absent_cudnn(monkeypatch):
    """Lets JAX lower cuDNN's attention without the CUDA plugin, which it asks only for cuDNN's version."""
    from jax._src import dispatch

    # Inside shard_map, the call is never partitioned.
    monkeypatch.setattr(dispatch, "prim_requires_devices_during_lowering", set())
    monkeypatch.setattr("jax._src.cudnn.fused_attention_stablehlo.check_cudnn_version", lambda: 91200)
