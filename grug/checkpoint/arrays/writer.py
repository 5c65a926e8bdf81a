"""Save one process's share of a pytree: copy it off the device, then write it in the background."""

import threading
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from grug.checkpoint.arrays import manifest, non_finite, transfer
from grug.checkpoint.arrays.comparison import Comparison
from grug.checkpoint.arrays.interop import describing_files
from grug.checkpoint.arrays.manifest import CHECKSUM_BYTES, Leaf, Limits, Receipt, ResumeInfo
from grug.checkpoint.arrays.share import Chunk, Share, plan_share
from grug.checkpoint.arrays.staging import BufferPool, as_bytes
from grug.errors import GrugError
from grug.storage import Store

# Writers mostly wait for storage, so there are more of them than of copiers.
_WRITE_THREADS = 8


class Writer:
    """Writes checkpoints one at a time. Only a save's comparison communicates with other processes."""

    def __init__(self, store: Store, *, rank: int, world_size: int, staging_bytes: int) -> None:
        self._store = store
        self._rank = rank
        self._world_size = world_size
        self._staging_bytes = staging_bytes
        self._finisher: threading.Thread | None = None
        self._pool: BufferPool | None = None
        self._sizes: list[int] = []
        self.staged_bytes = 0
        """The size of the buffers that `prepare` allocates, for the last tree that was checked or saved."""

    def check(self, tree: Any, resume: ResumeInfo | None = None) -> Share:
        """What a save would write. Raises a ConfigError for any leaf that it would refuse."""
        share = self._plan(tree, resume)
        self._note_sizes(share.chunks)
        return share

    def prepare(self) -> None:
        """Begin to make the next save's buffers. No save may be in flight."""
        self._pool = self._pool or BufferPool(self._sizes)

    def unprepare(self) -> None:
        """Free the buffers that `prepare` made."""
        if self._pool is not None:
            self._pool.stop()
            self._pool = None

    def save(
        self,
        key: str,
        tree: Any,
        *,
        extra: bytes | None,
        on_done: Callable[[Receipt | Exception], None],
        store: Store | None = None,
        resume: ResumeInfo | None = None,
        comparison: Comparison | None = None,
    ) -> None:
        """Return once the tree may be donated or changed. `key` must be unused.

        `store` is the writer's own, with a deadline for this save. Without a `comparison`, replicas are trusted.

        `on_done` is called once, from another thread, when this share is durable or has failed and no
        buffer is held. It is not called if this raises: for a leaf that cannot be saved, for an error
        in the computation that makes the tree, or on an interrupt.
        """
        self.wait()
        share = self._plan(tree, resume)
        jax.block_until_ready([chunk.source for chunk in share.chunks])
        del tree
        if comparison is not None:
            comparison.begin(share)
        share.replicated.clear()
        self._note_sizes(share.chunks)
        pool, self._pool = self._pool or BufferPool(), None
        pool.stop(self._sizes)
        save = _Save(store or self._store, key, self._staging_bytes, pool, comparison)
        try:
            save.stage(share.chunks)
            if is_mended := comparison is not None and comparison.needs_state():
                save.mend(share)
        finally:
            pool.stop()

        def finish() -> None:
            if not is_mended:
                save.attempt(save.mend, share)
            save.attempt(save.describe, share if self._rank == 0 else None, self._world_size, resume)
            save.attempt(save.write_file, manifest.extra_file(self._rank), manifest.encode_extra(extra))
            on_done(save.finish(share.process, resume.sentinels if resume else {}))

        self._finisher = threading.Thread(target=finish, name="grug-save")
        self._finisher.start()

    def wait(self) -> None:
        """Return when the save in flight, if any, has ended and its `on_done` has returned."""
        if self._finisher is not None:
            self._finisher.join()

    def _plan(self, tree: Any, resume: ResumeInfo | None) -> Share:
        return plan_share(tree, self._rank, self._world_size, resume.others if resume else ())

    def _note_sizes(self, chunks: list[Chunk]) -> None:
        self._sizes = _pool_sizes(chunks, self._staging_bytes)
        self.staged_bytes = sum(self._sizes)


class _Budget:
    """A semaphore over bytes, which keeps a save's host copies within the staging limit."""

    def __init__(self, size: int, on_shortage: Callable[[], None]) -> None:
        self.size = size
        self._free = size
        self._on_shortage = on_shortage
        self._changed = threading.Condition()

    def take(self, count: int) -> None:
        with self._changed:
            while self._free < count:
                self._on_shortage()
                self._changed.wait()
            self._free -= count

    def give(self, count: int) -> None:
        with self._changed:
            self._free += count
            self._changed.notify_all()


class _Save:
    """One save in flight.

    Arrays and buffers are passed in one-element lists, which are cleared after use. A traceback keeps its frames
    alive, and this way those frames hold empty lists instead of memory.
    """

    def __init__(
        self, store: Store, key: str, staging_bytes: int, pool: BufferPool, comparison: Comparison | None
    ) -> None:
        self._comparison = comparison
        self._store = store
        self._pool = pool
        self._key = key
        # Training waits for the copies, so writing holds off until they end or need room.
        self._may_write = threading.Event()
        self._budget = _Budget(staging_bytes, self._may_write.set)
        self._writers = ThreadPoolExecutor(_WRITE_THREADS, "grug-write")
        self._failures: list[Exception] = []
        self._sizes: dict[str, int] = {}
        self._checksums: dict[str, int] = {}
        # By chunk, so that one whose upload is made again counts once.
        self._non_finite: dict[str, tuple[Leaf, Counter[str]]] = {}

    def stage(self, chunks: list[Chunk]) -> None:
        """Empties `chunks`, and returns when their sources are no longer needed."""
        chunks.reverse()
        try:
            with ThreadPoolExecutor(transfer.COPY_THREADS, "grug-copy") as copiers:
                while chunks and not self._failures:
                    held = [chunks.pop()]
                    cost = _size(held[0]) * transfer.copies_made(held[0].source)
                    self._budget.take(min(cost, self._budget.size))
                    copiers.submit(self._copy if cost <= self._budget.size else self._stream, held, cost)
        except BaseException:
            self._failures.append(GrugError("The save was interrupted."))
            self._writers.shutdown(wait=False)
            raise
        finally:
            chunks.clear()
            self._may_write.set()

    def mend(self, share: Share) -> None:
        """Stage what the comparison has postponed, and once more, from one replica, the leaves that differ."""
        if self._comparison is not None:
            self.stage(self._comparison.postponed)
            self.stage(self._comparison.replacements(share))

    def describe(self, share: Share | None, world_size: int, resume: ResumeInfo | None) -> None:
        if share is None:
            return
        for name, data in describing_files(share.entries, world_size, resume).items():
            self._writers.submit(self.attempt, self.write_file, name, data)

    def write_file(self, name: str, data: bytes) -> None:
        self._store.upload(f"{self._key}/{name}", len(data), lambda: [memoryview(data)])
        self._sizes[name] = len(data)

    def finish(self, process: int, sentinels: dict[str, Limits]) -> Receipt | Exception:
        self._writers.shutdown()
        self.attempt(self.write_file, manifest.checksums_file(process), manifest.seal(self._checksums))
        self.attempt(self._store.settle, [f"{self._key}/{name}" for name in self._sizes])
        if self._failures:
            return self._failures[0]
        return Receipt(sum(self._sizes.values()), *non_finite.judge(self._non_finite.values(), sentinels))

    def attempt(self, work: Callable[..., None], *arguments: Any) -> None:
        """Run `work` and record its failure. After one, the rest is skipped, so an outage costs a single timeout."""
        if self._failures:
            return
        try:
            work(*arguments)
        except Exception as error:
            self._failures.append(_without_frames(error))

    def _copy(self, held: list[Chunk], cost: int) -> None:
        leaf, name, size = held[0].leaf, held[0].leaf.chunk_file(held[0].box), _size(held[0])
        provisional = held[0].provisional
        staged: list[np.ndarray] = []

        def copy() -> None:
            allocate = None if transfer.arrives_in_own_buffer(held[0].source) else self._pool.take
            staged.append(transfer.copy_out(held[0].source, held[0].box.within(held[0].source_box), allocate))

        def write() -> None:
            self._may_write.wait()
            self.attempt(self._write_chunk, leaf, name, size, provisional, lambda: iter(staged))
            staged.clear()
            self._budget.give(size)

        self.attempt(copy)
        held.clear()
        self._budget.give(cost - size)
        self._writers.submit(write)

    def _stream(self, held: list[Chunk], cost: int) -> None:
        """Pass a chunk that exceeds the whole budget from its source to storage, a part at a time."""
        leaf, box = held[0].leaf, held[0].box
        # Half the budget, because the store still refers to one part while the next is made.
        limit = box.size * self._budget.size // (2 * cost)

        def parts() -> Iterator[np.ndarray]:
            for run in box.runs(limit):
                yield transfer.copy_out(held[0].source, run.within(held[0].source_box))

        self.attempt(self._write_chunk, leaf, leaf.chunk_file(box), _size(held[0]), held[0].provisional, parts)
        held.clear()
        self._budget.give(self._budget.size)

    def _write_chunk(
        self, leaf: Leaf, name: str, size: int, provisional: bool, parts: Callable[[], Iterator[np.ndarray]]
    ) -> None:
        # If the replicas differ, another process may write this very file.
        if provisional and self._comparison and leaf.path in self._comparison.verdict()["sources"]:
            return

        def pieces() -> Iterator[memoryview]:
            crc, counts = 0, Counter[str]()
            for part in parts():
                crc, found = non_finite.scan(leaf, part, crc)
                counts += found
                yield as_bytes(part)
            if counts:
                self._non_finite[name] = leaf, counts
            self._checksums[name] = crc
            yield memoryview(crc.to_bytes(CHECKSUM_BYTES, "little"))

        self._store.upload(f"{self._key}/{name}", size + CHECKSUM_BYTES, pieces)
        self._sizes[name] = size + CHECKSUM_BYTES


def _size(chunk: Chunk) -> int:
    return chunk.box.size * chunk.source.dtype.itemsize


def _pool_sizes(chunks: list[Chunk], budget: int) -> list[int]:
    """The sizes of the first chunks that fit in the budget together, leaving room for each thread's temporary copy."""
    temporary = max((_size(chunk) * (transfer.copies_made(chunk.source) - 1) for chunk in chunks), default=0)
    sizes, room = [], budget - transfer.COPY_THREADS * temporary
    for chunk in chunks:
        if (room := room - _size(chunk)) < 0:
            break
        if not transfer.arrives_in_own_buffer(chunk.source):
            sizes.append(_size(chunk))
    return sizes


def _without_frames(error: Exception) -> Exception:
    """Drops the traceback, whose frames keep buffers alive. An unexpected error keeps its text as a note."""
    if not isinstance(error, GrugError):
        error.add_note("".join(traceback.format_tb(error.__traceback__)))
    link: BaseException | None = error
    while link is not None:
        traceback.clear_frames(link.__traceback__)
        link.__traceback__ = None
        link = link.__context__
    error.__cause__ = error.__context__ = None
    return error
