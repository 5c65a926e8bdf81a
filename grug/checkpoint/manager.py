"""Lists, commits, marks and deletes checkpoints in storage. Only the owner of the run's lease changes any."""

import json
import re
import time
import zlib
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

from grug.checkpoint.catalog import Checkpoint
from grug.rundir.directory import RunDirectory, encode

_NAME = re.compile(r"step-(\d+)-attempt-(\d+)-([0-9a-f]+)")


def list_checkpoints(directory: RunDirectory, run_id: str, once_committed: Collection[str] = ()) -> list[Checkpoint]:
    """Every checkpoint that this run began, oldest first.

    `once_committed` holds keys known to have been committed. It tells a lost commit record from a save
    that never ended.
    """
    found = []
    for name in directory.store.list("checkpoints"):
        if match := _NAME.fullmatch(name):
            checkpoint = Checkpoint(int(match[1]), int(match[2]), run_id)
            if checkpoint.key == f"checkpoints/{name}":
                found.append(checkpoint)
    with ThreadPoolExecutor(16) as pool:
        inspected = sorted(pool.map(lambda checkpoint: _inspect(directory, checkpoint), found))
    # An older checkpoint without a record is no damage: a delete removes the record first.
    newest = max((checkpoint.step for checkpoint in inspected if checkpoint.sound), default=0)
    return [
        replace(checkpoint, damage="its commit record is missing")
        if checkpoint.key in once_committed
        and checkpoint.step > newest
        and not (checkpoint.committed or checkpoint.damage)
        else checkpoint
        for checkpoint in inspected
    ]


def commit(directory: RunDirectory, checkpoint: Checkpoint, *, world_size: int, size: int) -> None:
    record = {
        "run": checkpoint.run_id,
        "step": checkpoint.step,
        "attempt": checkpoint.attempt,
        "launch": checkpoint.launch,
        "permanent": checkpoint.permanent,
        "world_size": world_size,
        "bytes": size,
        "time": round(time.time()),
    }
    directory.store.create(_commit_key(checkpoint), encode(record | {"crc32": _checksum(record)}))


def mark_damaged(directory: RunDirectory, checkpoint: Checkpoint) -> None:
    directory.store.create(_damage_key(checkpoint), encode({"damage": checkpoint.damage, "time": time.time()}))


def delete(directory: RunDirectory, checkpoint: Checkpoint) -> None:
    # The record goes first, so that a deletion cut short never leaves something that counts.
    directory.store.delete(_commit_key(checkpoint))
    directory.store.delete(checkpoint.key)


def _inspect(directory: RunDirectory, checkpoint: Checkpoint) -> Checkpoint:
    mark = directory.read(_damage_key(checkpoint)) or {}
    checkpoint = replace(checkpoint, damage=mark.get("damage"))
    stored = directory.store.read(_commit_key(checkpoint))
    if stored is None:
        return checkpoint
    try:
        record = json.loads(stored)
        if record.pop("crc32") == _checksum(record) and record["step"] == checkpoint.step:
            return replace(checkpoint, committed=True, permanent=record["permanent"], launch=record["launch"])
    except (ValueError, LookupError, TypeError, AttributeError):
        pass
    return replace(checkpoint, damage=checkpoint.damage or "its commit record is cut short or altered")


def _checksum(record: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(record, sort_keys=True).encode())


def _commit_key(checkpoint: Checkpoint) -> str:
    return f"{checkpoint.key}/_grug/commit.json"


def _damage_key(checkpoint: Checkpoint) -> str:
    return f"{checkpoint.key}/_grug/damaged.json"
