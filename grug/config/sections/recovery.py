"""Settings for how quickly a run is back after a failure."""

from collections.abc import Iterator
from dataclasses import dataclass

from grug.config.sections.bounds import Positive

_SWITCHES = ("", "auto", "off", "on", "true", "false", "yes", "no", "none", "0", "1")


@dataclass(frozen=True)
class RecoveryConfig:
    """What makes a restart quick."""

    compile_cache: str = "auto"
    """Where compiled programs are kept: `auto` for the run directory, `off`, or a path or URL that runs can share."""
    standby: bool = False
    """Keep each worker's next process waiting, with its imports done."""
    snapshot_every_steps: Positive | None = None
    """Copy the state to this node's memory, and to another node's, at multiples of this step. Null turns it off."""

    @property
    def cache_location(self) -> str | None:
        """The path or URL that `compile_cache` gives, if it gives one."""
        return None if self.compile_cache in ("auto", "off") else self.compile_cache

    def problems(self) -> Iterator[tuple[str, str]]:
        """As (dotted key at fault, message)."""
        key, text = "recovery.compile_cache", self.cache_location
        if text is None:
            return
        scheme, remote, path = text.partition("://")
        if text.strip().lower() in _SWITCHES:
            yield key, f"{key}={text} would be a folder of that name. Use auto, off, or a path such as ./cache."
        elif remote and scheme not in ("s3", "gs"):
            yield key, f"{key} cannot be on {scheme}://. Use a local path, s3:// or gs://."
        elif (remote and not path.partition("/")[0]) or (not remote and text.startswith(("s3:", "gs:"))):
            yield key, f"{key}={text} names no bucket. Write {text[:2]}://BUCKET/PATH."
