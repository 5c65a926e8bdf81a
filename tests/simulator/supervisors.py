"""The supervisors, and the links that carry messages between them and the launcher."""

from grug import protocol
from simulator.memory import Memory
from simulator.ranks import WatchedCommand, Worker

NO_MOUNT = "this node does not see the run directory."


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
    def __init__(self, cluster, node):
        self.cluster, self.sim, self.node = cluster, cluster.sim, node
        self.rank = None
        """That of the last message that it got."""
        self.inbound, self.outbound = Link(self.sim, self.receive), Link(self.sim, self.sim.post)
        self.alive = True
        self.prepared = self.process = self.port = None
        self.memory = Memory(self)
        self.standby = None
        """The config that the waiting process was started with."""

    def send(self, attempt, message):
        if self.alive:
            self.outbound.send(protocol.Envelope(attempt, self.rank, message))

    def receive(self, envelope):
        if not self.alive:
            return
        (attempt, self.rank, message), process = envelope, self.process
        match message:
            case protocol.ReservePort():
                self.port = self.port or next(self.cluster.ports)
                self.send(attempt, protocol.PortReserved(self.port))
            case protocol.Prepare(spare=True) if self.node.defect == "mount":
                self.send(attempt, protocol.Failed("launch", NO_MOUNT))
            case protocol.Prepare(spare=True):
                self.memory.parts, self.standby = {}, _environment(message) if message.standby else None
                self.send(attempt, protocol.Prepared({}, []))
                if message.standby:
                    self.send(attempt, protocol.Standby(3000))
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
            case protocol.ShowStacks(key) if process is not None:
                self.send(attempt, process.shown_stacks(key))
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
            error = NO_MOUNT if self.node.defect == "mount" else error
            if self.prepared is order:
                self.send(attempt, prepared if error is None else protocol.Failed("launch", error))

        self.prepared = order
        self.sim.storage.request(1, done, patience=order.storage_seconds, on_retry=on_retry)

    def fence(self):
        if self.alive and self.process is not None and self.process.alive:
            self.process.send(protocol.Failed("killed", "its node heard nothing from the launcher"))
            self.process.exit(None)

    def end(self):
        self.alive = False
        if self.process is not None:
            self.process.exit("lost")


def _environment(order):
    return order.spec.resolved["config"]["allocator"], order.rank.groups
