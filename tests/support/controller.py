"""Drives the controller by hand, one event at a time, for tests in which the exact order matters."""

from grug import ClusterConfig, FaultsConfig, LaunchConfig, RunConfig, load, protocol
from grug.config.resolved import Resolved
from grug.controller import effects, events
from grug.controller.machine import handle
from grug.controller.state import Launch, State


class Driver:
    """A gang of one rank on each node. It answers no storage effect by itself once training has begun.

    With a `command` it is watched, and otherwise its ranks join and restore.
    """

    def __init__(self, ranks=2, steps=100, command=None, starts_worker=False, overrides=(), **faults):
        config = LaunchConfig(
            run=RunConfig(dir="/run", steps=steps, command=command),
            cluster=ClusterConfig(nodes=ranks),
            faults=FaultsConfig(**faults),
        )
        self.ranks, self.now, self.attempt = ranks, 0.0, 0
        resolved = load(config, overrides, shell={}) if overrides else Resolved(config, {})
        self.state = State(Launch("5eed", "/run"), resolved, self.now)
        self.effects, self.starts_worker = [], starts_worker
        self.post(events.Tick())
        self.start_attempt()

    def start_workers(self):
        self.attempt += 1
        self.post(events.AttemptOpened(self.attempt))
        nodes = [protocol.NodeInfo(f"node-{n}", "127.0.0.1", id=str(n)) for n in range(self.ranks)]
        self.tell(protocol.EVERY_RANK, protocol.NodesFound(nodes))
        for number in self.sent(protocol.Hold)[-1].nodes.values():
            self.tell(protocol.EVERY_RANK, protocol.NodeReady(number))
        self.tell(0, protocol.PortReserved(20000))
        self.tell_all(protocol.Prepared({}, [], self.starts_worker))
        self.post(events.EnvironmentsStored(self.attempt))

    def start_attempt(self):
        self.start_workers()
        if self.state.config.run.command is not None:
            return
        self.tell_all(protocol.Join(1))
        while not self.state.attempt.restore.done:
            self.tell_all(protocol.WantCheckpoint())
        self.tell_all(protocol.Ready())

    def post(self, event):
        caused = handle(self.state, event, self.now)
        self.effects += caused
        return caused

    def tell(self, rank, message):
        return self.post(protocol.Envelope(self.attempt, rank, message))

    def tell_all(self, message):
        for rank in range(self.ranks):
            self.tell(rank, message)

    def wait(self, seconds):
        for _ in range(seconds):
            self.now += 1
            self.post(events.Tick())

    def step(self, step):
        self.tell_all(protocol.StepDone(step, 1.0, {}))

    def save(self, step):
        """Every rank delivers its share. Returns the commit, which is not yet answered."""
        self.tell_all(protocol.SaveStarted(step))
        self.tell_all(protocol.ShareSaved(step, 0.1, 0.2))
        return self.of(effects.Commit)[-1]

    def commit(self, step):
        self.post(events.Committed(self.save(step).checkpoint))

    def of(self, kind):
        return [effect for effect in self.effects if isinstance(effect, kind)]

    def sent(self, kind):
        return [send.envelope.message for send in self.of(effects.Send) if isinstance(send.envelope.message, kind)]

    def answers(self):
        return {answer.key: answer.fields for answer in self.of(effects.Answer)}

    def end_workers(self):
        """The ranks obey the order to give their stacks, if there was one, and then the order to die."""
        self.tell_all(protocol.Stacks("", False))
        self.tell_all(protocol.Exited(None, []))
        if self.of(effects.StoreStacks):
            self.post(events.StacksStored(self.attempt, "stacks.txt"))

    def failure(self):
        """Of the last attempt that has ended."""
        return [record for record in self.of(effects.Record) if record.kind == "ended"][-1].fields["failure"]
