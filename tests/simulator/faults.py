"""One function for each kind of fault. It returns the ranks that it has harmed, if any."""

import math
import signal

from grug import protocol
from grug.controller import events

OUT_OF_MEMORY = "XlaRuntimeError: RESOURCE_EXHAUSTED: Out of memory while trying to allocate 8GiB."


def _supervisor(sim, fault):
    supervisors = sim.cluster.supervisors
    return supervisors[fault.rank % len(supervisors)] if supervisors else None


def _on_supervisor(harm):
    return lambda sim, fault: harm(sim, fault, supervisor) if (supervisor := _supervisor(sim, fault)) else None


def _on_process(harm):
    @_on_supervisor
    def inject(sim, fault, supervisor):
        if supervisor.process is None or not supervisor.process.alive:
            return None
        harm(supervisor.process)
        return {supervisor.rank}

    return inject


# Processes


@_on_process
def kill(process):
    process.exit(-signal.SIGKILL)


@_on_process
def crash(process):
    process.pending_error = "ValueError: boom"


@_on_process
def oom(process):
    process.pending_error = OUT_OF_MEMORY


@_on_process
def nan(process):
    process.poisoned = True


@_on_process
def hang(process):
    process.stuck = True


@_on_process
def freeze(process):
    process.stuck = process.frozen = True


@_on_process
def preempt(process):
    if not process.frozen:
        process.sigterm()


def busy_device(sim, fault):
    """It is still held when the gang restarts."""
    if sim.records("step"):
        sim.cluster.busy_until = sim.clock.now + min(fault.seconds, 15)


@_on_supervisor
def kill_standby(sim, fault, supervisor):
    if supervisor.standby is not None:
        supervisor.standby = None
        supervisor.send(sim.cluster.attempt, protocol.Standby(None, "it was killed"))


# Nodes and the network


@_on_supervisor
def rot(sim, fault, supervisor):
    """Every snapshot in its memory fails its checksum."""
    supervisor.memory.parts = {}


def stall_copies(sim, fault):
    sim.cluster.copies_stalled_until = sim.clock.now + fault.seconds


@_on_supervisor
def lose_node(sim, fault, supervisor):
    """Ray may take most of a minute to notice."""
    cluster = sim.cluster
    on_node = [other for other in cluster.supervisors if other.node == supervisor.node]

    def notice():
        for other in on_node:
            if other in cluster.supervisors:
                cluster.given_up.add(other)
                cluster.tell(protocol.Lost("The node has died."), other.rank)

    for other in on_node:
        other.end()
    sim.clock.after(min(fault.seconds, 47), notice)
    return {other.rank for other in on_node}


@_on_supervisor
def partition(sim, fault, supervisor):
    """The rank is given up while it still runs, and what it has sent arrives during a later attempt."""
    supervisor.inbound.drops = math.inf
    supervisor.outbound.hold(sim.rng.uniform(5, 20))

    def give_up():
        if supervisor in sim.cluster.supervisors:
            sim.cluster.given_up.add(supervisor)
            sim.cluster.tell(protocol.Lost("The node does not answer."), supervisor.rank)

    sim.clock.after(sim.rng.uniform(0, 3), give_up)


@_on_supervisor
def drain(sim, fault, supervisor):
    def warn():
        if supervisor in sim.cluster.supervisors:
            sim.cluster.tell(protocol.Preempted("Ray is draining a node"))
            sim.clock.after(1, warn)

    sim.cluster.broken = True
    warn()


def lose_backend(sim, fault):
    sim.cluster.release()
    sim.cluster.lost = True
    if fault.seconds < math.inf:
        sim.post(protocol.Envelope(protocol.EVERY_ATTEMPT, protocol.EVERY_RANK, protocol.Lost("Ray's driver ended.")))


@_on_supervisor
def delay(sim, fault, supervisor):
    sim.rng.choice([supervisor.inbound, supervisor.outbound]).hold(min(fault.seconds, 3))


@_on_supervisor
def long_delay(sim, fault, supervisor):
    sim.rng.choice([supervisor.inbound, supervisor.outbound]).hold(min(fault.seconds, 200))


@_on_supervisor
def drop_from(sim, fault, supervisor):
    supervisor.outbound.drops += 1


@_on_supervisor
def drop_to(sim, fault, supervisor):
    supervisor.inbound.drops += 1


@_on_supervisor
def cut_from(sim, fault, supervisor):
    supervisor.outbound.drops = math.inf


@_on_supervisor
def cut_to(sim, fault, supervisor):
    supervisor.inbound.drops = math.inf


# Storage


def outage(sim, fault):
    sim.storage.failing_until = sim.clock.now + fault.seconds


def brief_outage(sim, fault):
    """It is shorter than every deadline."""
    sim.storage.failing_until = max(sim.storage.failing_until, sim.clock.now + min(fault.seconds, 5))


def refusal(sim, fault):
    sim.storage.refusing_until = sim.clock.now + fault.seconds


def stall(sim, fault):
    sim.storage.stalled_until = sim.clock.now + fault.seconds


def slow_deletes(sim, fault):
    sim.storage.deletes_stalled_until = sim.clock.now + fault.seconds


def corrupt(sim, fault):
    if committed := [key for key, folder in sim.storage.folders.items() if folder.commit]:
        sim.storage.folders[max(committed)].corrupt = True


def take_lease(sim, fault):
    sim.storage.lease_taken = True
    sim.clock.after(2, sim.post, events.LeaseLost("another launcher has taken over."))


# Users, and the launcher's own process


def save(sim, fault):
    sim.post(events.SaveRequest(sim.request_key("save"), max(sim.storage.last_attempt, 1)))


def stop(sim, fault):
    sim.post(events.StopRequest(sim.request_key("stop")))


def force_stop(sim, fault):
    sim.post(events.StopRequest(sim.request_key("stop"), force=True))


def set(sim, fault):
    key = ["allocator.dirty_decay_ms", "checkpoint.every_steps"][fault.rank % 2]
    sim.post(events.SetRequest(sim.request_key("set"), {key: str(sim.rng.randint(1, 4))}))


def set_snapshots(sim, fault):
    every = sim.rng.choice(["null", "1", "3"])
    sim.post(events.SetRequest(sim.request_key("set"), {"recovery.snapshot_every_steps": every}))


def bad_set(sim, fault):
    sim.post(events.SetRequest(sim.request_key("set"), {"checkpoint.every_steps": "often"}))


def unknown_request(sim, fault):
    sim.post(events.UnknownRequest(sim.request_key("dance"), "dance"))


def sigterm(sim, fault):
    sim.post(events.Signal("SIGTERM"))


def sigint(sim, fault):
    sim.post(events.Signal("SIGINT"))


def suspend(sim, fault):
    sim.suspend_launcher(min(max(fault.seconds, 15), 100))
