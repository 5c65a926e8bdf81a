"""Plays the runner's part: it feeds the controller events, and hands its effects to the simulated world."""

import random
from collections import Counter, deque
from dataclasses import replace

from grug import ClusterConfig, LaunchConfig, RunConfig, WatchConfig
from grug.config.resolved import Resolved
from grug.config.sizes import gang_sizes
from grug.controller import effects, events, machine
from grug.controller.bad_nodes import BadNodes
from grug.controller.state import Launch, State
from grug.protocol import Envelope
from simulator import faults
from simulator.broken import BrokenPromise
from simulator.clock import Clock
from simulator.cluster import Cluster
from simulator.numbers import Numbers
from simulator.promises import Promises
from simulator.storage import RUN_DIR, RUN_ID, Storage

_TICK = events.Tick()


def simulate(scenario):
    """Returns the finished `Simulation`, or raises BrokenPromise with a trace."""
    simulation = Simulation(scenario)
    simulation.run()
    return simulation


class Simulation:
    def __init__(self, scenario):
        self.scenario, self.clock, self.rng = scenario, Clock(), random.Random(f"world {scenario.seed}")
        self.storage, self.cluster, self.numbers = Storage(self), Cluster(self), Numbers()
        stored = self.storage.store_earlier_launch(scenario.stored_steps) if scenario.stored_steps else []
        self._start_launcher(Resolved(_config(scenario), {}), 1, stored)
        self.promises = Promises(self, stored)
        self.finish = None
        self.answers = {}
        self.said = []
        self.log = []
        """All that has happened but idle ticks, as (time, what, effects)."""
        self._moments = Counter()
        self._seen_in_attempt = set()
        self._requests = 0
        self._inbox = deque()
        self._suspended_until = 0.0

    def _start_launcher(self, resolved, number, checkpoints):
        storage, smaller = self.storage, tuple(gang_sizes(resolved)[1:])
        lines = storage.lines()
        launch = Launch(RUN_ID, RUN_DIR, number, earlier_attempts=storage.last_attempt, smaller_sizes=smaller)
        evidence = lines.rollbacks[-1].evidence if lines.rollbacks else None
        self.state = State(
            replace(launch, line=lines.current, evidence=evidence, skipped_by_choice=frozenset(lines.skipped)),
            resolved,
            self.clock.now,
            checkpoints=checkpoints,
            skipped=storage.skips,
            bad_nodes=BadNodes.from_json(storage.bad_nodes),
            lost_budget=storage.budget,
        )
        self.state.set_markers(dict(storage.markers))

    def replace_launcher(self):
        """All that it has not stored is lost, with its workers and their snapshots."""
        self.cluster.disconnect()
        self._inbox.clear()
        checkpoints = self.storage.checkpoints()
        self._start_launcher(self.state.resolved, self.state.launch.number + 1, checkpoints)
        self.promises.launcher_replaced(checkpoints)

    def run(self, trace_lines=30):
        self.moment("NEW")
        self._tick()
        try:
            while self.finish is None:
                self.clock.advance()
        except Exception as error:
            what = error if isinstance(error, BrokenPromise) else f"a crash: {error!r}"
            lines = [f"seed {self.scenario.seed}: {what}", str(self.scenario), *self.trace()[-trace_lines:]]
            raise BrokenPromise("\n".join(lines)) from error

    def trace(self):
        return [
            f"{time:8.2f}  {_brief(what)}" + "".join(f"\n{'':12}-> {_brief(effect)}" for effect in caused)
            for time, what, caused in self.log
        ]

    def records(self, kind):
        """Those of all attempts, oldest first."""
        return [each for records in self.storage.records.values() for each in records if each["event"] == kind]

    def post(self, event):
        self._inbox.append(event)
        self.clock.at(max(self.clock.now, self._suspended_until), self._deliver)

    def moment(self, name, attempt=None):
        """Start the faults that wait for this moment. With `attempt`, it counts once in each."""
        if attempt is not None:
            if (name, attempt) in self._seen_in_attempt:
                return
            self._seen_in_attempt.add((name, attempt))
        self._moments[name] += 1
        for fault in self.scenario.faults:
            if fault.on == name and fault.nth == self._moments[name]:
                self.clock.after(fault.after, self._inject, fault)

    def lost(self, envelope):
        self.log.append((self.clock.now, f"LOST {_brief(envelope)}", ()))
        self.promises.message_lost(envelope)

    def request_key(self, kind):
        self._requests += 1
        return f"{kind} {self._requests}"

    def suspend_launcher(self, seconds):
        self._suspended_until = max(self._suspended_until, self.clock.now + seconds)

    def _inject(self, fault):
        self.log.append((self.clock.now, f"FAULT {fault}", ()))
        self.promises.fault_injected(fault, getattr(faults, fault.kind)(self, fault))
        self.moment(fault.kind)

    def _tick(self):
        self.post(_TICK)
        self.clock.at(max(self.clock.now, self._suspended_until) + self.scenario.tick_seconds, self._tick)

    def _deliver(self):
        if self.clock.now < self._suspended_until:
            self.clock.at(self._suspended_until, self._deliver)
            return
        if not self._inbox:
            return
        event, state, now = self._inbox.popleft(), self.state, self.clock.now
        phase = state.phase
        if event is not _TICK:
            self.log.append((now, event, ()))
        caused = machine.handle(state, event, now)
        if caused:
            if event is not _TICK:
                self.log.pop()
            self.log.append((now, event, caused))
        if state.phase is not phase:
            self.log.append((now, f"phase {state.phase.name}", ()))
            self.moment(state.phase.name)
        self.promises.check(event, caused)
        if type(event) is Envelope:
            self.moment(type(event.message).__name__)
        elif type(event) is events.RollbackStored:
            self.moment("RollbackStored")
        for effect in caused:
            self._start(effect)

    def _start(self, effect):
        match effect:
            case effects.Send():
                self.moment(type(effect.envelope.message).__name__)
                self.cluster.start(effect)
            case effects.Record(attempt, kind, fields):
                self.storage.records[attempt].append({"event": kind, "time": self.clock.now, **fields})
            case effects.ShowStep() | effects.ShowOutput():
                pass
            case effects.Say(text) | effects.Warn(text):
                self.said.append(text)
            case effects.ReopenBackend() | effects.CloseBackend():
                self.cluster.start(effect)
            case effects.Answer(key, fields):
                self.answers[key] = fields
            case effects.Finish():
                self.finish = effect
                self.promises.check_end(effect)
            case _:
                self.moment(type(effect).__name__)
                self.storage.start(effect)


def _config(scenario):
    command = None if scenario.program == "built-in" else ("python", "train.py")
    markers = f"{RUN_DIR}/out/*" if scenario.program == "watched" else None
    return LaunchConfig(
        run=RunConfig(dir=RUN_DIR, steps=scenario.steps, command=command, time_limit=scenario.time_limit),
        cluster=ClusterConfig(
            address="auto",
            accelerator="gb200",
            nodes=scenario.nodes,
            processes_per_node=scenario.ranks_per_node,
            spare_nodes=scenario.spare_nodes,
            min_nodes=scenario.min_nodes,
        ),
        mesh={"data": -1, "expert": scenario.group * scenario.ranks_per_node},
        checkpoint=scenario.checkpoint,
        faults=scenario.policy,
        recovery=scenario.recovery,
        workers=scenario.workers,
        watch=WatchConfig(scenario.step_pattern, markers),
    )


def _brief(what):
    if isinstance(what, effects.Send):
        return f"Send {_brief(what.envelope)}"
    if isinstance(what, Envelope):
        whom = "all" if what.rank < 0 else f"rank {what.rank}"
        return f"[attempt {what.attempt}, {whom}] {_brief(what.message)}"
    return text if len(text := " ".join(str(what).split())) <= 150 else f"{text[:147]}..."
