"""A supervisor's snapshots. It overwrites whatever it has not been told to keep, as early as the real one may."""

from grug import protocol


class Memory:
    def __init__(self, supervisor):
        self.supervisor, self.sim = supervisor, supervisor.sim
        self.copying = set()
        self.parts = {}
        """A model's state by (the snapshot's name, its rank). Another rank's are copies."""

    def keep_own(self, name):
        rank = self.supervisor.rank
        self.parts = {key: model for key, model in self.parts.items() if key[1] != rank or key[0] == name}

    def take(self, order, taken, model):
        attempt, supervisor = order.spec.attempt, self.supervisor
        key = protocol.snapshot_name(attempt, taken.step), supervisor.rank
        self.parts[key] = model
        supervisor.send(attempt, taken)
        if taken.error is not None or order.peer is None:
            return
        peer = supervisor.cluster.supervisors[order.peer] if supervisor in supervisor.cluster.supervisors else None

        def begin():
            if peer is not None and supervisor.alive:
                parts = peer.memory.parts
                peer.memory.parts = {k: m for k, m in parts.items() if k[1] == peer.rank or k[0] == taken.previous}
                self.sim.clock.after(self.sim.rng.uniform(0.05, 0.5), end)

        def end():
            if peer.alive and supervisor.alive and key in self.parts:
                peer.memory.parts[key] = self.parts[key]
                answer(None)
            else:
                self.sim.clock.after(20, answer, "no answer")

        def answer(error):
            self.copying.discard(key)
            supervisor.send(attempt, protocol.SnapshotCopied(key[0], error))

        def report_memory():
            # A real supervisor does so every second. It matters only while a copy is open.
            if supervisor.alive and key in self.copying:
                supervisor.send(attempt, protocol.Usage(1 << 30, 1 << 30, 1))
                self.sim.clock.after(1, report_memory)

        if peer is not None:
            self.copying.add(key)
            self.sim.clock.after(1, report_memory)
        self.sim.clock.at(max(self.sim.clock.now, min(supervisor.cluster.copies_stalled_until, 1e6)), begin)

    def open(self, offer):
        """The model and whether it came from the peer, or None."""
        key, supervisors = (offer.snapshot, self.supervisor.rank), self.supervisor.cluster.supervisors
        if key in self.parts:
            return self.parts[key], False
        holder = supervisors[offer.holder] if offer.holder is not None and offer.holder < len(supervisors) else None
        if holder is None or not holder.alive or key not in holder.memory.parts:
            return None
        self.parts[key] = holder.memory.parts[key]
        return self.parts[key], True

    def store(self, attempt, order):
        def done(error):
            if self.supervisor.alive:
                if error is None:
                    self.sim.storage.write_share(order.key, order.owner, model)
                self.supervisor.send(attempt, protocol.SnapshotStored(order.owner, order.key, 100, error))

        def on_retry(error):
            self.supervisor.send(attempt, protocol.Retrying(error))
            return not self.supervisor.alive

        if (model := self.parts.get((order.name, order.owner))) is None:
            done("this node does not have it")
        else:
            self.sim.storage.request(2, done, patience=order.seconds, on_retry=on_retry)
