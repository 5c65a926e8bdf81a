"""Commits a checkpoint once every rank's share of it is durable."""

import threading
import time
from collections.abc import Sequence, Set

from grug.checkpoint.catalog import Checkpoint
from grug.config.units import size
from grug.errors import GrugError, RunFailed, StorageError
from grug.launcher.gang.context import Context
from grug.protocol import Failed, SaveEnded, ShareSaved

_LEFT = "it had already left its loop"


class Saves:
    """A rank begins no save until it hears that its last has ended, so at most one is under way."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._shares: dict[int, ShareSaved] | None = None
        self._world_size = context.config.cluster.world_size
        self._began = 0.0
        self._starters: set[int] = set()
        self._left: set[int] = set()
        self._committer: threading.Thread | None = None
        self.current: Checkpoint | None = None
        self.last_error: str | None = None

    @property
    def under_way(self) -> tuple[int, float] | None:
        """The step of the save under way, and when it began."""
        return (self.current.step, self._began) if self.current else None

    def owing(self) -> set[int]:
        """The ranks whose share has not come."""
        return set() if self._shares is None else set(range(self._world_size)) - set(self._shares)

    def can_still_commit(self, gone: Set[int], failed: Set[int | None]) -> bool:
        """Whether shares are still to come, and every rank that owes one is able to deliver."""
        if self._shares is None:
            return False
        return all(rank in self._shares for rank in gone) and all(rank in self._starters for rank in failed)

    def start(self, rank: int, step: int) -> None:
        if self.current is None:
            self._began, self._starters = time.monotonic(), set()
            self.current = self._context.shelf.begin(step, self._context.attempt, self._context.config.checkpoint)
            self._shares = {rank: ShareSaved(step, 0, 0, error=_LEFT) for rank in self._left}
        self._starters.add(rank)

    def leave(self, rank: int) -> None:
        """A rank waits for its own saves before it leaves, so it has no part in one that is still gathering."""
        self._left.add(rank)
        if self.current is not None and self._shares is not None and rank not in self._shares:
            self.hear(rank, ShareSaved(self.current.step, 0, 0, error=_LEFT))

    def hear(self, rank: int, share: ShareSaved) -> None:
        assert self._shares is not None
        self._shares[rank] = share
        if len(self._shares) == self._world_size:
            shares, self._shares = [self._shares[rank] for rank in sorted(self._shares)], None
            self._committer = threading.Thread(target=self._conclude, args=(self.current, shares), daemon=True)
            self._committer.start()

    def end(self, ended: SaveEnded) -> None:
        self.current = None
        self._context.send(ended)

    def settle(self) -> None:
        """Wait for a commit that has begun: it is worth having even if the attempt is over."""
        if self._committer is not None:
            self._committer.join()

    def _conclude(self, checkpoint: Checkpoint, shares: Sequence[ShareSaved]) -> None:
        context, began = self._context, time.monotonic()
        try:
            self.last_error = self._commit(checkpoint, shares)
            if self.last_error is None:
                self._report(checkpoint, shares, time.monotonic() - began)
            else:
                context.record("save_failed", step=checkpoint.step, message=self.last_error)
                context.display.warn(f"the save of step {checkpoint.step} failed: {self.last_error}")
            context.shelf.tidy(None if self.last_error else context.config.checkpoint.keep_last)
        except GrugError as error:
            context.post(Failed("error", str(error), final=True))
        else:
            context.post(SaveEnded(checkpoint.step, self.last_error is None))

    def _commit(self, checkpoint: Checkpoint, shares: Sequence[ShareSaved]) -> str | None:
        """Returns what prevented it, if anything did."""
        for rank, share in enumerate(shares):
            if share.error is not None:
                return f"rank {rank}: {share.error}"
            if share.step != checkpoint.step:
                return f"rank {rank} saved step {share.step} instead. Every rank must leave its loop at the same step."
        if leaves := sorted({leaf for share in shares for leaf in share.non_finite}):
            raise RunFailed(
                f"the state of step {checkpoint.step} holds NaN or infinity, in {', '.join(leaves[:5])}"
                f"{' and more' * (len(leaves) > 5)}. It is not committed, and the older checkpoints are intact."
            )
        try:
            self._context.recorder.flush_events()
            self._context.shelf.commit(checkpoint, world_size=len(shares), size=sum(share.bytes for share in shares))
        except StorageError as error:
            return str(error)
        return None

    def _report(self, checkpoint: Checkpoint, shares: Sequence[ShareSaved], commit_seconds: float) -> None:
        written = sum(share.bytes for share in shares)
        blocked = max(share.blocked_seconds for share in shares)
        total = max(share.total_seconds for share in shares) + commit_seconds
        stop = self._context.stop
        stop.longest_save_seconds = max(total, stop.longest_save_seconds or 0)
        queued = max(share.queued_seconds for share in shares)
        times = {"blocked_seconds": blocked, "queued_seconds": queued, "total_seconds": total}
        sizes = {"bytes": written, "resident_bytes": max(share.resident_bytes for share in shares)}
        self._context.record("save", step=checkpoint.step, permanent=checkpoint.permanent, **sizes, **times)
        self._context.display.say(
            f"saved step {checkpoint.step}: {size(written)} in {total:.2f} s, of which training waited {blocked:.2f} s"
            + f" ({queued:.2f} s for the save before)" * (queued >= 0.01)
        )
