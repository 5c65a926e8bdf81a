"""Each profile against the compilers that read it. An unknown flag aborts the process."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support.tpu import with_libtpu

from grug.cli.main import main
from grug.config.env.profiles import entries_for, uses_ragged_dispatch
from grug.config.loading import load
from grug.config.profiles import GB, PINNED_LIMIT, PROFILES, GiB
from grug.config.resolved import Resolved
from grug.config.schema import LaunchConfig
from grug.config.sizes import resized
from grug.errors import ConfigError
from grug.fit.verdict import check_fit
from grug.planning.plan import plan

DROPLESS = "trainer.model.capacity_factor=null"
GB200 = ("cluster.accelerator=gb200", "cluster.nodes=1")
OVERLAP = "--xla_gpu_experimental_parallel_collective_overlap_limit"
START_COMPILER = str(Path(__file__).with_name("start_compiler.py"))


def resolve(*overrides, command=None):
    unset = ("cluster.processes_per_node=null", "cluster.devices_per_process=null", "trainer.data.batch=256")
    return load("tiny", [*unset, "cluster.address=auto", "run.dir=/shared/run", *overrides], shell={}, command=command)


def all_entries():
    ragged = entries_for(resolve(*GB200, DROPLESS).config)
    return list(dict.fromkeys([*(entry for profile in PROFILES.values() for entry in profile.entries), *ragged]))


def all_flags(name):
    return " ".join(entry.value for entry in all_entries() if entry.name == name)


def start_xla(flags):
    command = [sys.executable, START_COMPILER, "xla"]
    return subprocess.run(command, env=os.environ | {"XLA_FLAGS": flags}, capture_output=True, text=True)


def start_libtpu(flags):
    return with_libtpu(START_COMPILER, "libtpu", flags=flags)


@pytest.mark.slow
@pytest.mark.both_ends
@pytest.mark.parametrize(("name", "start"), [("XLA_FLAGS", start_xla), ("LIBTPU_INIT_ARGS", start_libtpu)])
def test_the_compiler_accepts_every_flag_and_refuses_a_misspelt_one(name, start):
    flags = all_flags(name)
    accepted = start(flags)
    assert accepted.returncode == 0, accepted.stderr
    refused = start(flags.replace("_limit_", "_limt_"))
    assert refused.returncode != 0 and "_limt_" in refused.stderr


@pytest.mark.both_ends
def test_jax_knows_every_variable_that_is_named_for_it():
    import jax

    assert {entry.name.lower() for entry in all_entries() if entry.name.startswith("JAX_")} <= set(jax.config.values)


@pytest.mark.both_ends
def test_jax_passes_the_gb200_memory_settings_to_its_cuda_client(monkeypatch):
    from jaxlib.xla_client import generate_pjrt_gpu_plugin_options

    for entry in PROFILES["gb200"].entries:
        if entry.name.startswith("XLA_PYTHON_"):
            monkeypatch.setenv(entry.name, entry.value)
    options = generate_pjrt_gpu_plugin_options()
    assert (options["allocator"], options["memory_fraction"]) == ("cuda_async", 0.75)


@pytest.mark.parametrize(
    ("overrides", "command", "limit"),
    [
        ([], None, 4),
        ([DROPLESS], None, 1),
        ([DROPLESS, "trainer.model.dropless_dispatch=rounds"], None, 4),
        ([DROPLESS], ["mine"], 4),
    ],
)
def test_collectives_stop_overlapping_only_for_ragged_dispatch(overrides, command, limit):
    flags = plan(resolve(*GB200, *overrides, command=command)).workers[0].env["XLA_FLAGS"].split()
    assert [flag for flag in flags if flag.startswith(OVERLAP)] == [f"{OVERLAP}={limit}"]
    assert "--xla_gpu_enable_command_buffer=" in flags


@pytest.mark.parametrize(
    ("accelerator", "nodes", "slices", "expected"),
    [("h100", 2, 1, True), ("v5e", 4, 1, True), ("v5e", 8, 1, False), ("v5e", 8, 2, True), ("v6e", 8, 1, True)],
)
def test_dispatch_is_ragged_where_one_slice_supports_it(accelerator, nodes, slices, expected):
    cluster = [f"cluster.accelerator={accelerator}", f"cluster.nodes={nodes}", f"cluster.slices={slices}"]
    assert uses_ragged_dispatch(resolve(DROPLESS, *cluster).config) == expected


def test_cpu_dispatches_in_rounds_and_refuses_to_plan_ragged():
    assert not uses_ragged_dispatch(load("tiny", [DROPLESS], shell={}).config)
    with pytest.raises(ConfigError, match="Use auto or rounds"):
        plan(load("tiny", [DROPLESS, "trainer.model.dropless_dispatch=ragged"], shell={}))


def cluster_of(*overrides):
    return load(LaunchConfig(), ["cluster.address=auto", *overrides], shell={}, command=["train"]).config.cluster


@pytest.mark.parametrize(("accelerator", "host_memory"), [("v5e", 192 * GB), ("v6e", 720 * GB)])
@pytest.mark.parametrize(
    ("overrides", "hosts", "chips"),
    [
        ("cluster.topology=2x4", 1, 8),
        ("cluster.devices_per_process=8", 1, 8),
        ("cluster.nodes=2", 2, 4),
        ("cluster.topology=2x4 cluster.devices_per_process=4", 2, 4),
        ("cluster.topology=2x4 cluster.slices=2 cluster.nodes=2", 2, 8),
        ("cluster.topology=2x4 cluster.slices=2 cluster.nodes=4", 4, 4),
    ],
)
def test_a_2x4_has_one_host_or_two(accelerator, host_memory, overrides, hosts, chips):
    cluster = cluster_of(f"cluster.accelerator={accelerator}", *overrides.split())
    assert (cluster.topology, cluster.nodes, cluster.devices_per_node) == ("2x4", hosts, chips)
    assert plan(LaunchConfig(cluster=cluster)).host_memory.limit == host_memory * chips // 4


@pytest.mark.parametrize(
    ("accelerator", "label", "expected"),
    [("b200", "B200", True), ("b200", "GB200", False), ("h200", "GH200", False), ("a100", "A100-80G", True)],
)
def test_a_nodes_label_names_only_its_own_accelerator(accelerator, label, expected):
    assert cluster_of(f"cluster.accelerator={accelerator}").is_accelerator(label) == expected


def describe(name, like, memory="96GiB", **others):
    settings = {"like": like, "device_memory": memory, **others}
    return [f"cluster.accelerator={name}", *(f"cluster.accelerator_profile.{key}={settings[key]}" for key in settings)]


def test_a_user_describes_a_gpu():
    words = [*describe("gb300", "gb200", "288GB", devices_per_node=2, nvlink_nodes=36), "cluster.nodes=4"]
    resolved = Resolved.from_json(resolve(*words).to_json())
    planned = plan(resolved)
    assert (len(planned.workers), resolved.config.cluster.profile.nvlink_nodes) == (8, 36)
    assert planned.workers[1].to_json()["origins"]["XLA_PYTHON_CLIENT_ALLOCATOR"] == "gb300 profile"
    assert (check_fit(planned).device_limit_bytes, planned.host_memory.limit) == (0.75 * 288 * GB, None)


def test_a_user_describes_a_tpu_or_corrects_a_profile():
    cluster = cluster_of(*describe("v9", "v5p"), "cluster.topology=2x4x6")
    assert (cluster.nodes, cluster.devices_per_node, cluster.profile.ray_name) == (12, 4, "v9")
    assert cluster_of(*describe("a100", "null", "40GiB")).profile.device_memory == 40 * GiB


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["cluster.accelerator=mi300x"], "To describe another, set cluster.accelerator_profile.like"),
        (describe("x1", "h10"), "like=h10 is no profile. Did you mean h100?"),
        (describe("x1", "h100", "null"), "device_memory is not set for x1"),
        (describe("h200", "h100"), "it knows h200"),
        (describe("a b", "h100"), "is not a name"),
        ([*describe("v9", "v5p"), "cluster.topology=3x3x3"], "27 chips"),
        (["cluster.accelerator=v5e", "cluster.topology=2x4", "cluster.nodes=3"], "Set it to 1"),
    ],
)
def test_a_bad_description_is_refused(words, message):
    with pytest.raises(ConfigError, match=re.escape(message)):
        cluster_of(*words)


ALL_OFFLOADS = [f"offload.{name}=true" for name in ("optimizer", "master_weights", "activations")]


@pytest.mark.parametrize("accelerator", [name for name, each in PROFILES.items() if each.platform == "gpu"])
def test_the_pinned_limit_holds_what_is_offloaded(accelerator):
    words = [f"cluster.accelerator={accelerator}", "cluster.nodes=1", "cluster.processes_per_node=4", "mesh.expert=4"]
    planned = plan(load("mixtral-8x7b", [*words, "cluster.devices_per_process=1", *ALL_OFFLOADS], shell={}))
    needed = planned.host_memory.per_process["offloaded_state"]
    assert 192 * GiB < needed < int(planned.workers[0].env[PINNED_LIMIT]) * GiB < 2 * needed


def test_the_pinned_limit_follows_a_commands_size_and_the_gangs_and_yields_to_the_user(capsys):
    def limit(resolved):
        return plan(resolved).workers[0].env.get(PINNED_LIMIT)

    own = ["cluster.accelerator=h200", "memory.offloaded_per_process=100GiB"]
    assert [limit(resolve(*words, command=["train"])) for words in (own[:1], own)] == [None, "148"]
    hero = load("hero", shell={})
    assert (limit(hero), int(limit(resized(hero, 160))) > 192) == ("192", True)
    assert main(["plan", "tiny", *own, f"env.{PINNED_LIMIT}=80", "--", "train"]) == 0
    assert f"command line: {PINNED_LIMIT} allows 80 GiB of pinned memory, and each" in capsys.readouterr().err


def documented_rows():
    """The rows of the two tables in docs/reference/accelerators.md."""
    for name, profile in PROFILES.items():
        device = f"{profile.device_memory / GiB:.0f} GiB" if profile.device_memory else "none"
        host = f"{profile.host_memory / GB:.0f} GB" if profile.host_memory else "not set"
        peak = f"{profile.peak_flops / 1e12:,.0f}" if profile.peak_flops else "not set"
        yield f"| `{name}` | {profile.devices_per_node} | {device} | {host} | {peak} |"
    for entry in all_entries():
        users = ", ".join(name for name, profile in PROFILES.items() if entry in profile.entries) or "ragged, on GPUs"
        yield f"| {users} | `{entry.name}` | `{entry.value}` | {entry.reason} |"


def test_the_manual_shows_every_profile_as_it_is():
    page = (Path(__file__).parents[2] / "docs/reference/accelerators.md").read_text().partition("## Sources")[0]
    rows = [line for line in page.splitlines() if line.startswith("| ") and not line.startswith("| Profile")]
    assert rows == list(documented_rows())
