"""Which checkpoints to delete."""

from collections.abc import Sequence

from grug.checkpoint.catalog import Checkpoint


def expired(checkpoints: Sequence[Checkpoint], keep_last: int) -> list[Checkpoint]:
    """The abandoned saves, and the temporary checkpoints beyond the newest `keep_last`.

    Only for a moment when no save is under way. Damaged checkpoints are neither counted nor deleted.
    """
    abandoned = [checkpoint for checkpoint in checkpoints if not checkpoint.committed and checkpoint.damage is None]
    older = sorted(checkpoint for checkpoint in checkpoints if checkpoint.sound)[:-keep_last]
    return abandoned + [checkpoint for checkpoint in older if not checkpoint.permanent]
