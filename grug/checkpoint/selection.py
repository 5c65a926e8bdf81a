"""Which checkpoint a user means, and whether it may be kept, released or deleted. Nothing here touches storage."""

from collections.abc import Iterable, Sequence
from typing import Literal

from grug.checkpoint.catalog import Catalog, Checkpoint
from grug.errors import ConfigError

Action = Literal["keep", "release", "delete", "mark_damaged"]
Selector = int | str | None
"""A step, a checkpoint's name, or None for the newest."""

_MOST_STEPS_LISTED = 12


def select_sound(catalog: Catalog, selector: Selector) -> Checkpoint:
    """A step means the checkpoint on the run's line, and a superseded one only if the line has none."""
    if selector is None:
        if catalog.newest is None:
            raise ConfigError(f"The run has no complete checkpoint to go on from. {_what_there_is(catalog)}".strip())
        return catalog.newest
    found = _matching(catalog, selector)
    if not (sound := [each for each in found if each.sound]):
        raise ConfigError(f"{found[-1].name} is damaged: {found[-1].damage}", _what_there_is(catalog))
    on_line = [each for each in sound if not each.superseded]
    return on_line[-1] if on_line else _only(sound)


def select_any(catalog: Catalog, selector: int | str) -> Checkpoint:
    """Sound or damaged, and on any line."""
    return _only(_matching(catalog, selector))


def select_for(action: Action, catalog: Catalog, selector: Selector, *, is_live: bool) -> Checkpoint:
    """Raises ConfigError if the action must not be taken."""
    if action == "keep" or selector is None:
        return select_sound(catalog, selector)
    if action == "release":
        found = _matching(catalog, selector)
        return _only([each for each in found if each.permanent] or found[-1:])
    checkpoint = select_any(catalog, selector)
    if action == "delete" and checkpoint == catalog.newest:
        if not any(each.is_resumable and each != checkpoint for each in catalog):
            raise ConfigError(
                f"Step {checkpoint.step} has the run's only sound checkpoint, so it is not deleted. "
                "To give the run up, delete its directory."
            )
        if is_live:
            raise ConfigError(
                f"Step {checkpoint.step} has the newest checkpoint of a live run, which a restart needs, so it is not "
                "deleted. Wait for the next save, or use `grug stop` first."
            )
    return checkpoint


def _matching(catalog: Catalog, selector: int | str) -> list[Checkpoint]:
    if found := [each for each in catalog if each.exists and selector in (each.step, each.name)]:
        return found
    what = f"of step {selector}" if isinstance(selector, int) else selector
    raise ConfigError(f"The run has no complete checkpoint {what}. {_what_there_is(catalog) or 'It has none at all.'}")


def _only(found: Sequence[Checkpoint]) -> Checkpoint:
    if len(found) > 1:
        rows = [
            f"  {each.name}{' (damaged)' if each.damage else ' (superseded)' if each.superseded else ''}"
            for each in found
        ]
        raise ConfigError(f"Step {found[0].step} has {len(found)} checkpoints. Give one's name for the step:", *rows)
    return found[0]


def _what_there_is(catalog: Catalog) -> str:
    on_line = _steps_text(each for each in catalog if each.is_resumable)
    superseded = _steps_text(each for each in catalog if each.sound and each.superseded)
    sentences = [on_line and f"It has those of {on_line}.", superseded and f"Superseded: {superseded}."]
    return " ".join(filter(None, sentences))


def _steps_text(checkpoints: Iterable[Checkpoint]) -> str:
    steps = [str(step) for step in sorted({each.step for each in checkpoints})]
    if len(steps) > _MOST_STEPS_LISTED:
        steps = ["...", *steps[-_MOST_STEPS_LISTED:]]
    return f"step{'s' if steps[1:] else ''} {', '.join(steps)}" if steps else ""
