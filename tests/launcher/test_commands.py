"""Any command as the worker, on both backends."""

import json
import os
import pty
import subprocess
import sys
from pathlib import Path

import pytest
from support.harness import LOCAL, program

import grug

AWKWARD = "$HOME ${x} `id` 'a' \"b\"  c;d \\ é #1 {other}"
PROGRAMS = Path(__file__).with_name("programs")


@pytest.mark.parametrize("backend", ["local", "ray"])
def test_values_arrive_byte_for_byte_and_secrets_reach_nothing_else(cli, backend):
    command = program(PROGRAMS / "record_surroundings.py")
    shell = {"NCCL_DEBUG": "INFO", "JAX_PLATFORMS": "tpu", "CUDA_VISIBLE_DEVICES": "", "RANK": "9", "GONE": "1"}
    overrides = [f"cluster.backend={backend}", f"env.ODD={AWKWARD}", "env.GONE=null", "--env.WANDB_API_KEY=abc123xyz"]
    output = cli.run(*overrides, *command, AWKWARD, "", "{grug.rank}/{grug.world_size}", "{grug.run_dir}", env=shell)

    for rank in (0, 1):
        argv, env = json.loads((cli.folder / f"seen{rank}").read_text())
        assert argv == [AWKWARD, "", f"{rank}/2", cli.run_dir]
        assert (env["ODD"], env["NCCL_DEBUG"], env["JAX_PLATFORMS"]) == (AWKWARD, "INFO", "cpu")
        assert (env["WANDB_API_KEY"], env["HOME"]) == ("abc123xyz", os.environ["HOME"])
        assert not {"CUDA_VISIBLE_DEVICES", "RANK", "GONE", "RAY_AUTH_TOKEN"} & set(env)
    assert "[rank 1] the key is ***" in output
    stored = b"".join(path.read_bytes() for path in Path(cli.run_dir).rglob("*") if path.is_file())
    assert b"the key is ***" in stored
    assert b"abc123xyz" not in stored + output.encode()


@pytest.mark.parametrize("backend", ["local", "ray"])
def test_the_first_rank_to_fail_stops_the_gang_and_nothing_outlives_the_run(cli, backend):
    command = program(PROGRAMS / "leave_daemon_and_fail.py")
    output = cli.run(f"cluster.backend={backend}", "faults.max_restarts=0", *command, code=1)
    assert cli.survivors() == []
    assert "rank 1" in output and "exited with code 7: giving up" in output
    status = cli.status()
    assert (status["state"], status["failure"]["rank"], status["failure"]["kind"]) == ("failed", 1, "error")


def test_a_second_run_on_a_live_directory_exits_3_and_leaves_the_first_unharmed(cli):
    gated = ["--", "sh", "-c", "echo up; until [ -e go ]; do sleep 0.05; done; echo through"]
    first = cli.launch(LOCAL, *gated)
    first.expect("up", 2)
    follower = cli.start("logs", cli.run_dir, "--follow", "--rank", "1")
    assert "belongs to a live run" in cli.run(LOCAL, *gated, code=3)
    assert cli.status()["state"] == "running"
    (cli.folder / "go").touch()
    first.finish()
    assert (cli.status()["state"], cli.status()["attempts"]) == ("finished", 1)
    assert follower.finish() == "up\nthrough\n"


def test_a_missing_program_exits_3(cli):
    assert "cannot run no-such-trainer" in cli.run(LOCAL, "--", "no-such-trainer", code=3)


def test_the_local_backend_needs_no_ray(cli):
    without_ray = {"PYTHONPATH": str(PROGRAMS / "without_ray")}
    cli.run(LOCAL, "allocator.kind=system", "--", "true", env=without_ray)
    assert "cluster.backend=local" in cli.run("--", "true", env=without_ray, code=3)


def test_logs_are_kept_for_each_rank_and_attempt(cli):
    for word in ("first", "second"):
        cli.run(LOCAL, "--", "sh", "-c", f"echo {word} $GRUG_RANK; printf unfinished >&2")
    assert cli("logs", cli.run_dir, "--rank=1", "--attempt", "1") == "first 1\nunfinished"
    assert cli("logs", cli.run_dir).splitlines()[::2] == ["[rank 0] second 0", "[rank 1] second 1"]
    assert "ranks 0 to 1" in cli("logs", cli.run_dir, "--rank", "2", code=2)
    assert "has had 2" in cli("logs", cli.run_dir, "--attempt", "3", code=2)


@pytest.mark.parametrize("command", ["status", "logs", "report"])
def test_a_folder_that_is_no_run_exits_2(cli, command):
    assert "is not a run directory" in cli(command, cli.folder, code=2)


def test_someone_elses_checkpoints_folder_is_left_alone(cli):
    Path(cli.run_dir, "checkpoints").mkdir(parents=True)
    assert "not a grug run" in cli.run(LOCAL, "--", "true", code=2)
    assert os.listdir(cli.run_dir) == ["checkpoints"]


def test_status_imports_neither_jax_nor_ray(cli):
    cli.run(LOCAL, "--", "true")
    imported = cli("status", cli.run_dir, env={"PYTHONPROFILEIMPORTTIME": "1"}).split()
    assert "grug.report.status" in imported
    assert not {"jax", "ray"} & set(imported)


@pytest.mark.slow
def test_python_runs_a_config_and_raises_its_failure(tmp_path):
    def config(*command):
        run = grug.RunConfig(dir=str(tmp_path / command[0]), command=command)
        return grug.LaunchConfig(run=run, cluster=grug.ClusterConfig(backend="local"))

    assert grug.run(config("true")).state == "finished"
    with pytest.raises(grug.RunFailed, match="exited with code 1"):
        grug.run(config("false"))
    with pytest.raises(grug.LaunchError, match="cannot run"):
        grug.run(config("no-such-trainer"))


def test_a_terminal_gets_one_redrawn_progress_line(cli):
    command = program(PROGRAMS / "report_steps.py")
    words = ["run", "tiny", LOCAL, "cluster.processes_per_node=1", "mesh.expert=1", "run.steps=4", *command]
    terminal, theirs = pty.openpty()
    subprocess.run([*cli.program, *words], cwd=cli.folder, env=cli.env, stdout=theirs, stderr=theirs, check=True)
    shown = os.read(terminal, 1 << 16).decode()
    os.close(terminal)
    os.close(theirs)
    assert "\r\x1b[Kstep 4/4  loss 0.250" in shown
    assert "tokens/s" in shown and "left" in shown


@pytest.mark.slow
def test_a_worker_outside_a_launch_says_how_to_start_it():
    result = subprocess.run([sys.executable, PROGRAMS / "report_steps.py"], capture_output=True, text=True)
    assert "grug run CONFIG -- python SCRIPT" in result.stderr
