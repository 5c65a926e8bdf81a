"""What happened in a run, gathered from the events of all its attempts."""

from dataclasses import dataclass, field
from typing import Any

from grug.rundir.directory import RunDirectory

Row = dict[str, Any]


@dataclass
class Span:
    """One attempt. Its rows have their Unix `time`."""

    number: int
    started: float
    ended: float
    """For an attempt without a verdict, the time of its last event."""
    steps: list[Row] = field(default_factory=list)
    """Also those that a later attempt did again."""
    saves: list[Row] = field(default_factory=list)
    memory: list[Row] = field(default_factory=list)
    failure: Row | None = None


@dataclass
class History:
    spans: list[Span] = field(default_factory=list)
    steps: list[Row] = field(default_factory=list)
    """Each step once."""
    failed_saves: list[Row] = field(default_factory=list)
    changes: list[Row] = field(default_factory=list)

    @property
    def saves(self) -> list[Row]:
        return [save for span in self.spans for save in span.saves]

    @property
    def memory(self) -> list[Row]:
        return [sample for span in self.spans for sample in span.memory]

    @property
    def warm_steps(self) -> list[Row]:
        """Every step that was run, but for the first of each attempt, which compiles."""
        return [step for span in self.spans for step in span.steps[1:]]


def felt_seconds(step: Row) -> float:
    """From the end of the step before, so with any wait for a save."""
    return float(step["seconds"] + step.get("gap_seconds", 0))


def first_step(began: Row) -> int:
    return int(began.get("first_step", (began["resumed_from"] or 0) + 1))


def read_history(directory: RunDirectory) -> History:
    history = History()
    for number in directory.attempts():
        events = list(directory.events(number))
        if (started := directory.attempt(number).get("started", events[0]["time"] if events else None)) is None:
            continue
        history.spans.append(span := Span(number, started, started))
        for event in events:
            fields = {key: value for key, value in event.items() if key != "event"}
            span.ended = max(span.ended, event["time"])
            match event["event"]:
                case "began":
                    # What an earlier attempt did after this checkpoint is lost, and is about to be done again.
                    while history.steps and history.steps[-1]["step"] >= first_step(event):
                        history.steps.pop()
                case "step":
                    metrics = fields.pop("metrics")
                    span.steps.append({"loss": None, "dropped": None} | metrics | fields)
                    history.steps.append(span.steps[-1])
                case "save":
                    span.saves.append(fields)
                case "memory":
                    span.memory.append(fields)
                case "set":
                    history.changes.append(fields)
                case "ended":
                    span.failure = event["failure"]
                case "save_failed":
                    history.failed_saves.append(fields)
    return history
