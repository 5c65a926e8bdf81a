import json
import re
import socket
import sys
from pathlib import Path

import pytest
from support.harness import LOCAL, program

from grug.config.sections.memory import AllocatorConfig
from grug.errors import LaunchError
from grug.hostmem import allocator

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="jemalloc is preloaded on Linux only")

ONE = [LOCAL, "cluster.processes_per_node=1", "mesh.expert=1"]
PROGRAMS = Path(__file__).parent / "programs"
IDLE = program(PROGRAMS / "do_nothing.py")


def buffers(cli, *overrides, wait=0):
    output = cli.run(*ONE, *overrides, *program(PROGRAMS / "cycle_a_buffer.py", wait))
    return json.loads(re.search(r"result (.*)", output)[1])


def test_a_large_buffer_is_reused_and_then_returned_within_three_decay_periods(cli):
    result = buffers(cli, wait=30)
    assert result["faults"] < 0.05
    assert result["kept"] > 0.9
    assert result["later"] <= 0.05


@pytest.mark.parametrize("override", ["allocator.dirty_decay_ms=0", "allocator.reuse_large=false"])
def test_a_large_buffer_goes_back_at_once(cli, override):
    result = buffers(cli, override)
    assert result["faults"] > 0.9
    assert result["kept"] < 0.05


def test_one_key_from_the_shell_wins_and_keeps_the_others(cli):
    output = cli.run(LOCAL, *IDLE, env={"MALLOC_CONF": "dirty_decay_ms:0"})
    assert re.search(r"inside ranks 0-1: jemalloc .* dirty_decay_ms=0 .*arenas=2", output)
    read_back = [worker["allocator"] for worker in cli.json("status", cli.run_dir)["workers"]]
    assert [(each["dirty_decay_ms"], each["arenas"], each["background_thread"]) for each in read_back] == [
        (0, 2, True)
    ] * 2


def test_the_system_allocator_is_proven_too(cli):
    cli.run(*ONE, "allocator.kind=system", *IDLE)
    assert cli.status()["workers"][0]["allocator"] == {"kind": "system"}


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("allocator.path=/no/such/libjemalloc.so", "/no/such/libjemalloc.so"),
        ("env.LD_PRELOAD=/no/such/libextra.so", "/no/such/libextra.so"),
        ("env.MALLOC_CONF=tcache:perhaps", "tcache:perhaps"),
        ("allocator.path=/bin/sh", "/bin/sh"),
    ],
)
def test_a_policy_that_cannot_take_effect_stops_the_launch_before_the_command(cli, override, cause):
    output = cli.run(LOCAL, override, "--", "touch", "ran", code=3)
    assert cause in output
    assert f"on {socket.gethostname()}" in output
    assert not (cli.folder / "ran").exists()


def test_a_wrapper_that_changes_the_policy_is_caught_before_training(cli):
    wrapped = ["--", "env", "MALLOC_CONF=narenas:7", sys.executable, PROGRAMS / "create_file.py", "ran"]
    assert "allocator.arenas reads back as 7, not 2" in cli.run(LOCAL, *wrapped, code=3)
    assert not (cli.folder / "ran").exists()


def test_a_library_whose_path_has_a_space_is_preloaded(cli):
    library = cli.folder / "my libs" / "libjemalloc.so"
    library.parent.mkdir()
    library.symlink_to(allocator.find_jemalloc(None))
    cli.run(*ONE, f"allocator.path={library}", *IDLE)
    assert cli.status()["workers"][0]["allocator"]["kind"] == "jemalloc"


def test_the_users_own_sitecustomize_still_runs(cli):
    command = program(PROGRAMS / "print_site_mark.py")
    assert "theirs ran" in cli.run(*ONE, f"env.PYTHONPATH={PROGRAMS}/users_site", *command)
    assert cli.status()["workers"][0]["allocator"]["reuse_large"]


def test_a_misspelt_key_in_a_nodes_own_environment_is_caught():
    env = {"LD_PRELOAD": allocator.find_jemalloc(None), "MALLOC_CONF": "dirty_decay_mss:5"}
    with pytest.raises(LaunchError, match="Invalid conf pair: dirty_decay_mss"):
        allocator.probe(AllocatorConfig(), env)


def test_only_the_default_falls_back_where_nothing_can_be_preloaded(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "platform", "darwin")
    fallback = allocator.preload(AllocatorConfig(), {}, demanded=False, scratch=tmp_path)
    assert (fallback.policy.kind, "LD_PRELOAD" in fallback.env) == ("system", False)
    assert "using the system allocator" in fallback.warnings[0]
    with pytest.raises(LaunchError, match=r"allocator\.kind=system"):
        allocator.preload(AllocatorConfig(), {}, demanded=True, scratch=tmp_path)
