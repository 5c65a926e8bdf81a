"""`grug plan --fit` with the real TPU compiler."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support.harness import eventually
from support.namespaces import ISOLATED, can_isolate
from support.tpu import needs_libtpu, with_libtpu

from grug.cli.main import main
from grug.config.loading import load
from grug.fit.tpu import bytes_refused
from grug.shapes import state_bytes

GiB = 2**30
SMALL = ["cluster.accelerator=v6e", "trainer.model.layers=1", "trainer.data.batch=8"]


@pytest.fixture
def config(tmp_path):
    (tmp_path / "run.yaml").write_text("mesh: {data: -1, expert: 4}\n")
    return str(tmp_path / "run.yaml")


def plan_fit(cli, *words, env=None):
    command = [*cli.program, "plan", "--fit", *words]
    return subprocess.run(command, cwd=cli.folder, env=cli.env | (env or {}), capture_output=True, text=True)


@needs_libtpu
def test_two_slices_compile_with_no_network_lock_or_litter(cli, config, tmp_path):
    trace, scratch = tmp_path / "trace", tmp_path / "scratch"
    scratch.mkdir()
    if traced := shutil.which("strace"):
        calls = "trace=connect,sendto,openat"
        cli.program = [traced, "-f", "--seccomp-bpf", "-qq", "-e", calls, "-o", str(trace), *cli.program]
    if can_isolate():
        cli.program = [*ISOLATED, *cli.program]
    words = [*SMALL, "cluster.topology=2x2", "cluster.slices=2", "trainer.data.sequence=8"]
    # The config removes the shell's bad flag, so the compiler must not see it.
    shell = {"TMPDIR": str(scratch), "XLA_FLAGS": "--no_such_flag"}
    done = plan_fit(cli, config, *words, "env.XLA_FLAGS=null", "--json", env=shell)
    assert done.returncode == 0, done.stderr

    fit, resolved = json.loads(done.stdout)["fit"], load(config, words)
    state = state_bytes(resolved.config, resolved.mesh)
    assert (fit["method"], fit["fits"]) == ("compiled", True)
    assert state.weights + state.optimizer < fit["device_bytes"] < GiB
    assert 31 * GiB < fit["device_limit_bytes"] < 32 * GiB
    assert not list(scratch.iterdir())
    if traced:
        assert "libtpu.so" in trace.read_text()
        assert not re.findall(r".*(?:AF_INET|libtpu_lockfile|O_CREAT.*tpu_logs|tpu_logs.*O_CREAT).*", trace.read_text())


@needs_libtpu
def test_the_compilers_refusal_gives_figures_advice_and_one_document(cli, config):
    words = [*SMALL, "trainer.model.experts=8192", "trainer.model.hidden=1024", "trainer.model.expert_hidden=1024"]
    done = plan_fit(cli, config, *words, "--json")
    assert done.returncode == 2, done.stderr
    fit = json.loads(done.stdout)["fit"]
    assert not fit["fits"]
    assert "RESOURCE_EXHAUSTED" in fit["compiler_error"]
    # Each chip has 24 GiB of weights, and twice that of moments.
    assert fit["device_limit_bytes"] < 72 * GiB < fit["device_bytes"] < 150 * GiB
    assert re.search(r"optimizer state +48.\d GiB +offload.optimizer=true", done.stderr)


@needs_libtpu
@pytest.mark.parametrize("variable", ["LIBTPU_INIT_ARGS", "XLA_FLAGS"])
def test_the_plans_flags_reach_the_compiler(cli, config, variable):
    done = plan_fit(cli, config, *SMALL, f"env.{variable}=--xla_no_such_flag=1")
    assert done.returncode == 2
    assert re.search("rejects a flag: .*xla_no_such_flag", done.stderr)


@pytest.mark.slow
@needs_libtpu
def test_every_kind_of_slice_has_the_devices_and_memory_of_its_profile():
    child = with_libtpu(Path(__file__).parent / "programs/describe_slices.py")
    assert child.returncode == 0, child.stderr


@needs_libtpu
def test_the_compiler_does_not_outlive_a_killed_plan(cli, tmp_path):
    command = cli.start("plan", "mixtral-8x7b", "--fit", env={"TMPDIR": str(tmp_path)})
    eventually(lambda: list(tmp_path.glob("grug-fit-*/tpu_driver.INFO")), "the compiler to start")
    command.process.kill()
    eventually(lambda: not cli.survivors(), "the compiler to end")
    assert not list(tmp_path.glob("grug-fit-*"))


def test_a_missing_libtpu_names_the_extra(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "libtpu", None)
    monkeypatch.delenv("TPU_LIBRARY_PATH", raising=False)
    assert main(["plan", "olmoe-1b-7b", "--fit"]) == 2
    assert "grug-launch[tpu]" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        ("Ran out of memory on HBM, the total memory required for HLO temporaries (1.50T) exceeds", 1536 * GiB),
        ("Ran out of memory in memory space hbm. Used 96.25G of 95.74G hbm.", 96.25 * GiB),
        ("Allocation (size=4096) would exceed memory (size=1024) :: [shape = 'f32[1024]', space=hbm]", 4096),
        ("Allocation (size=4096) would exceed memory (size=1024) :: [shape = 'f32[1024]', space=vmem]", None),
        ("Ran out of memory in memory space vmem. Used 130.00M of 128.00M vmem.", None),
    ],
)
def test_only_errors_about_the_chips_main_memory_give_a_size(error, expected):
    assert bytes_refused(error) == expected
