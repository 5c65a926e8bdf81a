"""Runs one attempt after another until the run has its verdict, and keeps its status current."""

import time
from dataclasses import dataclass, replace
from typing import Any

from grug.errors import EXIT_FINISHED, EXIT_STOPPED, LaunchError, RunFailed, StorageError
from grug.launcher import restarts
from grug.launcher.gang.attempt import Attempt, Outcome
from grug.launcher.gang.context import Context
from grug.launcher.gang.verdict import Failure
from grug.planning.unused import total_steps

_STORAGE_RETRY_SECONDS = 2.0


@dataclass(frozen=True)
class RunResult:
    state: str
    """`finished` or `stopped`."""
    step: int
    run_dir: str

    @property
    def exit_code(self) -> int:
        return EXIT_FINISHED if self.state == "finished" else EXIT_STOPPED


class Attempts:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._failure: Failure | None = None
        self._restarted = False
        self._total_steps = total_steps(context.resolved)

    def run(self) -> RunResult:
        context = self._context
        setbacks, afresh, skip = restarts.Setbacks(), False, None
        while True:
            before, began = context.saved_step, time.monotonic()
            attempt = self._begin(skip)
            outcome = attempt.run(afresh=afresh)
            self._failure = outcome.failure or self._failure
            attempt.context.record("ended", state=outcome.state, failure=outcome.failure and outcome.failure.to_json())
            if outcome.state in ("finished", "stopped") or context.stop.reason is not None:
                return self._conclude(attempt, outcome, "")
            if context.saved_step is not None and (before is None or context.saved_step > before):
                setbacks = restarts.Setbacks()
            skips, seconds = len(context.skipped), time.monotonic() - began
            decision = restarts.decide(outcome, setbacks, context.config.faults, skips=skips, seconds=seconds)
            if not decision.restart:
                return self._conclude(attempt, replace(outcome, state="failed"), decision.reason)
            if outcome.failure is not None:
                context.display.say(outcome.failure.describe())
            context.display.say(f"restarting {decision.reason}")
            if attempt.gang.backend_lost:
                context.backend.reopen()
            # A supervisor that could not end its worker is of no use to the next attempt.
            setbacks, afresh, skip = decision.setbacks, not attempt.gang.all_gone, decision.skip
            self._restarted = True

    def _begin(self, skip: int | None) -> Attempt:
        """A restart outwaits a storage outage, which may be what ended the attempt before."""
        context = self._context
        deadline = time.monotonic() + (context.config.faults.start_timeout if self._restarted else 0)
        while True:
            try:
                context.ownership.check()
                if skip is not None:
                    context.directory.write_skip(skip)
                    context.skipped.add(skip)
                context.shelf.tidy(None)
                number = context.directory.begin_attempt(context.run_id, context.ownership.number)
                attempt = Attempt(replace(context, attempt=number), self._publish)
                self._publish(attempt)
                context.recorder.flush_status()
                return attempt
            except StorageError as error:
                if time.monotonic() > deadline or context.stop.reason is not None:
                    raise (RunFailed if self._restarted else LaunchError)(f"run.dir cannot be used: {error}") from None
                context.display.warn(f"waiting for storage before the restart: {error}")
                time.sleep(_STORAGE_RETRY_SECONDS)

    def _conclude(self, attempt: Attempt, outcome: Outcome, reason: str) -> RunResult:
        context, failure = self._context, outcome.failure
        status = self._publish(attempt, outcome.state)
        saved = context.saved_step
        for request in context.stop.requests:
            context.mailbox.answer(request, state=outcome.state, checkpoint=saved)
        context.display.close()
        if outcome.state == "failed":
            raise failure.as_error(*filter(None, [reason])) if failure else RunFailed(reason)
        if context.stop.at_once:
            raise KeyboardInterrupt
        if outcome.state == "finished":
            if failure is not None:
                context.display.warn(f"training had finished and was saved when {failure.describe()}")
            context.display.say(f"finished at step {status['step']}" if attempt.gang.step is not None else "finished")
        elif saved is None:
            raise RunFailed(f"stopped ({context.stop.reason}), with no checkpoint that grug knows of.")
        else:
            context.display.say(
                f"stopped with a checkpoint of step {saved}. To go on: grug resume {context.directory.url}"
            )
        return RunResult(outcome.state, status["step"], context.directory.url)

    def _publish(self, attempt: Attempt, state: str | None = None) -> dict[str, Any]:
        context, gang = self._context, attempt.gang
        status = {
            "state": state or ("running" if gang.started or self._restarted else "pending"),
            "name": context.config.run.name,
            "step": gang.step if gang.step is not None else context.saved_step or 0,
            "total_steps": self._total_steps,
            "loss": gang.metrics.get("loss"),
            "attempts": attempt.context.attempt,
            "resumed_from": gang.restores.resumed_from,
            "skipped_steps": sorted(context.skipped),
            "workers": [rank.to_json() for rank in gang.ranks],
            "failure": self._failure and self._failure.to_json(),
            "launch": context.ownership.number,
            "watched": [{"step": step, "path": path} for step, path in sorted(context.lookout.markers.items())],
            "committed": [checkpoint.key for checkpoint in context.shelf.checkpoints if checkpoint.sound],
        }
        context.recorder.publish(status)
        return status
