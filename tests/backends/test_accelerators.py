"""Placement and each rank's environment, on Ray nodes that declare GPUs and TPUs."""

import os
from dataclasses import replace

import jax
import pytest
from support.cluster import Node, RayCluster, tpu_slice
from support.harness import LOCAL, eventually

import grug
from grug.backends.ray import fitting, slices, survey
from grug.controller.node_choice import misfits
from grug.process.tree import ProcessTree
from grug.supervisor.devices import nearby_cpus
from grug.worker.runtime import build_mesh


def environments(cli, *overrides):
    """Each rank's environment, as the process itself has it."""
    cli.run(*overrides, "--", "sh", "-c", f"env -0 > {cli.folder}/env-$GRUG_RANK")
    dumps = [(cli.folder / f"env-{rank}").read_text() for rank in range(len(cli.status()["workers"]))]
    return [dict(entry.split("=", 1) for entry in dump.split("\0") if entry) for dump in dumps]


def test_gpu_ranks_get_their_own_devices_and_expert_groups_stay_in_one_domain(cli, tmp_path_factory):
    def tray(rack, **env):
        return Node(gpus=2, labels={"ray.io/gpu-domain": rack}, env={"RACK": rack, **env})

    masked = {"CUDA_VISIBLE_DEVICES": "6,7"}
    trays = [tray("a"), tray("b", **masked), tray("c"), tray("a"), tray("b", **masked)]
    with RayCluster(tmp_path_factory.mktemp("cluster"), workers=trays) as cluster:
        cli.use(cluster, cluster.head)
        cli.env |= {"CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu"}
        gang = [f"cluster.address={cluster.address}", "cluster.accelerator=gb200", "cluster.nodes=4"]

        by_device = environments(cli, *gang, "cluster.devices_per_process=1")
        by_node = environments(cli, *gang, "cluster.processes_per_node=1")

    assert "".join(env["RACK"] for env in by_device) == "aaaabbbb"
    assert "".join(env["CUDA_VISIBLE_DEVICES"] for env in by_device) == "01016767"
    assert [(env["GRUG_NODE_RANK"], env["GRUG_LOCAL_RANK"]) for env in by_device[2:5]] == [
        ("1", "0"),
        ("1", "1"),
        ("2", "0"),
    ]
    assert [env["CUDA_VISIBLE_DEVICES"] for env in by_node] == ["0,1", "0,1", "6,7", "6,7"]
    assert {env["JAX_PLATFORMS"] for env in by_device + by_node} == {"cuda,cpu"}


def test_tpu_ranks_follow_the_worker_order_of_whole_slices(cli, tmp_path_factory):
    east, west = tpu_slice("east", "v4-16", "2x2x2", 2), tpu_slice("west", "v4-16", "2x2x2", 2)
    lacks_a_host = tpu_slice("north", "v4-16", "2x2x2", 1)
    hosts = [*lacks_a_host, west[1], east[1], east[0], west[0]]
    with RayCluster(tmp_path_factory.mktemp("cluster"), workers=hosts) as cluster:
        cli.use(cluster, cluster.head)
        gang = ["cluster.accelerator=v4", "cluster.topology=2x2x2", "cluster.slices=2", "cluster.nodes=4"]
        shape = ["cluster.processes_per_node=null", "cluster.devices_per_process=null", "mesh.expert=8"]
        ranks = environments(cli, f"cluster.address={cluster.address}", *gang, *shape)

    assert [env["TPU_WORKER_ID"] for env in ranks] == ["0", "1", "0", "1"]
    assert ranks[0]["TPU_NAME"] == ranks[1]["TPU_NAME"] != ranks[2]["TPU_NAME"] == ranks[3]["TPU_NAME"]
    assert [env["MEGASCALE_SLICE_ID"] for env in ranks] == ["0", "0", "1", "1"]
    first = cli.status()["workers"][0]["address"]
    for env in ranks:
        assert (env["MEGASCALE_COORDINATOR_ADDRESS"], env["MEGASCALE_NUM_SLICES"]) == (first, "2")
        assert env["JAX_PLATFORMS"] == "tpu,cpu"
        assert not {"TPU_VISIBLE_CHIPS", "TPU_VISIBLE_DEVICES"} & set(env)


def test_a_2x4_runs_on_two_hosts_or_on_one(cli, tmp_path_factory):
    hosts = [*tpu_slice("one", "v6e-8", "2x4", 1, chips=8), *reversed(tpu_slice("two", "v6e-8", "2x4", 2))]
    with RayCluster(tmp_path_factory.mktemp("cluster"), workers=hosts) as cluster:
        cli.use(cluster, cluster.head)
        gang = [f"cluster.address={cluster.address}", "cluster.accelerator=v6e", "cluster.topology=2x4"]
        gang += ["cluster.processes_per_node=null", "cluster.devices_per_process=null", "mesh.expert=8"]
        on_two, on_one = (environments(cli, *gang, f"cluster.nodes={nodes}") for nodes in (2, 1))

    assert [(env["TPU_NAME"], env["TPU_WORKER_ID"]) for env in on_two] == [("two", "0"), ("two", "1")]
    assert [env["TPU_NAME"] for env in on_one] == ["one"]


def test_a_spare_slice_takes_the_place_of_one_that_loses_a_host(cli, tmp_path_factory):
    hosts = [*tpu_slice("east", "v4-16", "2x2x2", 2), *reversed(tpu_slice("west", "v4-16", "2x2x2", 2))]
    with RayCluster(tmp_path_factory.mktemp("cluster"), workers=hosts) as cluster:
        cli.use(cluster, cluster.head)
        gang = ["cluster.accelerator=v4", "cluster.topology=2x2x2", "cluster.nodes=2", "cluster.spare_nodes=1"]
        shape = ["cluster.processes_per_node=null", "cluster.devices_per_process=null", "mesh.expert=8"]
        script = 'echo "$GRUG_RANK is $TPU_NAME-$TPU_WORKER_ID"; [ $TPU_NAME = west ] || sleep 600'
        run = cli.launch(f"cluster.address={cluster.address}", *gang, *shape, "--", "sh", "-c", script)
        run.expect("is east", 2)
        eventually(lambda: len(cli.status()["spare_nodes"]) == 2)
        cluster.kill(cluster.nodes[1])
        output = run.finish()

    assert "0 is west-0" in output and "1 is west-1" in output


@pytest.mark.parametrize(("name", "topology"), [("v4", "2x2x4"), ("v5e", "4x4"), ("v5p", "4x4x8"), ("v6e", "8x8")])
def test_a_slice_is_claimed_by_the_name_that_ray_gives_it(name, topology):
    from ray._private.accelerators.tpu import infer_tpu_pod_type_from_topology

    words = [f"cluster.accelerator={name}", f"cluster.topology={topology}", "cluster.address=auto"]
    cluster = grug.load(grug.LaunchConfig(), words, command=["x"]).config.cluster
    pod_type = infer_tpu_pod_type_from_topology(topology, cluster.profile.ray_name)
    assert slices.head_bundle(cluster) == {f"TPU-{pod_type}-head": 1}


def test_only_whole_slices_are_claimed_and_kept():
    words = ["cluster.accelerator=v6e", "cluster.topology=4x4", "cluster.address=auto"]
    cluster = grug.load(grug.LaunchConfig(), words, command=["x"]).config.cluster
    full, shape = {"CPU": 8, "TPU": 4}, {"ray.io/tpu-pod-type": "v6e-16", "ray.io/tpu-topology": "4x4"}

    def host(name, worker):
        return {"ray.io/tpu-slice-name": name, "ray.io/tpu-worker-id": str(worker)}

    nodes = [fitting.Node("", full, full, shape | host(name, n), f"{name}{n}") for name in "ab" for n in range(4)]
    any_head = shape | {"ray.io/tpu-worker-id": "0"}

    assert slices.head_bundle(cluster) == {"TPU-v6e-16-head": 1}
    assert slices.head_selector(cluster, nodes) == slices.head_selector(cluster, []) == any_head
    assert slices.head_selector(cluster, nodes[:-1]) == any_head | {"ray.io/tpu-slice-name": "!in(b)"}

    claimed = [replace(node, free=full | {"TPU-v6e-16-head": int(node.id == "b0")}) for node in nodes]
    found = survey.nodes_found(cluster, claimed, set(), set(), growing=False)
    assert [node.id for node in found.busy] == ["a0"]
    assert [(node.domain, node.position) for node in found.free[3:]] == [("b", n) for n in range(4)]


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        (["cluster.accelerator=h100", "env.JAX_PLATFORMS=cpu"], "JAX would run on the CPU, and the plan has h100"),
        (["env.JAX_NUM_CPU_DEVICES=3"], "JAX sees 2 processes and 6 devices"),
    ],
)
def test_devices_that_differ_from_the_plan_exit_3(cli, overrides, cause):
    assert cause in cli.run(LOCAL, *overrides, code=3)


@pytest.mark.parametrize(
    ("overrides", "shape"),
    [
        ("accelerator=h100 nodes=2", (2, 8, 1, None)),
        ("accelerator=h100 processes_per_node=1", (1, 1, 8, None)),
        ("accelerator=gb200 devices_per_process=2", (1, 2, 2, None)),
        ("accelerator=v5e topology=2x4", (1, 1, 8, "2x4")),
        ("accelerator=v6e topology=8x8 slices=2", (32, 1, 4, "8x8")),
        ("accelerator=v5p nodes=32", (32, 1, 4, "4x4x8")),
    ],
)
def test_the_profile_shapes_the_gang(overrides, shape):
    cluster = grug.load(
        grug.LaunchConfig(), [f"cluster.{word}" for word in overrides.split()], command=["x"]
    ).config.cluster
    assert (cluster.nodes, cluster.processes_per_node, cluster.devices_per_process, cluster.topology) == shape


@pytest.mark.parametrize(
    ("overrides", "advice"),
    [
        ("cluster.accelerator=v5e cluster.nodes=3", "is no v5e slice"),
        ("cluster.accelerator=v4 cluster.topology=4x4", "2x2x4"),
        ("cluster.accelerator=v4 cluster.topology=2x2x2 cluster.nodes=3", "Set it to 2"),
        ("cluster.accelerator=v4 cluster.topology=2x2x2 cluster.slices=2 mesh.expert=16", "Only mesh.data may cross"),
        ("cluster.accelerator=h100 cluster.slices=2", "is for TPUs"),
        ("cluster.runtime_env.env_vars.HF_TOKEN=x", "env_from_shell"),
    ],
)
def test_a_gang_that_the_hardware_cannot_hold_is_refused(overrides, advice):
    with pytest.raises(grug.ConfigError, match=advice):
        grug.load(grug.LaunchConfig(), overrides.split(), command=["x"])


def test_an_expert_group_wider_than_nvlink_is_a_warning():
    wide = ["cluster.nodes=2", "mesh.expert=16"]
    assert "NVLink" in grug.load(grug.LaunchConfig(), ["cluster.accelerator=h100", *wide], command=["x"]).warnings[0]
    assert not grug.load(
        grug.LaunchConfig(), ["cluster.accelerator=gb200", "cluster.nodes=4", wide[1]], command=["x"]
    ).warnings


def test_expert_groups_are_neighbours_whatever_the_order_of_the_axes():
    mesh = build_mesh({"expert": 2, "data": 2}, jax.devices())
    assert mesh.axis_names == ("expert", "data")
    assert [[device.id for device in group] for group in mesh.devices.T] == [[0, 1], [2, 3]]


def test_a_mixed_cluster_gives_the_gang_the_named_kind_of_gpu():
    cluster = grug.ClusterConfig(address="auto", accelerator="h100", processes_per_node=8)
    full = {"CPU": 64, "GPU": 8}
    nodes = [fitting.Node("", full, full, {fitting.ACCELERATOR_LABEL: kind}, kind) for kind in ("A100", "H100")]
    mixed, wrong = (survey.nodes_found(cluster, each, set(), set(), growing=False).free for each in (nodes, nodes[:1]))
    assert [node.id for node in mixed] == ["H100"]
    assert "has A100 nodes" in misfits(cluster, 1, wrong)[0]


def test_a_gpus_cpus_are_those_of_its_numa_node(tmp_path):
    last = max(os.sched_getaffinity(0))
    files = {
        "bus/pci/devices/0000:3b:00.0/numa_node": "1\n",
        "bus/pci/devices/0000:5e:00.0/numa_node": "-1\n",
        "devices/system/node/node1/cpulist": f"{last},9000-9003\n",
        "nvidia-smi": "#!/bin/sh\necho '0, GPU-aa, 00000000:3B:00.0'; echo '1, GPU-bb, 00000000:5E:00.0'",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    (tmp_path / "nvidia-smi").chmod(0o755)
    found = [
        nearby_cpus({"PATH": str(tmp_path), "CUDA_VISIBLE_DEVICES": mask}, tmp_path) for mask in ("0", "GPU-aa", "1")
    ]
    assert found == [[last], [last], None]


def test_a_worker_is_pinned_to_the_cpus_that_it_is_given(tmp_path):
    tree = ProcessTree(["nproc"], {"PATH": os.environ["PATH"]}, scratch=tmp_path, cpus=[max(os.sched_getaffinity(0))])
    with tree.output as output:
        assert (output.read(), tree.wait()) == (b"1\n", 0)
