"""Every path of a run directory but the checkpoints'. docs/reference/run-directory.md describes the format."""

import json
import math
import secrets
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from grug.config.env.passwords import mask_passwords
from grug.errors import ConfigError
from grug.storage import Store, open_store
from grug.text import masked_json

FORMAT = 1

_OWN_NAMES = frozenset(
    {"status.json", "owners", "launches", "changes", "attempts", "requests", "submissions", "skips", "checkpoints"}
    | {"commits", "reserve"}
)
_READS_AT_ONCE = 16


def encode(data: Any) -> bytes:
    """Strict JSON, in which a number that is not finite is null, and the password of a URL is masked."""
    try:
        return masked_json(data, allow_nan=False).encode() + b"\n"
    except ValueError:
        return encode(_finite(data))


def _finite(data: Any) -> Any:
    if isinstance(data, dict):
        return {key: _finite(value) for key, value in data.items()}
    if isinstance(data, list | tuple):
        return [_finite(value) for value in data]
    return None if isinstance(data, float) and not math.isfinite(data) else data


class RunDirectory:
    def __init__(self, store: Store) -> None:
        self.store = store
        self.url = store.url

    @staticmethod
    def existing(url: str | Store) -> "RunDirectory":
        directory = RunDirectory(open_store(url) if isinstance(url, str) else url)
        if directory.identity() is None:
            name = url if isinstance(url, str) else url.url
            raise ConfigError(f"{name} is not a run directory: it has no run.json. Give the run.dir of a run.")
        return directory

    def identity(self) -> dict[str, Any] | None:
        identity = self.read("run.json")
        if identity is None and not self.store.exists("run.json"):
            return None
        if identity is None or not isinstance(identity.get("format"), int) or "id" not in identity:
            raise ConfigError(f"{self.store.path('run.json')} is damaged, or not grug's. Choose another run.dir.")
        if identity["format"] > FORMAT:
            raise ConfigError(f"{self.url} has format {identity['format']}, newer than {FORMAT}. Upgrade grug.")
        return identity

    def establish(self, name: str) -> str:
        """Make this a run directory unless it is one. Returns the run's id."""
        names = set(self.store.list(""))
        if "run.json" not in names:
            if taken := sorted(names & _OWN_NAMES):
                raise ConfigError(
                    f"run.dir={self.url} holds {', '.join(taken)} but no run.json, so it is not a grug run. "
                    "Choose another run.dir."
                )
            identity = {"format": FORMAT, "id": secrets.token_hex(4), "name": name, "created": time.time()}
            self.store.create("run.json", encode(identity))
        return str((self.identity() or {})["id"])

    def read(self, key: str) -> dict[str, Any] | None:
        """The JSON object at `key`, or None if there is no whole one."""
        try:
            data = json.loads(self.store.read(key) or b"null")
        except ValueError:
            return None
        return data if isinstance(data, dict) else None

    def numbers(self, prefix: str) -> list[int]:
        """The numbers that name the children of `prefix`, in order."""
        stems = (name.partition(".")[0] for name in self.store.list(prefix))
        return sorted({int(stem) for stem in stems if stem.isdecimal()})

    def status(self) -> dict[str, Any] | None:
        return self.read("status.json")

    def write_status(self, status: dict[str, Any]) -> None:
        self.store.write("status.json", encode(status))

    def write_launch(self, number: int, launch: dict[str, Any]) -> None:
        self.store.create(f"launches/{number:06d}.json", encode(launch))

    def launch(self, number: int | None = None) -> dict[str, Any] | None:
        """What one `grug run` was given: by default the newest."""
        number = number or max(self.numbers("launches"), default=0)
        return self.read(f"launches/{number:06d}.json")

    def write_change(self, change: dict[str, Any]) -> None:
        self.store.create(f"changes/{max(self.numbers('changes'), default=0) + 1:06d}.json", encode(change))

    def changes(self) -> list[dict[str, Any]]:
        """Each `grug set`, oldest first."""
        return list(filter(None, (self.read(f"changes/{number:06d}.json") for number in self.numbers("changes"))))

    def resolved(self, number: int | None = None) -> dict[str, Any] | None:
        """The config of a launch, by default the newest, with what `grug set` changed during it."""
        number = number or max(self.numbers("launches"), default=0)
        records = [self.launch(number), *(change for change in self.changes() if change["launch"] == number)]
        return records[-1] and records[-1]["resolved"]

    def write_submission(self, submission: dict[str, Any]) -> None:
        self.store.create(f"submissions/{max(self.numbers('submissions'), default=0) + 1:06d}.json", encode(submission))

    def submission(self) -> dict[str, Any] | None:
        """The Ray job of the newest `grug submit`, unless a later launch has been made without it."""
        submission = self.read(f"submissions/{max(self.numbers('submissions'), default=0):06d}.json")
        launch = self.launch() if submission else None
        if submission and launch and max(self.numbers("owners")) > submission["after_launch"]:
            return submission if launch.get("job", {}).get("id") == submission["id"] else None
        return submission

    def attempts(self) -> list[int]:
        return self.numbers("attempts")

    def begin_attempt(self, run_id: str, launch: int) -> int:
        number = max(self.attempts(), default=0) + 1
        record = encode({"run": run_id, "launch": launch, "started": time.time()})
        while not self.store.create(f"{_attempt(number)}/attempt.json", record):
            number += 1
        return number

    def attempt(self, number: int) -> dict[str, Any]:
        return self.read(f"{_attempt(number)}/attempt.json") or {}

    def shows_attempt(self, attempt: int, run_id: str) -> bool:
        return self.attempt(attempt).get("run") == run_id

    def write_environments(self, attempt: int, workers: Sequence[Mapping[str, Any]]) -> None:
        self.store.create(f"{_attempt(attempt)}/environment.json", encode({"workers": workers}))

    def environments(self, attempt: int) -> list[dict[str, Any]]:
        return list((self.read(f"{_attempt(attempt)}/environment.json") or {}).get("workers", []))

    def write_stacks(self, attempt: int, text: str) -> str:
        self.store.create(f"{_attempt(attempt)}/stacks.txt", mask_passwords(text).encode())
        return self.store.path(f"{_attempt(attempt)}/stacks.txt")

    def write_skip(self, step: int) -> None:
        self.store.create(f"skips/{step:08d}.json", encode({"time": time.time()}))

    def skips(self) -> list[int]:
        return self.numbers("skips")

    def write_events(self, attempt: int, segment: int, events: Sequence[dict[str, Any]]) -> None:
        self.store.create(f"{_attempt(attempt)}/events/{segment:08d}.jsonl", b"".join(map(encode, events)))

    def events(self, attempt: int) -> Iterator[dict[str, Any]]:
        prefix = f"{_attempt(attempt)}/events"
        for segment in self._read_all([f"{prefix}/{number:08d}.jsonl" for number in self.numbers(prefix)]):
            for line in segment.splitlines():
                try:
                    yield json.loads(line)
                except ValueError:
                    continue

    def write_log(self, attempt: int, rank: int, segment: int, data: bytes) -> None:
        self.store.create(f"{_logs(attempt, rank)}/{segment:08d}.log", data)

    def logged_ranks(self, attempt: int) -> list[int]:
        return self.numbers(f"{_attempt(attempt)}/logs")

    def log_segments(self, attempt: int, rank: int, after: int = 0) -> Iterator[tuple[int, bytes]]:
        prefix = _logs(attempt, rank)
        numbers = [number for number in self.numbers(prefix) if number > after]
        return zip(numbers, self._read_all([f"{prefix}/{number:08d}.log" for number in numbers]), strict=True)

    def _read_all(self, keys: list[str]) -> Iterator[bytes]:
        with ThreadPoolExecutor(_READS_AT_ONCE) as pool:
            for start in range(0, len(keys), _READS_AT_ONCE):
                yield from (data or b"" for data in pool.map(self.store.read, keys[start : start + _READS_AT_ONCE]))


def _attempt(number: int) -> str:
    return f"attempts/{number:04d}"


def _logs(attempt: int, rank: int) -> str:
    return f"{_attempt(attempt)}/logs/{rank:05d}"
