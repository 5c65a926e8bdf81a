"""A run's credentials serve that run alone."""

import json
import sys
from pathlib import Path

import pytest
from support.cluster import refusing_address
from support.harness import ALONE, loop
from support.s3 import s3, s3_server  # noqa: F401

import grug
from grug.launcher.init_source import find_source
from grug.report.status import read_status
from grug.rundir.directory import RunDirectory
from grug.storage import open_store

NAMES = ("AWS_ENDPOINT_URL", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")


@pytest.fixture
def bucket(s3):  # noqa: F811
    return s3


def test_runs_from_one_process_each_use_their_own_credentials_and_leave_none_behind(cli, bucket):
    open_store(bucket.url).write("theirs/step-7/DONE", b"")
    cli.env = {name: value for name, value in (cli.env | bucket.env).items() if name not in NAMES}
    cli.program = [sys.executable, Path(__file__).parent / "programs/two_runs.py"]

    output = cli(bucket.url, json.dumps({name: bucket.env[name] for name in NAMES}))

    assert "wrong: refused, environment kept" in output
    assert "right: finished, environment kept" in output
    assert "wrong-again: refused, environment kept" in output
    status = read_status(RunDirectory.existing(f"{bucket.url}/right"))
    assert [checkpoint["step"] for checkpoint in status["checkpoints"]] == [7]


def test_init_from_is_read_with_the_runs_credentials(cli, bucket, monkeypatch):
    cli.run_dir = bucket.url
    cli.run(*ALONE, "run.steps=2", *loop(), env=bucket.env)
    for name in NAMES[1:]:
        monkeypatch.delenv(name)
    words = [f"run.init_from={bucket.url}", f"env_from_shell=[{','.join(NAMES)}]"]

    source = find_source(grug.load("tiny", words, command=["true"], shell=bucket.env))

    assert source.key.startswith("checkpoints/step-") and source.run_dir == bucket.url


def test_a_variable_that_the_config_removes_does_not_reach_storage(cli, bucket):
    cli.run_dir = bucket.url
    stale = bucket.env | {"AWS_SESSION_TOKEN": "of-another-account"}
    assert "run.dir cannot be used" in cli.run(*ALONE, "--", "true", env=stale, code=3)
    cli.run(*ALONE, "env.AWS_SESSION_TOKEN=null", "--", "true", env=stale)


def test_the_configs_proxy_takes_the_launcher_and_the_workers_to_storage(cli, bucket):
    cli.run_dir = bucket.url
    with refusing_address() as unreachable:
        env = {name: value for name, value in (cli.env | bucket.env).items() if not name.lower().endswith("_proxy")}
        cli.env = env | {"AWS_ENDPOINT_URL": f"http://{unreachable}"}
        cli.run(*ALONE, f"env.HTTP_PROXY={bucket.env['AWS_ENDPOINT_URL']}", "run.steps=2", *loop())
    assert cli.saved_steps()[-1] == 2
