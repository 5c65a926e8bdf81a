"""Acts on what comes from outside a gang: requests, stops, preemptions and the time limit."""

from grug.launcher.gang.context import Context
from grug.launcher.gang.gang import Gang
from grug.launcher.gang.tuning import Tuning
from grug.planning.unused import unused_settings, unused_warning
from grug.protocol import Terminate
from grug.rundir.requests import Request

# Whether a command is a grug.Worker shows only once it has had time to say so.
_SETTLING_SECONDS = 10.0
_FORCED_EXIT_SECONDS = 30.0
_NO_WORKER = "grug cannot make this command save: it has not started a grug.Worker."
_NOTHING_SEEN = "watch.checkpoints shows no checkpoint of it either. To stop it all the same, add --force."


class Orders:
    def __init__(self, context: Context, gang: Gang) -> None:
        self._context = context
        self._gang = gang
        self._tuning = Tuning(context, gang)
        self._started_at = float("inf")
        self._under_way = False
        self._held: list[Request] = []
        self._announced = False
        self._terminated_at = float("inf")
        self.cut_short = False
        """The attempt is to end now, with no further save."""

    def tick(self, now: float) -> None:
        context, gang = self._context, self._gang
        if gang.started:
            self._started_at = min(self._started_at, now)
        settled = not gang.uses_worker and (now - self._started_at > _SETTLING_SECONDS or gang.seen_step is not None)
        if not self._under_way and (gang.restores.done or settled):
            self._under_way = True
            self._name_unreached_settings()
            context.display.started(len(gang.ranks))
        while not context.requests.empty():
            self._held.append(context.requests.get())
        self._held = [request for request in self._held if not self._take(request, now)]
        self._tuning.tick(now)
        context.stop.check_time_limit(now, gang.step_seconds, gang.saves.current is not None)
        if reason := context.stop.reason or gang.preemption:
            self._wind_down(reason, now)
        if gang.ranks and len(gang.ready) == len(gang.ranks):
            gang.scheduler.tick()

    def close(self, error: str | None) -> None:
        if self._gang.started and not self._under_way and error is None:
            self._name_unreached_settings()
        self._gang.scheduler.close(error)
        self._tuning.close()
        for request in self._held:
            self._context.requests.put(request)

    def _name_unreached_settings(self) -> None:
        if not self._gang.uses_worker and (keys := unused_settings(self._context.resolved)):
            self._context.display.warn(unused_warning(keys))

    def _take(self, request: Request, now: float) -> bool:
        """Returns False if it cannot be judged yet."""
        context, gang = self._context, self._gang
        safe_to_stop = gang.uses_worker or not gang.started or context.saved_step is not None
        if request.kind == "stop" and (request.details["force"] or safe_to_stop):
            context.stop.request(request)
        elif request.kind == "save" and request.attempt < context.attempt:
            context.mailbox.answer(request, error="the gang restarted before it could save. Ask again.")
        elif request.kind == "set":
            return (self._under_way or not gang.ranks) and self._tuning.take(request, now)
        elif request.kind not in ("save", "stop"):
            context.mailbox.answer(request, error=f"this run's launcher is too old for `{request.kind}`.", refused=True)
        elif gang.uses_worker:
            gang.scheduler.request(request)
        elif self._under_way:
            advice = _NOTHING_SEEN if request.kind == "stop" else "Use its own way to save."
            context.mailbox.answer(request, error=f"{_NO_WORKER} {advice}", refused=True)
        else:
            return False
        return True

    def _wind_down(self, reason: str, now: float) -> None:
        context, gang, stop = self._context, self._gang, self._context.stop
        nothing_to_lose = not gang.started or (context.shelf.newest and not any(rank.step for rank in gang.ranks))
        if stop.at_once or (gang.uses_worker and stop.forced) or nothing_to_lose:
            self.cut_short, action = True, "ending the workers"
        elif gang.uses_worker:
            gang.scheduler.stop()
            action = "all ranks save at the next step"
        else:
            if not gang.terminated:
                gang.terminated, self._terminated_at = True, now
                context.send(Terminate())
            patience = _FORCED_EXIT_SECONDS if stop.forced else context.config.faults.save_timeout
            self.cut_short, action = now - self._terminated_at > patience, "the commands are sent SIGTERM"
        if not self._announced:
            self._announced = True
            context.display.say(
                f"{reason}: {action}" + ". Ctrl-C again ends them at once" * (stop.by_keyboard and not self.cut_short)
            )
