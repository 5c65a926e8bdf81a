"""Each profile against the compilers that read it. An unknown flag aborts the process."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from support.tpu import with_libtpu

from grug.config.env.profiles import entries_for, uses_ragged_dispatch
from grug.config.loading import load
from grug.config.profiles import GB, PROFILES, GiB
from grug.errors import ConfigError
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


def documented_rows():
    """The rows of the two tables in docs/reference/accelerators.md."""
    for name, profile in PROFILES.items():
        device = f"{profile.device_memory / GiB:.0f} GiB" if profile.device_memory else "none"
        host = f"{profile.host_memory / GB:.0f} GB" if profile.host_memory else "not set"
        yield f"| `{name}` | {profile.devices_per_node} | {device} | {host} |"
    for entry in all_entries():
        users = ", ".join(name for name, profile in PROFILES.items() if entry in profile.entries) or "ragged, on GPUs"
        yield f"| {users} | `{entry.name}` | `{entry.value}` | {entry.reason} |"


def test_the_manual_shows_every_profile_as_it_is():
    page = (Path(__file__).parents[2] / "docs/reference/accelerators.md").read_text().partition("## Sources")[0]
    rows = [line for line in page.splitlines() if line.startswith("| ") and not line.startswith("| Profile")]
    assert rows == list(documented_rows())
