"""Steers and inspects a run of checkpoint/programs/counting_trainer.py, whose loss equals its step."""

import contextlib
import errno

import pytest


def allow(cli, step):
    """Let the workers go as far as this step."""
    (cli.folder / "allowed.new").write_text(str(step))
    (cli.folder / "allowed.new").replace(cli.folder / "allowed")


def counted_to(last):
    return [(step, step) for step in range(1, last + 1)]


def kept(cli):
    return [(checkpoint["step"], checkpoint["permanent"]) for checkpoint in cli.status()["checkpoints"]]


def contents(store, key=""):
    """Every object under `key`."""
    if names := store.list(key):
        return {k: data for name in names for k, data in contents(store, f"{key}/{name}".lstrip("/")).items()}
    return {key: store.read(key)}


@contextlib.contextmanager
def filled(disk):
    with open(disk / "filler", "wb", buffering=0) as filler, pytest.raises(OSError) as full:
        while True:
            filler.write(bytes(4096))
    assert full.value.errno == errno.ENOSPC
    yield
    (disk / "filler").unlink()
