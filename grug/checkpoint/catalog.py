"""What a checkpoint is, and which of a run's to keep. Nothing here touches storage."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True, order=True)
class Checkpoint:
    step: int
    attempt: int
    run_id: str
    committed: bool = False
    permanent: bool = False
    launch: int = 0
    damage: str | None = None

    @property
    def key(self) -> str:
        # With the attempt, a step saved again is a new folder. With the run's id, no other run's folder is ours.
        return f"checkpoints/step-{self.step:08d}-attempt-{self.attempt}-{self.run_id}"

    @property
    def sound(self) -> bool:
        return self.committed and self.damage is None


def expired(checkpoints: Sequence[Checkpoint], keep_last: int) -> list[Checkpoint]:
    """The abandoned saves, and the temporary checkpoints beyond the newest `keep_last`.

    Only for a moment when no save is under way. Damaged checkpoints are neither counted nor deleted.
    """
    abandoned = [checkpoint for checkpoint in checkpoints if not checkpoint.committed and checkpoint.damage is None]
    older = sorted(checkpoint for checkpoint in checkpoints if checkpoint.sound)[:-keep_last]
    return abandoned + [checkpoint for checkpoint in older if not checkpoint.permanent]
