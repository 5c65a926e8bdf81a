"""When a save is due by the step count, and which checkpoints are kept for good."""

from grug.config.sections.checkpoint import CheckpointConfig


def is_due(previous_step: int, step: int, policy: CheckpointConfig) -> bool:
    return any(passes_multiple(previous_step, step, every) for every in (policy.every_steps, policy.keep_every_steps))


def steps_until_due(step: int, policy: CheckpointConfig, last_step: int) -> int | None:
    ahead = [every - step % every for every in (policy.every_steps, policy.keep_every_steps) if every]
    if policy.at_end:
        ahead.append(last_step - step)
    return min((steps for steps in ahead if 0 < steps <= last_step - step), default=None)


def is_permanent(previous_checkpoint: int, step: int, policy: CheckpointConfig) -> bool:
    """When the save at a multiple fails, the next one that commits stands in for it, across restarts too."""
    return passes_multiple(previous_checkpoint, step, policy.keep_every_steps)


def passes_multiple(after: int, up_to: int, every: int | None) -> bool:
    return every is not None and up_to // every > after // every
