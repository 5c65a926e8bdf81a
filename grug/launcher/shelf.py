"""The run's checkpoints, as their owner changes them. Nothing else commits or deletes one."""

from collections.abc import Callable
from dataclasses import replace

from grug.checkpoint import manager
from grug.checkpoint.cadence import is_permanent
from grug.checkpoint.catalog import Checkpoint, expired
from grug.config.sections.checkpoint import CheckpointConfig
from grug.errors import StorageError
from grug.rundir.directory import RunDirectory
from grug.rundir.lease import Lease


class Shelf:
    def __init__(self, directory: RunDirectory, run_id: str, ownership: Lease, warn: Callable[[str], None]) -> None:
        self._directory = directory
        self._run_id = run_id
        self._ownership = ownership
        self._warn = warn
        once_committed = (directory.status() or {}).get("committed", [])
        # Replaced whole and never changed, since the launcher's loop reads it while a commit is under way.
        self.checkpoints = tuple(manager.survey(directory, run_id, once_committed))
        for checkpoint in self.checkpoints:
            if checkpoint.damage is not None:
                self.condemn(checkpoint, checkpoint.damage)

    @property
    def newest(self) -> Checkpoint | None:
        return max((checkpoint for checkpoint in self.checkpoints if checkpoint.sound), default=None)

    @property
    def has_any(self) -> bool:
        """Whether a checkpoint was ever committed and not deleted, sound or not."""
        return any(checkpoint.committed or checkpoint.damage for checkpoint in self.checkpoints)

    def begin(self, step: int, attempt: int, policy: CheckpointConfig) -> Checkpoint:
        permanent = is_permanent(self.newest.step if self.newest else 0, step, policy)
        checkpoint = Checkpoint(step, attempt, self._run_id, permanent=permanent, launch=self._ownership.number)
        self._put(checkpoint)
        return checkpoint

    def commit(self, checkpoint: Checkpoint, *, world_size: int, size: int) -> None:
        self._ownership.check()
        self._put(manager.commit(self._directory, checkpoint, world_size=world_size, size=size))

    def condemn(self, checkpoint: Checkpoint, damage: str) -> None:
        damaged = replace(checkpoint, damage=damage)
        manager.condemn(self._directory, damaged)
        self._put(damaged)
        newest = self.newest
        if newest is None or newest < damaged:
            self._warn(f"DAMAGED CHECKPOINT of step {damaged.step}, which is kept and not used: {damage}")

    def tidy(self, keep_last: int | None) -> None:
        """Delete abandoned saves and, given `keep_last`, old checkpoints. No save may be under way."""
        try:
            for checkpoint in expired(self.checkpoints, keep_last or len(self.checkpoints)):
                self._ownership.check()
                self._put(replace(checkpoint, committed=False))
                manager.delete(self._directory, checkpoint)
                self.checkpoints = tuple(other for other in self.checkpoints if other.key != checkpoint.key)
        except StorageError as error:
            self._warn(f"an old checkpoint could not be deleted, and will be after the next save: {error}")

    def _put(self, checkpoint: Checkpoint) -> None:
        self.checkpoints = tuple(sorted([*(c for c in self.checkpoints if c.key != checkpoint.key), checkpoint]))
