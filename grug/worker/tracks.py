"""The per-rank state that `worker.track` follows."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

from grug.checkpoint import tracked
from grug.errors import ConfigError
from grug.protocol import Notice
from grug.worker.link import Link


class Track(NamedTuple):
    """The callbacks of one `worker.track` call."""

    get_state: Callable[[], Any]
    set_state: Callable[[Any], object]
    skip: Callable[[], object] | None


class Tracks:
    """Collects the tracked states for each save, and hands the restored ones back."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._tracks: dict[str, Track] = {}
        self._restored: dict[str, Any] | None = None
        self._unchecked: list[str] = []

    def add(self, name: str, track: Track) -> None:
        if name in self._tracks:
            raise ConfigError(f"worker.track({name!r}) is called twice. Give each tracked state its own name.")
        _require_callable(name, "get_state", track.get_state, "with no argument")
        _require_callable(name, "set_state", track.set_state, "with the saved state", None)
        if track.skip is not None:
            _require_callable(name, "skip", track.skip, "with no argument")
        self._tracks[name] = track
        self._unchecked.append(name)
        self._hand_over(name)

    def restore(self, states: dict[str, Any]) -> None:
        """Give each track its restored state. One that is added later gets its state when it is added."""
        self._restored = states
        for name in self._tracks:
            self._hand_over(name)

    def check(self) -> None:
        """Raise a ConfigError if a track that is new since the last call could not be saved."""
        while self._unchecked:
            name = self._unchecked.pop()
            tracked.encode({name: self._tracks[name].get_state()})

    def encode(self) -> bytes | None:
        states = {name: track.get_state() for name, track in self._tracks.items()}
        return tracked.encode(states) if states else None

    def skip(self) -> None:
        for name, track in self._tracks.items():
            if track.skip is not None:
                track.skip()
            else:
                self._link.send(Notice(f"worker.track({name!r}) has no skip=, so a skipped batch may come again."))

    def _hand_over(self, name: str) -> None:
        if self._restored is None:
            return
        if name in self._restored:
            self._tracks[name].set_state(self._restored.pop(name))
        else:
            self._link.send(Notice(f"the checkpoint has nothing for worker.track({name!r}), which starts afresh."))


def _require_callable(name: str, role: str, function: Any, how: str, *arguments: Any) -> None:
    """A wrong `set_state` would otherwise show only at the first restart, and a wrong `skip` at the first skip."""
    try:
        # A decorator may supply arguments of the function that it wraps.
        inspect.signature(function, follow_wrapped=False).bind(*arguments)
    except ValueError:
        # Some built-in functions do not tell their signature.
        pass
    except TypeError as error:
        reason = error if callable(function) else f"it is a {type(function).__name__}"
        raise ConfigError(
            f"worker.track({name!r}): {role} cannot be called {how} ({reason}). Pass a function that can."
        ) from None
