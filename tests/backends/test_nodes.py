"""Spares, bad nodes, silent nodes and fewer nodes, on a real Ray cluster whose nodes have networks of their own."""

import contextlib
import json
import os
import time
from pathlib import Path

import psutil
import pytest
from support.cluster import Node, RayCluster, can_bridge
from support.harness import LOCAL, SMALL_MODEL, Harness, eventually, loop

SCENARIOS = Path(__file__).parent / "programs/nodes.py"
LONG_RUN = ["run.steps=600", "checkpoint.every_steps=null"]
TWO_NODES = ["cluster.nodes=2", "cluster.processes_per_node=1"]
QUICK_RECOVERY = ["recovery.standby=true", "recovery.snapshot_every_steps=2"]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    with Harness(tmp_path_factory.mktemp("unbroken")) as cli:
        cli.run(LOCAL, *LONG_RUN, *loop())
        return cli.losses()


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    if not can_bridge() or os.environ.get("GRUG_TEST_LOOPBACK") == "1":
        pytest.skip("network namespaces are not allowed here")
    with RayCluster(tmp_path_factory.mktemp("cluster"), workers=[Node()] * 4) as cluster:
        yield cluster


@pytest.fixture
def launch(cli, cluster):
    cli.use(cluster, cluster.head)

    def launch(*words, nodes):
        while len(cluster.nodes) < nodes:
            cluster.add(Node())
        for extra in cluster.nodes[nodes:]:
            cluster.kill(extra)
        run = cli.launch(f"cluster.address={cluster.address}", *words)
        run.expect("started: ")
        return run

    return launch


def wait_for(cli, run, condition):
    def reached():
        status = cli.status()
        assert status["state"] in ("pending", "running"), run.text
        return condition(status) and status

    return eventually(reached)


def is_ready(status):
    """For a failure: with standbys on the gang and on a spare, and a snapshot that has its copies."""
    spares, workers, snapshot = status["spare_nodes"], status["workers"], status["snapshot"]
    has_standbys = workers and all(worker["standby_pid"] for worker in workers)
    return has_standbys and spares and spares[0]["standbys_ready"] and snapshot and snapshot["copied"]


def named(cluster, host):
    return next(node for node in cluster.nodes if node.host == host)


def hosts(status):
    return [worker["host"] for worker in status["workers"]]


def is_running(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def test_spares_take_over_from_a_silent_node_and_from_a_dead_one(cli, cluster, launch, unbroken):
    words = [*TWO_NODES, *LONG_RUN, *QUICK_RECOVERY, "cluster.spare_nodes=1", *loop(SCENARIOS, "Paced", cli.folder)]
    run = launch(*words, nodes=4)

    def replace_node_of(rank, harm):
        before = wait_for(cli, run, is_ready)
        spare, node = named(cluster, before["spare_nodes"][0]["host"]), named(cluster, hosts(before)[rank])
        waiting = {process.pid for process in spare.processes()}
        harm(node)
        after = wait_for(cli, run, lambda now: now["attempts"] > before["attempts"] and now["resumed_from"])
        assert not is_running(before["workers"][rank]["pid"])
        assert (after["workers"][rank]["host"], hosts(after)[1 - rank]) == (spare.host, hosts(before)[1 - rank])
        assert after["workers"][rank]["pid"] in waiting
        assert after["workers"][1 - rank]["pid"] == before["workers"][1 - rank]["standby_pid"]
        return node

    assert "1 spare node" in eventually(lambda: "1 proven" in (text := cli("status", cli.run_dir)) and text)
    silent = replace_node_of(1, cluster.cut_off)
    cluster.kill(silent)
    replace_node_of(0, cluster.kill)
    wait_for(cli, run, lambda now: "spares_missing" in [warning["kind"] for warning in now["warnings"]])
    (cli.folder / "go").touch()
    run.finish()

    report = cli.report()
    assert "It has not answered for faults.node_timeout=10s" in report["failures"][0]["message"]
    assert [(row["cause"], row["source"]) for row in report["recoveries"]] == [("killed", "peer")] * 2
    assert cli.losses() == unbroken


def test_a_gang_that_is_cut_off_from_the_head_ends_itself_and_keeps_its_snapshots(cli, cluster, launch):
    run = launch(*TWO_NODES, *LONG_RUN, *QUICK_RECOVERY, *loop(SCENARIOS, "Paced", cli.folder), nodes=2)
    assert "read back inside ranks 0-1" in cli("set", cli.run_dir, "faults.node_timeout=5s")
    before = wait_for(cli, run, lambda now: now["snapshot"])

    cluster.cut_off(cluster.head)
    eventually(lambda: not any(is_running(worker["pid"]) for worker in before["workers"]), "the workers to end")
    # The cut has to outlast faults.node_timeout, of which a fifth is left.
    time.sleep(2)
    cluster.reconnect(cluster.head)
    wait_for(cli, run, lambda now: now["resumed_from"])
    (cli.folder / "go").touch()

    assert "heard nothing from the launcher for 4 s" in run.finish()
    assert [row["source"] for row in cli.report()["recoveries"]] == ["memory"]


def test_a_new_driver_has_the_node_timeout_that_was_set_under_the_lost_one(cli, cluster, launch):
    run = launch(*TWO_NODES, "run.uses_worker=false", "--", "sh", "-c", "echo up; exec sleep 600", nodes=2)
    run.expect(r"(?m)\bup$", 2)
    assert "10s -> 5s" in cli("set", cli.run_dir, "faults.node_timeout=5s")
    children = psutil.Process(run.process.pid).children(recursive=True)
    next(each for each in children if "-m grug.backends.ray.driver" in " ".join(each.cmdline())).kill()

    run.expect(r"(?m)\bup$", 4)
    cluster.cut_off(silent := cluster.nodes[-1])
    run.expect("has not answered for")
    cluster.kill(silent)

    assert "It has not answered for faults.node_timeout=5s" in run.text
    cli("stop", cli.run_dir, "--force")
    assert "with no checkpoint" in run.finish(1)


def test_a_standby_that_has_read_its_rank_is_not_given_another(cli, cluster, launch):
    words = [*TWO_NODES, *LONG_RUN, *QUICK_RECOVERY, "cluster.spare_nodes=1", "env.READS_ITS_RANK=1"]
    run = launch(*words, *loop(SCENARIOS, "Paced", cli.folder), nodes=3)
    before = wait_for(cli, run, is_ready)
    waiting = {process.pid for process in named(cluster, before["spare_nodes"][0]["host"]).processes()}

    cli("set", cli.run_dir, f"cluster.exclude_nodes={hosts(before)[0]}")
    after = wait_for(cli, run, lambda now: now["resumed_from"])
    (cli.folder / "go").touch()
    run.finish()

    assert after["workers"][0]["pid"] not in waiting
    assert after["workers"][1]["pid"] == before["workers"][1]["standby_pid"]
    assert cli.status()["attempts"] == 2


def test_a_node_is_left_out_for_a_hardware_error_or_by_hand_also_in_the_next_launch(cli, cluster, launch, unbroken):
    run = launch(*TWO_NODES, *LONG_RUN, *loop(SCENARIOS, "Paced", cli.folder), nodes=4)
    unwanted, broken = hosts(wait_for(cli, run, lambda now: now["step"]))

    answer = cli("set", cli.run_dir, f"cluster.exclude_nodes=[{unwanted},nodee]")
    moved = wait_for(cli, run, lambda now: now["resumed_from"] and now["step"] > now["resumed_from"])
    steps = (cli.folder / "steps-0").read_text().split()
    assert f"moves off {unwanted} now" in answer and "is called nodee" in answer and "next start" not in answer
    assert steps == [str(step) for step in range(1, len(steps) + 1)]
    assert hosts(moved)[0] != unwanted and hosts(moved)[1] == broken

    (cli.folder / f"ecc-{broken}").touch()
    wait_for(cli, run, lambda now: now["attempts"] == 3 and now["resumed_from"])
    cli("stop", cli.run_dir)
    assert f"{broken} is left out after a hardware error" in run.finish(75)
    (cli.folder / "go").touch()
    cli("resume", cli.run_dir)

    status, shown = cli.status(), cli("status", cli.run_dir)
    assert (status["attempts"], set(hosts(status)) & {unwanted, broken}) == (4, set())
    assert [(node["host"], node["cause"]) for node in status["excluded_nodes"]] == [
        (unwanted, "config"),
        ("nodee", "config"),
        (broken, "hardware"),
    ]
    assert f"LEFT OUT {broken}" in shown and "uncorrectable ECC error" in shown
    assert [row["cause"] for row in cli.report()["recoveries"]] == ["moved", "error"]
    assert cli.losses() == unbroken


def test_the_built_in_trainer_shrinks_and_grows_back_with_the_losses_of_an_unbroken_run(cli, cluster, launch):
    model = [*SMALL_MODEL, "trainer.data.batch=6", "trainer.model.capacity_factor=null", "mesh.expert=2"]
    # At a low rate, rounding never grows into another choice of expert.
    model += ["trainer.optimizer.learning_rate=1e-5", "trainer.optimizer.decay_until_step=1000000"]
    gang = ["cluster.nodes=3", "cluster.min_nodes=2", "cluster.processes_per_node=1", "faults.node_timeout=6s"]
    gang += ["workers.canary.nodes=1", "workers.canary.allocator.dirty_decay_ms=0"]
    gang += [
        "workers.last.ranks=2",
        "workers.last.allocator.arenas=3",
        "workers.nic.hosts=node*",
        "workers.nic.env.A=1",
    ]
    run = launch(
        *gang, *model, "run.steps=1000000", "checkpoint.every_steps=null", "recovery.snapshot_every_steps=5", nodes=3
    )
    before = wait_for(cli, run, lambda now: now["snapshot"] and now["snapshot"]["copied"])

    cluster.kill(named(cluster, hosts(before)[1]))
    shrunk = wait_for(cli, run, lambda now: now["resumed_from"] and now["step"] > now["resumed_from"])
    cluster.add(Node())
    grown = wait_for(cli, run, lambda now: now["attempts"] == 3 and now["step"] > (now["resumed_from"] or now["step"]))
    cli("stop", cli.run_dir)
    run.finish(75)

    assert (len(shrunk["workers"]), [warning["kind"] for warning in shrunk["warnings"]]) == (2, ["shrunk"])
    assert (len(grown["workers"]), grown["warnings"]) == (3, [])
    for status in (before, shrunk, grown):
        proven = [
            (each["groups"], each["allocator"]["dirty_decay_ms"], each["allocator"]["arenas"])
            for each in status["workers"]
        ]
        assert proven == [(["nic"], 10000, 2), (["canary", "nic"], 0, 2), (["last", "nic"], 10000, 3)][: len(proven)]
    assert hosts(shrunk)[1] != hosts(before)[1] and run.text.count("workers.last selects no worker") == 1
    assert [(row["cause"], row["redone_steps"]) for row in cli.report()["recoveries"]][1] == ("moved", 0)
    cli("report", cli.run_dir, "--html", cli.folder / "report.html")
    losses = [loss for _, loss in cli.losses()][: grown["resumed_from"] + 5]
    with Harness(cli.folder / "unbroken") as other:
        other.folder.mkdir()
        other.run(
            LOCAL, "cluster.processes_per_node=1", "cluster.devices_per_process=6", *model, f"run.steps={len(losses)}"
        )
        assert losses == pytest.approx([loss for _, loss in other.losses()], rel=1e-4)


def test_a_drill_on_several_nodes_loses_one_and_silences_one(cli, cluster):
    cli.use(cluster, cluster.head)
    gang = [f"cluster.address={cluster.address}", *TWO_NODES, *QUICK_RECOVERY, "faults.node_timeout=5s"]
    words = ["run.steps=100", "checkpoint.every_steps=50", "--faults", 5, "--json"]
    output = cli("drill", "tiny", f"run.dir={cli.run_dir}", *gang, *words, *loop(SCENARIOS, "Steady"))

    result = json.loads(output[output.index("{") :])
    assert (result["kinds"]["lost_node"], result["kinds"]["silent_node"], result["losses"]["match"]) == (1, 1, True)
    rows = {row["fault"]["kind"]: row for row in result["recoveries"]}
    assert (rows["lost_node"]["source"], rows["silent_node"]["source"]) == ("peer", "peer")
