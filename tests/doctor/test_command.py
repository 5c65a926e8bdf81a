"""`grug doctor` on this machine, and on a real cluster."""

import json
import os
from pathlib import Path

import pytest
from support.cluster import Node, RayCluster, can_bridge, refusing_address
from support.harness import LOCAL

from grug.cli.main import main

EVERY_CHECK = ["cluster", "versions", "allocator", "devices", "memory", "port", "storage", "save"]
PROGRAMS = Path(__file__).parent / "programs"


def with_status(report, status):
    return {(row["check"], *row["nodes"]): row["detail"] for row in report["checks"] if row["status"] == status}


def test_a_sound_machine_passes_without_a_config_and_nothing_is_left(cli):
    report = cli.json("doctor")
    assert [(row["check"], row["status"]) for row in report["checks"]] == [(check, "ok") for check in EVERY_CHECK]
    assert report["ok"] and report["save"]["seconds"] > 0
    assert not list(cli.folder.iterdir())


def test_every_fault_is_reported_with_what_to_do(cli):
    (cli.folder / "file").touch()
    faults = ["allocator.path=/no/jemalloc.so", "env.JAX_NUM_CPU_DEVICES=3", "memory.runtime_per_process=100TiB"]
    text = cli("doctor", "tiny", LOCAL, "run.dir=file/run", *faults, code=3)
    assert "allocator.path=/no/jemalloc.so does not exist. Install it there" in text
    assert "JAX sees 3 cpu devices, and the plan has 2 cpu devices. Check" in text
    assert "Use more nodes" in text
    assert "choose another run.dir" in text
    assert text.endswith("Failed: allocator, devices, memory, storage. Skipped: save.\n")


def test_a_cluster_that_is_down_is_a_failed_check(cli):
    with refusing_address() as address:
        text = cli("doctor", f"cluster.address={address}", code=3)
    assert "FAILED   cluster    cannot reach the Ray cluster" in text


def test_the_address_of_the_jobs_api_is_refused(capsys):
    with refusing_address() as address:
        assert main(["doctor", f"cluster.address=http://{address}"]) == 2
    assert "cluster.address=auto" in capsys.readouterr().err


def test_the_faulty_node_of_a_cluster_is_named_while_its_gpus_are_held(cli, tmp_path_factory):
    if not can_bridge() or os.environ.get("GRUG_TEST_LOOPBACK") == "1":
        pytest.skip("network namespaces are not allowed here")
    shared = tmp_path_factory.mktemp("shared")
    (shared / "run").mkdir()
    (shared / "run/status.json").write_text("{}")
    faulty = Node(gpus=1, hides=shared, env={"MALLOC_CONF": "no_such_option:1"})
    with RayCluster(tmp_path_factory.mktemp("cluster"), workers=[Node(gpus=1), faulty]) as cluster:
        cluster.run_on_head(PROGRAMS / "hold_the_gpus.py", cluster.address, cluster.head.address)
        cli.use(cluster, cluster.head)
        gang = [
            "cluster.accelerator=h100",
            "cluster.nodes=2",
            "cluster.processes_per_node=1",
            "cluster.devices_per_process=1",
        ]
        words = [f"cluster.address={cluster.address}", f"run.dir={shared}/run", *gang, "--json"]
        report = json.loads(cli("doctor", *words, code=3))
    failed, passed = with_status(report, "failed"), with_status(report, "ok")
    assert list(failed) == [("allocator", "node1"), ("storage", "node1")]
    assert "no_such_option" in failed["allocator", "node1"]
    assert "Mount one filesystem" in failed["storage", "node1"]
    workers = ("node0", "node1")
    assert {("versions", *workers), ("port", *workers), ("storage", "head", "node0")} <= set(passed)
    assert list(with_status(report, "skipped")) == [("devices", *workers)]
    assert list(report["save"]["bytes_per_second"]) == ["node0"]
    assert sorted(shared.rglob("*")) == [shared / "run", shared / "run/status.json"]
