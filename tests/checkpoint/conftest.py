import subprocess
from pathlib import Path

import pytest
from support.counting import allow
from support.harness import program
from support.s3 import s3, s3_server  # noqa: F401

PROGRAMS = Path(__file__).parent / "programs"


@pytest.fixture
def counter(cli):
    allow(cli, 10**6)
    return program(PROGRAMS / "counting_trainer.py", cli.folder / "allowed")


@pytest.fixture
def bucket(cli, s3):  # noqa: F811
    cli.run_dir = s3.url
    cli.env = {name: value for name, value in cli.env.items() if not name.startswith("AWS_")} | s3.env
    return s3


@pytest.fixture
def small_disk(tmp_path):
    """A filesystem of 4 MiB. It is mounted in the namespace of a process that holds it, and reached through that."""
    (mount := tmp_path / "disk").mkdir()
    script = 'mount -t tmpfs -o size=4m small "$0" && echo mounted && read -r _'
    command = ["sh", "-c", 'exec unshare --map-root-user --mount sh -c "$0" "$1"', script, mount]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        if holder.stdout.readline() != b"mounted\n":
            pytest.skip("mounting in a user namespace is not allowed here")
        yield Path(f"/proc/{holder.pid}/root{mount}")
