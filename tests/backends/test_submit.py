"""`grug submit`, from a machine outside a real cluster whose nodes differ."""

import subprocess
import sys
import threading
from pathlib import Path

import psutil
import pytest
from support.cluster import Node, RayCluster, can_bridge, refusing_address
from support.harness import LOCAL, SMALL_MODEL, Harness, eventually, loop
from support.receivers import recorded_kinds, recording_command

from grug.hostmem.allocator import find_jemalloc
from grug.rundir.directory import RunDirectory
from grug.rundir.lease import live_owner

PROGRAMS = Path(__file__).parent / "programs"
TWO_NODES = ["cluster.nodes=2", "cluster.processes_per_node=1"]
SECRET = "s3cr3t-value-42"


@pytest.fixture(scope="module")
def hidden(tmp_path_factory):
    return tmp_path_factory.mktemp("hidden")


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, hidden):
    hides = [hidden / "from-head", hidden / "from-node1"] if can_bridge() else [None, None]
    head = Node(cpus=0, env={"NCCL_DEBUG": "HEAD", "NCCL_ONLY_ON_HEAD": "1"}, hides=hides[0])
    workers = [
        Node(env={"XLA_FLAGS": "--xla_cpu_enable_fast_math=true", "NCCL_DEBUG": "NODE", "WHERE": "zero"}),
        Node(env={"MALLOC_CONF": "narenas:3", "OMP_NUM_THREADS": "5", "WHERE": "one"}, hides=hides[1]),
    ]
    with RayCluster(tmp_path_factory.mktemp("cluster"), head, workers, jobs=True) as cluster:
        yield cluster


@pytest.fixture
def submit(cli, cluster):
    cli.use(cluster)

    def submit(*words, code=0, env=None):
        start = ["submit", "tiny", f"run.dir={cli.run_dir}", "--address", cluster.url]
        return cli(*start, *words, code=code, env=env)

    return submit


@pytest.fixture
def refusing():
    with refusing_address() as address:
        yield address


@pytest.fixture
def changing_module(tmp_path_factory):
    """A package with a log in it that grows all the time."""
    folder = tmp_path_factory.mktemp("module")
    done = threading.Event()

    def write():
        with open(folder / "nohup.out", "wb", buffering=0) as log:
            while not done.wait(0.001):
                log.write(b".")

    # Reading this takes longer than the pause between two writes.
    (folder / "table.bin").write_bytes(bytes(8 * 2**20))
    writer = threading.Thread(target=write)
    writer.start()
    yield folder
    done.set()
    writer.join()


@pytest.mark.both_ends
def test_a_submitted_run_trains_across_nodes_and_outlives_its_submitter(cli, submit, changing_module):
    for name in "ab":
        (cli.folder / f"{name}.txt").write_text(f"Some text, of which {name} is the first word. " * 50)
    output = submit(
        *TWO_NODES,
        *SMALL_MODEL,
        "run.steps=5",
        "trainer.data.paths=*.txt",
        f"cluster.runtime_env.py_modules=[{changing_module}]",
    )
    assert "started: 2 workers" in output or "finished" in output
    assert cli.ended()["state"] == "finished"
    assert [step for step, _ in cli.losses()] == [1, 2, 3, 4, 5]
    assert len(list(Path(cli.run_dir).glob("tokens/*/*.tokens"))) == 2
    assert cli("logs", cli.run_dir).count("Tokenizing") == 1
    assert sorted(worker["allocator"]["arenas"] for worker in cli.json("status", cli.run_dir)["workers"]) == [2, 3]


def test_each_worker_gets_the_submitters_shell_and_code_over_its_own_nodes_environment(cli, cluster, submit, refusing):
    (cli.folder / "train.sh").write_text(
        '#!/bin/sh\nenv -0 > "$1/env-$WHERE"; find . -type f > "$1/files"; echo "key $HF_TOKEN"\n'
        'until [ -e "$1/go" ]; do sleep 0.1; done'
    )
    (cli.folder / "train.sh").chmod(0o755)
    (cli.folder / ".gitignore").write_text("*.big\n/launch\n")
    (cli.folder / "data.big").write_text("not code")
    for words in (["init", "-q"], ["add", "."], ["-c", "user.name=t", "-c", "user.email=t@t", "commit", "-qm", "t"]):
        subprocess.run(["git", *words], cwd=cli.folder, check=True)
    commit = subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=cli.folder, text=True).strip()
    shell = {"NCCL_DEBUG": "INFO", "XLA_FLAGS": "--xla_dump_hlo_as_text", "HF_TOKEN": SECRET, "RAY_ADDRESS": "wrong:1"}
    words = [*TWO_NODES, "env_from_shell=HF_TOKEN", "env.BOTH=$config", "cluster.runtime_env.env_vars.BOTH=job"]
    # The launcher would refuse to start without the URL.
    shell["HOOK"] = f"json://{refusing}/{SECRET}"
    words += ["alerts.url_from=HOOK", recording_command(cli.folder)]
    words += ["cluster.runtime_env.env_vars.JOB_ONLY=job", "--", "./train.sh", cli.folder]

    output = submit(*words, env=shell)

    assert cli.json("status", cli.run_dir)["state"] == "running"
    assert "already submitted" in submit(*words, env=shell, code=3)
    (cli.folder / "go").touch()
    status = cli.ended()
    assert (status["state"], status["attempts"], status["git"]["commit"]) == ("finished", 1, commit)
    zero, one = (
        dict(entry.split("=", 1) for entry in (cli.folder / f"env-{where}").read_text().split("\0") if entry)
        for where in ("zero", "one")
    )
    for env in (zero, one):
        assert (env["NCCL_DEBUG"], env["HF_TOKEN"], env["BOTH"], env["JOB_ONLY"]) == ("INFO", SECRET, "$config", "job")
        assert not {"HOOK", "NCCL_ONLY_ON_HEAD", "GRUG_PARCEL_PAD", "CUDA_VISIBLE_DEVICES"} & set(env)
    assert zero["XLA_FLAGS"] == "--xla_cpu_enable_fast_math=true --xla_dump_hlo_as_text"
    assert (one["XLA_FLAGS"], one["OMP_NUM_THREADS"]) == ("--xla_dump_hlo_as_text", "5")
    assert "OMP_NUM_THREADS" not in zero
    assert "narenas:2" in zero["MALLOC_CONF"] and "narenas:3" in one["MALLOC_CONF"]
    assert set((cli.folder / "files").read_text().split()) == {"./train.sh", "./.gitignore"}
    assert cli("logs", cli.run_dir, "--rank", "1") == "key ***\n"
    assert eventually(lambda: recorded_kinds(cli.folder)) == [("finished", "info")]

    jobs = cluster.run_on_head(PROGRAMS / "list_jobs.py", cluster.url)
    assert status["job"]["id"] in jobs
    folders = [Path(cli.run_dir), *(node.scratch for node in (cluster.head, *cluster.nodes))]
    search = subprocess.run(["grep", "-rlF", "--devices=skip", SECRET, *folders], capture_output=True, text=True)
    assert (search.stdout, SECRET in output + jobs) == ("", False)


def test_a_killed_launcher_is_started_again_on_the_nodes_that_it_held(cli, cluster, submit, tmp_path_factory):
    with Harness(tmp_path_factory.mktemp("unbroken")) as unbroken:
        unbroken.run(LOCAL, "run.steps=200", "checkpoint.every_steps=200", *loop())
    # With two CPUs for each node, the cluster has no room for a second gang.
    words = ["cluster.nodes=2", "cluster.processes_per_node=2", "cluster.devices_per_process=1", "run.steps=200"]
    words += ["checkpoint.every_steps=2", "env_from_shell=HF_TOKEN"]
    submit(*words, *loop(PROGRAMS / "cluster_faults.py", "SlowUntilGo", cli.folder), env={"HF_TOKEN": SECRET})
    eventually(cli.saved_steps)
    cli("set", cli.run_dir, "checkpoint.every_steps=100")
    directory = RunDirectory.existing(cli.run_dir)
    launcher = psutil.Process(live_owner(directory)["pid"])
    workers = [psutil.Process(worker["pid"]) for worker in cli.status()["workers"]]
    held = [*workers, *launcher.children(recursive=True)]
    assert SECRET not in f"{launcher.cmdline()} {launcher.environ()}"

    launcher.kill()

    def restarted():
        now = cli.status()
        assert now["state"] in ("pending", "running"), now
        return now["resumed_from"] and now

    again = eventually(restarted)
    assert [each for each in held if each.is_running() and each.status() != psutil.STATUS_ZOMBIE] == []
    assert {psutil.Process(worker["pid"]).environ()["HF_TOKEN"] for worker in again["workers"]} == {SECRET}
    (cli.folder / "go").touch()
    status = cli.ended()
    assert (status["state"], status["attempts"], directory.numbers("launches")) == ("finished", 2, [1, 2])
    assert directory.resolved()["config"]["checkpoint"]["every_steps"] == 100
    assert cli.losses() == unbroken.losses()
    assert [row["cause"] for row in cli.report()["recoveries"]] == ["launcher_lost"]

    parent, cli.run_dir = cli.run_dir, f"{cli.run_dir}-fork"
    assert "submitted as the Ray job" in cli("fork", parent, cli.run_dir, "--from", 100, env={"HF_TOKEN": SECRET})
    assert cli.ended()["state"] == "finished"
    assert cli.losses() == unbroken.losses()[100:]


def test_a_library_that_one_node_lacks_is_an_early_failure_that_names_the_node(cli, cluster, submit, hidden):
    if not cluster.namespaced:
        pytest.skip("network namespaces are not allowed here")
    library = hidden / "from-node1/libjemalloc.so"
    library.symlink_to(find_jemalloc(None))
    output = submit(*TWO_NODES, f"env.LD_PRELOAD={library}", "--", "true", code=3)
    assert "on node1" in output and str(library) in output
    assert cli.status()["state"] == "failed"
    assert str(library) in cli("logs", cli.run_dir)


@pytest.mark.parametrize(("folder", "node"), [("from-head", "head"), ("from-node1", "node1")])
def test_a_run_directory_that_a_node_does_not_share_is_caught(cli, cluster, submit, hidden, folder, node):
    if not cluster.namespaced:
        pytest.skip("network namespaces are not allowed here")
    cli.run_dir = str(hidden / folder / "run")
    output = submit(*TWO_NODES, "--", "touch", cli.folder / "ran", code=3)
    assert node in output and "does not see the run directory" in output
    assert not (cli.folder / "ran").exists()
    assert cli.json("status", cli.run_dir)["state"] == "failed"
    assert "does not see the run directory" in cli("logs", cli.run_dir)


def test_a_gang_that_can_never_be_placed_says_what_is_missing(submit):
    output = submit("cluster.accelerator=h100", "--", "true", code=3)
    assert "waiting for nodes: the gang needs 1 node with 2 CPU and 4 GPU each" in output
    assert "can never place the gang" in output


def test_a_wrong_token_and_an_unreachable_cluster_exit_3_and_create_nothing(cli, cluster, submit):
    assert "refuses this token" in submit("--", "true", env={"RAY_AUTH_TOKEN": "wrong"}, code=3)
    with refusing_address() as address:
        assert "cannot reach" in cli("submit", "tiny", f"run.dir={cli.run_dir}", f"--address={address}", code=3)
        assert not Path(cli.run_dir).exists()
        assert "cannot reach" in cli.run(f"cluster.address={address}", code=3)


def test_run_on_a_node_waits_for_busy_nodes_and_then_starts(cli, cluster):
    cli.use(cluster, cluster.head)
    both = [f"cluster.address={cluster.address}", "cluster.nodes=2"]
    first = cli.launch(*both, "--", "sh", "-c", f"echo up; until [ -e {cli.folder}/go ]; do sleep 0.1; done")
    first.expect("up", 4)
    cli.run_dir += "-second"
    second = cli.launch(*both, "--", "true")
    second.expect("2 are that large, and 0 of them free")
    assert cli.status()["state"] == "pending"
    (cli.folder / "go").touch()
    first.finish()
    second.finish()


def test_the_cluster_files_command_drains_its_own_node_and_never_the_head(cluster):
    if not cluster.namespaced:
        pytest.skip("network namespaces are not allowed here")

    def drain(node):
        command = [*cluster.on(node), sys.executable, "-P", "-m", "grug.backends.ray.drain", "100"]
        return subprocess.check_output(command, env=node.env, text=True)

    leaving = cluster.add(Node())
    assert "cannot be drained" in drain(cluster.head)
    assert drain(leaving) == "this node is drained\n"
    assert "nothing to drain" in drain(leaving)
    cluster.kill(leaving)
    assert all(any(process.name() == "raylet" for process in node.processes()) for node in cluster.nodes)
