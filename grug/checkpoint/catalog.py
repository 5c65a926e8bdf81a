"""What a checkpoint is, and which of a run's to keep. Nothing here touches storage."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace


@dataclass(frozen=True, order=True)
class Checkpoint:
    """One save of a run, at any stage: begun, committed or found damaged. Later steps sort later."""

    step: int
    attempt: int
    run_id: str
    committed: bool = False
    permanent: bool = False
    launch: int = 0
    damage: str | None = None
    marked: bool = False
    """Its damage was found by an earlier launch."""

    @property
    def key(self) -> str:
        # With the attempt, a step saved again is a new folder. With the run's id, no other run's folder is ours.
        return f"checkpoints/step-{self.step:08d}-attempt-{self.attempt}-{self.run_id}"

    @property
    def sound(self) -> bool:
        return self.committed and self.damage is None


class Catalog:
    """The checkpoints that a run has begun and not yet deleted, as its owner knows them."""

    def __init__(self, checkpoints: Iterable[Checkpoint] = ()) -> None:
        self._by_key = {checkpoint.key: checkpoint for checkpoint in checkpoints}
        self.newest = self._newest_sound()

    def __iter__(self) -> Iterator[Checkpoint]:
        """Oldest first."""
        return iter(sorted(self._by_key.values()))

    @property
    def has_any(self) -> bool:
        """Whether a checkpoint was ever committed and not deleted, sound or not."""
        return any(checkpoint.committed or checkpoint.damage for checkpoint in self._by_key.values())

    def put(self, checkpoint: Checkpoint) -> None:
        self._by_key[checkpoint.key] = checkpoint
        self.newest = self._newest_sound()

    def remove(self, checkpoint: Checkpoint) -> None:
        """Forget an unwanted checkpoint that has been deleted."""
        del self._by_key[checkpoint.key]

    def expire(self, keep_last: int) -> None:
        """Give up the temporary checkpoints beyond the newest `keep_last`. Damaged ones stay, and do not count."""
        for checkpoint in [checkpoint for checkpoint in self if checkpoint.sound][:-keep_last]:
            if not checkpoint.permanent:
                self._by_key[checkpoint.key] = replace(checkpoint, committed=False)

    def unwanted(self) -> list[Checkpoint]:
        """The expired checkpoints and the saves without a commit, which include any save that is under way."""
        return [checkpoint for checkpoint in self if not checkpoint.committed and checkpoint.damage is None]

    def _newest_sound(self) -> Checkpoint | None:
        return max((checkpoint for checkpoint in self._by_key.values() if checkpoint.sound), default=None)
