"""The types that draccus knows: its registries of choices, enums, paths, and whatever has a registered decoder.

Nothing can be registered with draccus before it is imported, so a config that has none of these does without it.
"""

import contextlib
import dataclasses
import enum
import os
import sys
import typing
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from grug.config.nearest import suggest

TYPE_KEY = "type"


def has_decoder(hint: Any) -> bool:
    cls = typing.get_origin(hint) or hint
    if cls is Path or isinstance(cls, enum.EnumType):
        return True
    if "draccus" not in sys.modules:
        return False
    from draccus import decode

    return any(hint == known for known in decode.registry) or (isinstance(cls, type) and bool(decode.dispatch(cls)))


def is_one_word(hint: Any) -> bool:
    """Whether the type is always written as one value, and never as a list or a mapping."""
    return isinstance(hint, type) and issubclass(hint, enum.Enum | os.PathLike)


def decode(hint: Any, data: Any) -> Any:
    """Raises a ValueError whose message is written to follow the value."""
    import draccus

    try:
        return draccus.decode(hint, data)
    except Exception as error:  # A user's decoder may raise anything.
        if isinstance(hint, enum.EnumType):
            members: Mapping[str, enum.Enum] = hint.__members__
            names = [each.value if isinstance(each.value, str) else name for name, each in members.items()]
            raise ValueError(f"is not a choice. {suggest(str(data), names)}") from None
        raise ValueError(f"is not a {name_of(hint)}: {cause_of(error)}") from None


def encodings(hint: Any, value: Any) -> Iterator[tuple[Any, bool]]:
    """Data that may stand for `value`, each with whether it is the word of a registered encoder."""
    import draccus

    if isinstance(value, enum.Enum):
        # draccus writes a name, and reads a value first, which may be another member's.
        yield from ((value.name, False), (value.value, False))
    with contextlib.suppress(Exception):
        yield (
            draccus.encode(value, hint),
            not isinstance(value, enum.Enum) and bool(draccus.encode.dispatch(type(value))),
        )
    yield str(value), False


def name_of(hint: Any) -> str:
    return str(getattr(hint, "__name__", hint))


def cause_of(error: BaseException) -> str:
    """draccus wraps an error of the user's own code in its own errors."""
    while type(error).__module__.startswith("draccus") and error.__cause__:
        error = error.__cause__
    return " ".join(str(error).split()) or type(error).__name__


def is_registry(cls: Any) -> bool:
    if not hasattr(cls, "get_known_choices"):
        return False
    from draccus.utils import is_choice_type

    return bool(is_choice_type(cls))


def choices_of(registry: Any) -> Mapping[str, type]:
    """A plugin registry imports its package here. Raises ValueError if that fails."""
    try:
        return dict(each for each in registry.get_known_choices().items() if dataclasses.is_dataclass(each[1]))
    except Exception as error:
        raise ValueError(f"cannot be looked up, since a plugin of {name_of(registry)} fails: {error!r}") from None


def choice_class(registry: Any, name: Any) -> type:
    """Raises a ValueError whose message is written to follow the name."""
    known = choices_of(registry)
    try:
        cls = registry.get_choice_class(name)
    except (KeyError, TypeError, ImportError):
        advice = f"{suggest(str(name), known)} " if known else ""
        if "Did you mean" not in advice:
            advice += "A choice exists once the module that registers it is imported"
        raise ValueError(f"is not a choice of {name_of(registry)}. {advice}".strip()) from None
    if not (isinstance(cls, type) and dataclasses.is_dataclass(cls)):
        raise ValueError(f"names {name_of(cls)}, which is not a dataclass. Give it @dataclass")
    return cls


def choice_name(registry: Any, cls: type) -> str:
    """Raises a ValueError whose message is written to follow the key."""
    try:
        return str(registry.get_choice_name(cls))
    except ValueError:
        advice = f'Give it @{name_of(registry)}.register_subclass("NAME")'
        raise ValueError(f"is a {name_of(cls)}, which is not a choice of {name_of(registry)}. {advice}") from None


def default_choice(registry: Any) -> str | None:
    with contextlib.suppress(ValueError):
        return registry.default_choice_name() or choice_name(registry, registry)
    return None


def comment_on(section: type, attribute: str) -> str:
    """draccus's users often describe a field in a comment beside it. One above it is as often about something else."""
    if section.__module__.startswith("grug."):
        return ""
    from draccus.wrappers.docstring import get_attribute_docstring

    with contextlib.suppress(Exception):  # It reads source with patterns, and raises for a field that they miss.
        return " ".join(get_attribute_docstring(section, attribute).comment_inline.split())
    return ""
