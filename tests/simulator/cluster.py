"""The backend, its nodes and their supervisors, and the links that carry messages to and from the launcher."""

import itertools
from collections import defaultdict

from grug import protocol
from grug.controller import effects
from simulator.memory import Memory
from simulator.ranks import WatchedCommand, Worker


class Link:
    """One direction of a connection. It keeps the order of messages, and may delay or lose them."""

    def __init__(self, sim, deliver):
        self.sim, self.deliver = sim, deliver
        self.free_at = 0.0
        self.drops = 0
        """How many of the next messages are lost."""

    def send(self, envelope):
        if self.drops:
            self.drops -= 1
            self.sim.lost(envelope)
        else:
            self.free_at = max(self.free_at, self.sim.clock.now + self.sim.rng.uniform(0.001, 0.05))
            self.sim.clock.at(self.free_at, self.deliver, envelope)

    def hold(self, seconds):
        self.free_at = max(self.free_at, self.sim.clock.now + seconds)


class Supervisor:
    def __init__(self, cluster, rank, node):
        self.cluster, self.sim, self.rank, self.node = cluster, cluster.sim, rank, node
        self.inbound, self.outbound = Link(self.sim, self.receive), Link(self.sim, self.sim.post)
        self.alive = True
        self.prepared = self.process = self.port = None
        self.memory = Memory(self)
        self.standby = None
        """The coordinator and the config that the waiting process was started with."""

    def send(self, attempt, message):
        if self.alive:
            self.outbound.send(protocol.Envelope(attempt, self.rank, message))

    def receive(self, envelope):
        attempt, _, message = envelope
        process = self.process
        if not self.alive:
            return
        match message:
            case protocol.ReservePort():
                self.port = self.port or next(self.cluster.ports)
                self.send(attempt, protocol.PortReserved(self.port))
            case protocol.Prepare(standby=True):
                self.standby = _environment(message)
                self.send(attempt, protocol.Standby(2000 + self.rank))
            case protocol.StoreSnapshot():
                self.memory.store(attempt, message)
            case protocol.DropSnapshots():
                self.memory.parts = {}
            case protocol.Prepare():
                self.prepare(attempt, message)
            case protocol.Start() if self.prepared is not None:
                kind = WatchedCommand if self.sim.scenario.program == "watched" else Worker
                gang = self.cluster.gangs[attempt]
                self.process = gang[self.rank] = kind(self, gang, self.prepared)
                self.process.was_standby = self.standby == _environment(self.prepared)
                self.standby = self.port = None
                self.process.resume()
            case protocol.Kill():
                self.prepared = self.process = None
                if process is None:
                    self.send(attempt, protocol.Exited(None, []))
                else:
                    self.sim.clock.after(self.sim.rng.uniform(0, 1), process.exit, None)
            case protocol.DumpStacks() if process is not None:
                self.send(attempt, process.stacks() if process.alive else protocol.Stacks("", False))
            case _ if process is None or not process.alive or process.frozen:
                pass
            case protocol.Terminate():
                process.sigterm()
            case _:
                process.receive(message)

    def prepare(self, attempt, order):
        def on_retry(error):
            self.send(attempt, protocol.Retrying(error))
            return self.prepared is not order

        def done(error):
            prepared = protocol.Prepared({"rank": self.rank}, [], self.sim.scenario.program == "script")
            if self.prepared is order:
                self.send(attempt, prepared if error is None else protocol.Failed("launch", error))

        self.prepared = order
        self.sim.storage.request(1, done, patience=order.storage_seconds, on_retry=on_retry)

    def end(self):
        self.alive = False
        if self.process is not None:
            self.process.exit("lost")


def _environment(order):
    return order.rank.coordinator, order.spec.resolved["config"]["allocator"]


class Cluster:
    def __init__(self, sim):
        self.sim = sim
        self.supervisors = []
        self.gangs = defaultdict(dict)
        """The processes of each attempt, by rank."""
        self.attempt = self.placements = 0
        self.broken = self.lost = False
        self.given_up = set()
        """The supervisors that the backend has reported lost."""
        self.ports = itertools.count(20000)
        self.copies_stalled_until = 0.0
        self.busy_until = 0.0
        """Until then, the last rank's device does not open."""
        self._nodes = []

    def start(self, effect):
        if isinstance(effect, effects.Send):
            self._send(effect.envelope)
        else:
            self.release()
            self.lost = False

    def release(self):
        for supervisor in self.supervisors:
            supervisor.end()
        self.supervisors, self.given_up = [], set()

    def tell(self, message, rank=protocol.EVERY_RANK):
        self.sim.post(protocol.Envelope(self.attempt, rank, message))

    def _send(self, envelope):
        if self.lost:
            return
        if isinstance(envelope.message, protocol.Place):
            self.attempt = envelope.attempt
            order = envelope.message
            if not order.keep_memory and (order.afresh or self.broken or self.given_up):
                self.release()
            self.sim.clock.after(self.sim.rng.uniform(0.1, 3), self._place, envelope.attempt, order)
        elif envelope.rank == protocol.EVERY_RANK:
            for supervisor in self.supervisors:
                supervisor.inbound.send(envelope)
        elif envelope.rank < len(self.supervisors):
            self.supervisors[envelope.rank].inbound.send(envelope)

    def _place(self, attempt, order):
        if self.lost or attempt != self.attempt:
            return
        scenario, new = self.sim.scenario, []
        if order.keep_memory and (order.afresh or self.broken or (self.given_up and not scenario.has_free_node)):
            self.tell(protocol.MustMove())
            return
        if order.keep_memory:
            new = sorted(each.rank for each in self.given_up)
            for rank in new:
                self.supervisors[rank].end()
                self.supervisors[rank] = Supervisor(self, rank, self.supervisors[rank].node)
        if self.broken or not self.supervisors or (self.given_up and not new):
            self.release()
            count = scenario.nodes[min(self.placements, len(scenario.nodes) - 1)]
            self.placements, self.broken = self.placements + 1, False
            self._nodes = [protocol.NodeInfo(f"node-{self.placements}-{n}", f"10.0.0.{n}") for n in range(count)]
            self.supervisors = [
                Supervisor(self, rank, rank // scenario.ranks_per_node)
                for rank in range(count * scenario.ranks_per_node)
            ]
            new = list(range(len(self.supervisors)))
        self.given_up = set()
        self.tell(protocol.Placed(self._nodes, [], new))
