"""One made-up run of 704 ranks, stored in both formats.

Rank 0 prints a line for each step. The other ranks print only in the last two minutes, a line a second. That favours
format 1, in which a whole day of their output would be 2.8 million objects.
"""

import os
import random
import shutil
import time
from pathlib import Path

import grug
from grug.checkpoint import manager
from grug.checkpoint.catalog import Checkpoint
from grug.rundir.directory import RunDirectory, encode
from grug.rundir.output_format import Piece, compress
from grug.rundir.output_writer import OutputWriter
from grug.storage import open_store

RANKS, STEP_SECONDS, CHATTY_SECONDS = 704, 5, 110
FORMAT_1_SECONDS = 22


class LongRun:
    """`folder/1` is in format 1, and `folder/2` in format 2."""

    def __init__(self, folder: Path, hours: int) -> None:
        self.new, self.old = (RunDirectory(open_store(str(folder / name))) for name in "21")
        self._seconds = hours * 3600
        self._began = time.time() - self._seconds
        self._writer, self._written = OutputWriter(self.new), [0] * RANKS
        self._write_history()
        shutil.copytree(folder / "2", folder / "1", copy_function=os.link, ignore=shutil.ignore_patterns("*-packs"))
        self.old.store.write("run.json", encode(self.new.identity() | {"format": 1}))
        self._write_output()

    def print(self, rank: int, line: bytes) -> None:
        """Store one more line in both formats."""
        self._write_format_1(rank, line)
        self._writer.add(1, rank, compress([Piece(rank, time.time(), line)]))
        self._writer.flush()

    def _write_history(self) -> None:
        directory, chance, resolved = self.new, random.Random(0), grug.load("hero")
        run_id, packer = directory.establish("long"), directory.event_packer(1)
        directory.write_launch(1, {"resolved": resolved.to_json()})
        directory.store.create("attempts/0001/attempt.json", encode({"run": run_id, "started": self._began}))
        directory.write_environments(1, [worker.to_json() for worker in grug.plan(resolved).workers])
        for step in range(1, self._seconds // STEP_SECONDS + 1):
            now = self._began + step * STEP_SECONDS
            metrics = {"loss": 2 + 9 / step**0.4, "dropped": chance.random() / 50, "tokens": 1 << 24}
            metrics["expert_load"] = [round(chance.random() / 32, 5) for _ in range(64)]
            events = [{"event": "step", "time": now, "step": step, "seconds": STEP_SECONDS, "metrics": metrics}]
            if step % 60 == 0:
                mib = [135_000 + chance.randrange(1500) for _ in range(RANKS)]
                events.append({"event": "memory", "time": now, "mib": mib, "page_faults": 1000 * step})
            if step % 720 == 0:
                times = {"blocked_seconds": 4.0, "total_seconds": 120.0, "queued_seconds": 0.0}
                events.append({"event": "save", "time": now, "step": step, "bytes": 5 << 40, **times})
                manager.commit(directory, Checkpoint(step, 1, run_id), world_size=RANKS, size=5 << 40)
            directory.write_events(1, step, events)
            packer.add(step, events)
            packer.write_if_due(ended=False)
        workers = [
            {"rank": rank, "node": rank // 4, "host": f"node{rank // 4}", "pid": 1, "allocator": {"kind": "system"}}
            | dict.fromkeys(("rss_bytes", "peak_rss_bytes"), 140_000 << 20)
            for rank in range(RANKS)
        ]
        status = {"state": "running", "name": "long", "step": step, "attempts": 1, "launch": 1, "workers": workers}
        directory.write_status(status)

    def _write_output(self) -> None:
        held: list[list[bytes]] = [[] for _ in range(RANKS)]
        for second in range(1, self._seconds + 1):
            left = self._seconds - second
            speakers = [0] if second % STEP_SECONDS == 0 else []
            for rank in speakers + (list(range(1, RANKS)) if left < CHATTY_SECONDS else []):
                line = b"second %d: loss %.4f, 1234567 tokens/s, shard %d\n" % (second, 2 + 9 / second, rank)
                self._writer.add(1, rank, compress([Piece(rank, self._began + second, line)]))
                held[rank].append(line)
                if rank == 0 or left % FORMAT_1_SECONDS == 0:
                    self._write_format_1(rank, b"".join(held[rank]))
                    held[rank].clear()
            if left % 2 == 0:
                self._writer.flush()

    def _write_format_1(self, rank: int, data: bytes) -> None:
        self._written[rank] += 1
        self.old.store.create(self.old.format_1_output(1, rank).segment(self._written[rank]).key, data)
