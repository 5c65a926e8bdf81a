"""Every path of a run directory but the checkpoints'. docs/reference/run-directory.md describes the format."""

import json
import math
import secrets
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import Any

import zstandard

from grug.config.env.passwords import mask_passwords
from grug.errors import ConfigError
from grug.rundir.concurrent_reads import concurrently
from grug.rundir.lines import Lines, Rollback
from grug.rundir.segments import Packer, PagedSegments, Part, Segments
from grug.storage import Store, open_store
from grug.storage.notices import RetryNotices
from grug.text import masked_json

FORMAT = 3
BAD_NODES = "bad-nodes.json"

_OWN_NAMES = frozenset(
    {"status.json", "owners", "launches", "changes", "attempts", "requests", "submissions", "skips", "checkpoints"}
    | {"commits", "reserve", "rollbacks", "forks", "parent.json"}
)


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

    def patient(self, seconds: float, warn: Callable[[str], None]) -> "RunDirectory":
        """The same directory, which waits out an outage of that length and warns of it once a minute."""
        notices = RetryNotices(lambda message: warn(f"waiting for storage: {message}"), every_seconds=60)
        return RunDirectory(self.store.patient(seconds, notices))

    def numbers(self, prefix: str) -> list[int]:
        """The numbers that name the children of `prefix`, in order."""
        stems = (name.partition(".")[0] for name in self.store.list(prefix))
        return sorted({int(stem) for stem in stems if stem.isdecimal()})

    def newest_owner(self) -> int:
        """The number of the last launch to take a lease, or 0."""
        return max(self.numbers("owners"), default=0)

    def status(self) -> dict[str, Any] | None:
        return self.read("status.json")

    def write_status(self, status: dict[str, Any]) -> None:
        self.store.write("status.json", encode(status))

    def raise_format(self) -> None:
        """The owner calls this before it writes anything that an earlier release would misread."""
        if (identity := self.identity()) is not None and identity["format"] < FORMAT:
            self.store.write("run.json", encode(identity | {"format": FORMAT}))

    def write_launch(self, number: int, launch: dict[str, Any]) -> None:
        self.raise_format()
        self.store.create(f"launches/{number:06d}.json", encode(launch))

    def launch(self, number: int | None = None) -> dict[str, Any] | None:
        """What one `grug run` was given: by default the newest."""
        number = number or max(self.numbers("launches"), default=0)
        return self.read(f"launches/{number:06d}.json")

    def write_change(self, change: dict[str, Any]) -> None:
        self.store.create(f"changes/{max(self.numbers('changes'), default=0) + 1:06d}.json", encode(change))

    def changes(self) -> list[dict[str, Any]]:
        """Each `grug set`, oldest first."""
        keys = [f"changes/{number:06d}.json" for number in self.numbers("changes")]
        return list(filter(None, concurrently(self.read, keys)))

    def resolved(self, number: int | None = None) -> dict[str, Any] | None:
        """The config of a launch, by default the newest, with what `grug set` changed during it."""
        number = number or max(self.numbers("launches"), default=0)
        records = [self.launch(number), *(change for change in self.changes() if change["launch"] == number)]
        return records[-1] and records[-1]["resolved"]

    def write_submission(self, submission: dict[str, Any], number: int | None = None) -> bool:
        """Returns False if another submitter has taken the number, which by default is the next."""
        number = number or max(self.numbers("submissions"), default=0) + 1
        return self.store.create(f"submissions/{number:06d}.json", encode(submission))

    def submission(self) -> dict[str, Any] | None:
        """The job of the newest `grug submit`, unless a later launch has been made without it."""
        submission = self.read(f"submissions/{max(self.numbers('submissions'), default=0):06d}.json")
        launch = self.launch() if submission else None
        if submission and launch and max(self.numbers("launches")) > submission["after_launch"]:
            return submission if launch.get("job", {}).get("id") == submission["id"] else None
        return submission

    def attempts(self) -> list[int]:
        return self.numbers("attempts")

    def begin_attempt(self, run_id: str, launch: int, budget: Mapping[str, Any] | None = None) -> int:
        number = max(self.attempts(), default=0) + 1
        record = encode({"run": run_id, "launch": launch, "started": time.time(), "restart_budget": budget})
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

    def write_bad_nodes(self, record: Mapping[str, Any]) -> None:
        self.store.write(BAD_NODES, encode(record))

    def compile_cache(self) -> str:
        """Its path or URL."""
        return self.store.path("compile-cache")

    def write_skip(self, step: int) -> None:
        self.store.create(f"skips/{step:08d}.json", encode({"time": time.time()}))

    def skips(self) -> list[int]:
        return self.numbers("skips")

    def write_rollback(self, line: int, rollback: Rollback) -> bool:
        """This one write is the whole of a rollback. Returns False if another has taken the line's number."""
        self.raise_format()
        return self.store.create(_rollback(line), encode(asdict(rollback)))

    def lines(self, at_least: int = 0) -> Lines:
        """Without one of its records a run would go back to a line that was given up, so that is an error."""

        def read(line: int) -> Rollback:
            try:
                rollback = Rollback(**self.read(_rollback(line)) or {})
                if 0 <= rollback.parent < line and rollback.step >= 0:
                    return rollback
            except TypeError:
                pass
            raise ConfigError(
                f"{self.store.path(_rollback(line))} is missing or damaged, so the run's line is not known. "
                "Put back a copy of it."
            )

        return Lines(list(concurrently(read, range(1, max([at_least, *self.numbers("rollbacks")]) + 1))))

    def event_segments(self, attempt: int) -> Segments:
        return Segments(self.store, f"{_attempt(attempt)}/events", ".jsonl")

    def write_events(self, attempt: int, segment: int, events: Sequence[dict[str, Any]]) -> None:
        self.store.create(self.event_segments(attempt).segment(segment).key, b"".join(map(encode, events)))

    def event_packer(self, attempt: int) -> Packer[list[dict[str, Any]]]:
        def pack(segments: list[list[dict[str, Any]]]) -> bytes:
            lines = b"".join(encode(event) for events in segments for event in events)
            return zstandard.ZstdCompressor(write_checksum=True).compress(lines)

        return Packer(self.event_segments(attempt), pack)

    def events(self, attempt: int) -> Iterator[dict[str, Any]]:
        for line in self.event_lines(attempt):
            try:
                yield json.loads(line)
            except ValueError:
                continue

    def event_lines(self, attempt: int) -> Iterator[bytes]:
        segments = self.event_segments(attempt)

        def read(part: Part) -> bytes:
            data = self.store.read(part.key) or b""
            try:
                return zstandard.decompress(data) if part.is_pack else data
            except zstandard.ZstdError:
                return b"\n".join(concurrently(read, segments.between(part.first, part.last)))

        for data in concurrently(read, segments.fewest_parts()):
            yield from data.splitlines()

    def output_format(self, attempt: int) -> int | None:
        """The format in which the attempt's output is stored, or None if none is yet."""
        names = self.store.list(_attempt(attempt))
        return 2 if "output" in names else 1 if "logs" in names else None

    def output(self, attempt: int) -> PagedSegments:
        return PagedSegments(self.store, f"{_attempt(attempt)}/output", ".jsonl.zst")

    def write_bulk_output(self, attempt: int, rank: int, number: int, block: bytes) -> None:
        self.store.create(_bulk_output(attempt, rank, number), block)

    def bulk_output(self, attempt: int, rank: int, number: int) -> bytes | None:
        return self.store.read(_bulk_output(attempt, rank, number))

    def format_1_ranks(self, attempt: int) -> list[int]:
        return self.numbers(f"{_attempt(attempt)}/logs")

    def format_1_output(self, attempt: int, rank: int) -> Segments:
        return Segments(self.store, f"{_attempt(attempt)}/logs/{rank:05d}", ".log")


def _attempt(number: int) -> str:
    return f"attempts/{number:04d}"


def _rollback(line: int) -> str:
    return f"rollbacks/{line:06d}.json"


def _bulk_output(attempt: int, rank: int, number: int) -> str:
    return f"{_attempt(attempt)}/output-bulk/{rank:05d}-{number:08d}.jsonl.zst"
