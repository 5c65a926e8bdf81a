"""The per-rank state that `worker.track` follows."""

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

    def add(self, name: str, track: Track) -> None:
        if name in self._tracks:
            raise ConfigError(f"worker.track({name!r}) is called twice. Give each tracked state its own name.")
        self._tracks[name] = track
        self._hand_over(name)

    def restore(self, states: dict[str, Any]) -> None:
        """Give each track its restored state. One that is added later gets its state when it is added."""
        self._restored = states
        for name in self._tracks:
            self._hand_over(name)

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
