"""The workers' processes. They follow `grug.Worker`, or act as a command that only prints its steps.

A process's main thread is a generator. It yields the seconds to sleep, or a condition to wait for.
"""

import signal
from dataclasses import replace

from grug import CheckpointConfig, protocol
from grug.checkpoint.cadence import is_due, passes_multiple
from grug.checkpoint.catalog import Checkpoint
from grug.errors import EXIT_STOPPED
from simulator.numbers import Skewed

LOST_A_PEER = "JaxRuntimeError: INTERNAL: Gloo all-reduce failed: Connection closed by peer"

DEVICE_BUSY = "RuntimeError: Unable to initialize backend 'tpu': ABORTED: The TPU is already in use by process 7"
NO_DEVICE = "JAX cannot start its h100 backend: Unable to initialize backend 'cuda': CUDA_ERROR_NOT_INITIALIZED"
DEFECTS = {
    "ecc": "JaxRuntimeError: INTERNAL: CUDA_ERROR_ECC_UNCORRECTABLE: uncorrectable ECC error encountered",
    "memory": "JaxRuntimeError: INTERNAL: CUDA_ERROR_ILLEGAL_ADDRESS: an illegal memory access was encountered",
}
BUG = "IndexError: index 9 is out of bounds"

# Where a main thread can be, as its stack shows it.
_USER = "/home/train.py"
_COLLECTIVE = "/site-packages/jax/_src/array.py"
_COMPILER = "/site-packages/jax/_src/compiler.py"
_GRUG = "/site-packages/grug/worker/worker.py"


class Raised(Exception):
    """An exception in the training loop."""

    def __init__(self, message, kind="error", non_finite=False):
        super().__init__(message)
        self.kind, self.non_finite = kind, non_finite


class Process:
    def __init__(self, supervisor, gang, order):
        self.supervisor, self.gang = supervisor, gang
        self.sim, self.scenario, self.storage = supervisor.sim, supervisor.sim.scenario, supervisor.sim.storage
        self.rank, self.world_size, self.spec = order.rank.rank, order.rank.world_size, order.spec
        self.config, self.groups = order.spec.resolved["config"], order.rank.groups
        self.allocator = {
            "kind": "jemalloc",
            "version": "5",
            "dirty_decay_ms": self.config["allocator"]["dirty_decay_ms"],
        }
        self.alive, self.died = True, False
        self.stuck = self.frozen = self.leaving = False
        self.place, self.condition = _USER, None
        self.collectives = self.finished_step = 0
        self.pending_error = None
        self.order, self.was_standby = order, False
        self.thread = self.main()

    def send(self, message):
        self.supervisor.send(self.spec.attempt, message)

    def resume(self):
        if not self.alive or self.stuck:
            return
        self.condition, self.place = None, _USER
        try:
            wait = next(self.thread)
            while callable(wait) and wait():
                wait = next(self.thread)
        except StopIteration as end:
            self.exit(end.value)
            return
        if callable(wait):
            self.condition = wait
        else:
            self.sim.clock.after(wait, self.resume)

    def wake(self):
        if self.condition is not None and self.condition():
            self.condition = None
            self.sim.clock.after(0, self.resume)

    def wait(self, place, condition):
        self.place = place
        yield condition

    def exit(self, code, last_lines=()):
        """Nothing is reported for the code `lost`."""
        if self.alive:
            self.alive, self.died = False, not self.leaving
            if code != "lost":
                self.send(protocol.Exited(code, list(last_lines)))
            self.wake_gang()

    def wake_gang(self):
        for process in self.gang.values():
            process.wake()

    def collective(self):
        self.collectives += 1
        self.wake_gang()

        def complete():
            arrived = sum(process.collectives >= self.collectives for process in self.gang.values())
            return arrived == self.world_size

        def broken():
            return self.scenario.peers_complain and any(process.died for process in self.gang.values())

        yield from self.wait(_COLLECTIVE, lambda: complete() or broken())
        if not complete():
            raise Raised(LOST_A_PEER)

    def compute(self, step):
        self.sim.moment(f"step {step}", self.spec.attempt)
        yield self.scenario.step_seconds * self.sim.rng.uniform(0.9, 1.1)
        if self.pending_error is not None:
            raise Raised(self.pending_error)
        if self.supervisor.node.defect in DEFECTS:
            raise Raised(DEFECTS[self.supervisor.node.defect])
        if self.sim.cluster.bug == (self.rank, step):
            raise Raised(BUG)
        if self.scenario.coupled:
            yield from self.collective()

    def start_python(self):
        self.send(protocol.Running(1000 + self.rank, None))
        yield self.sim.rng.uniform(0.1, 1)
        self.send(protocol.Running(1000 + self.rank, dict(self.allocator)))
        self.send(protocol.Usage(1 << 30, 1 << 30, 1))

    def open_device(self, kind):
        if self.supervisor.node.defect == "device":
            raise Raised(NO_DEVICE, kind)
        if self.sim.clock.now < self.sim.cluster.busy_until and self.rank == self.world_size - 1:
            raise Raised(DEVICE_BUSY, kind)

    def stacks(self):
        place = _USER if self.stuck else self.place
        name = "stuck" if self.stuck else "main"
        return protocol.Stacks("" if self.frozen else f'Thread:\n  File "{place}", line 1 in {name}\n', self.frozen)

    def shown_stacks(self, key):
        main = {"name": "main thread", "is_main": True, "frames": [f"{self.place}:1 in main"]}
        return protocol.StacksShown(key, [], "it is frozen") if self.frozen else protocol.StacksShown(key, [main])

    def receive(self, message):
        if isinstance(message, protocol.SetDecay):
            self.allocator |= message.decay
            self.send(protocol.Running(1000 + self.rank, dict(self.allocator)))


class Worker(Process):
    def __init__(self, supervisor, gang, order):
        cadence = order.spec.resolved["config"]["checkpoint"]
        self.policy = CheckpointConfig(**cadence | {"every_time": None})
        self.joined = self.asked = self.saving = self.poisoned = False
        self.offers, self.orders, self.model, self.passed = [], [], (), 0
        self.current_step = None
        self.faults, self.profile = {}, None
        self.snapshot_every = order.spec.resolved["config"]["recovery"]["snapshot_every_steps"]
        self.kept = self.snapshotting = None
        """The names of the snapshot that counts, and of the one under way."""
        super().__init__(supervisor, gang, order)

    def sigterm(self):
        if not self.joined:
            self.exit(-signal.SIGTERM)
        elif not self.stuck:
            self.send(protocol.Preempted("was sent SIGTERM"))

    def receive(self, message):
        match message:
            case protocol.Offer():
                self.offers.append(message)
            case protocol.AskPosition():
                self.asked = True
                self.send(protocol.Position(self.passed))
            case protocol.AtStep():
                self.asked = False
                self.orders.append(message)
            case protocol.SetFaults(key, faults) if self.joined:
                self.faults = faults
                self.send(protocol.FaultsSet(key))
            case protocol.Profile():
                self.profile = message
            case protocol.SaveEnded():
                self.saving = False
            case protocol.SnapshotEnded(_, kept):
                if kept and self.snapshotting:
                    self.kept = self.snapshotting
                    self.supervisor.memory.keep_own(self.kept)
                self.snapshotting = None
            case _:
                super().receive(message)
        self.wake()

    def main(self):
        try:
            yield from self.start_python()
            yield 0 if self.was_standby else self.scenario.import_seconds
            self.joined = True
            self.send(protocol.Join(1000 + self.rank))
            self.open_device("launch")
            yield from self.collective()
            yield from self.restore()
            stopped = yield from self.train()
        except Raised as error:
            self.send(protocol.Failed(error.kind, str(error), error.non_finite, self.current_step, error.non_finite))
            yield from self.wait(_GRUG, lambda: not self.saving)
            return 1
        if self.saving:
            self.send(protocol.Busy("save", step=self.finished_step))
            yield from self.wait(_GRUG, lambda: not self.saving)
            self.send(protocol.Busy("save", ended=True))
        self.leaving = True
        self.send(protocol.Leaving(self.finished_step))
        yield 0.2
        return EXIT_STOPPED if stopped else 0

    def request(self, seconds, done, timeout):
        def on_retry(error):
            if self.alive and not self.frozen:
                self.send(protocol.Retrying(error))
            return not self.alive

        self.storage.request(seconds, done, patience=getattr(self.scenario.policy, timeout), on_retry=on_retry)

    def restore(self):
        self.send(protocol.WantCheckpoint())
        while True:
            yield from self.wait(_GRUG, lambda: self.offers)
            offer = self.offers.pop(0)
            if offer.snapshot is not None:
                yield 0.1
                self.model, from_peer = self.supervisor.memory.open(offer) or (None, False)
                self.kept = offer.snapshot
                self.send(protocol.WantCheckpoint("it is not there" if self.model is None else None, from_peer))
                continue
            if offer.key is None:
                break
            self.kept = None
            answers = []
            self.request(1, lambda error, answers=answers: (answers.append(error), self.wake()), "start_timeout")
            yield from self.wait(_GRUG, lambda answers=answers: answers)
            if answers[0] is not None:
                raise Raised(answers[0], "storage")
            folder = self.storage.folders.get(offer.key)
            if folder is None or (folder.corrupt and self.rank == self.world_size - 1):
                self.send(protocol.WantCheckpoint("a chunk fails its checksum"))
            else:
                self.model = folder.shares[0]
                self.send(protocol.WantCheckpoint())
        self.finished_step = self.passed = offer.step
        self.model, self.kept = (self.model, self.kept) if offer.step else ((), None)
        self.sim.promises.restored(self)
        self.send(protocol.Ready())

    def train(self):
        """Returns whether it was told to stop."""
        steps = [
            n for n in range(self.finished_step + 1, self.config["run"]["steps"] + 1) if n not in self.spec.skipped
        ]
        for step in steps:
            self.current_step = step
            if step == steps[0]:
                yield from self.busy(protocol.Busy("compile"), 1.0)
            if step == self.scenario.slow_step:
                yield from self.busy(protocol.Busy("phase", name="eval", seconds=30), self.scenario.slow_seconds)
            yield from self.compute(step)
            if self.sim.numbers.fault(self.spec.attempt, step) == "nan":
                raise Raised("the loss is nan.", non_finite=True)
            previous, self.finished_step, self.current_step = self.finished_step, step, None
            loss, self.model = self.sim.numbers.train(self.model, self.spec.attempt, step)
            self.send(protocol.StepDone(step, self.scenario.step_seconds, {"loss": loss} if self.rank == 0 else {}))
            if self.profile is not None:
                self.send(protocol.Profiled(self.profile.key, [step], {"xprof": "a.xplane.pb"}, True))
                self.profile = None
            yield from self.wait(_GRUG, lambda: not self.asked)
            self.passed = step
            due = [order for order in self.orders if order.step <= step]
            self.orders = [order for order in self.orders if order.step > step]
            for order in due:
                if order.cadence is not None:
                    cadence = dict(order.cadence)
                    self.snapshot_every = cadence.pop("snapshot_every_steps", self.snapshot_every)
                    self.policy = replace(self.policy, **cadence)
                    self.send(protocol.Cadence(order.cadence))
            at_end = step == steps[-1] and self.policy.at_end
            if any(order.save for order in due) or at_end or is_due(previous, step, self.policy):
                yield from self.save(step)
            elif step < steps[-1] and passes_multiple(previous, step, self.snapshot_every):
                yield from self.snapshot(step)
            if step < steps[-1] and any(order.then_stop for order in due):
                return True
        return False

    def busy(self, message, seconds):
        self.send(message)
        yield seconds
        self.send(replace(message, ended=True))

    def snapshot(self, step):
        yield from self.wait(_GRUG, lambda: not self.snapshotting)
        self.snapshotting = protocol.snapshot_name(self.spec.attempt, step)
        self.send(protocol.SnapshotStarted(step))
        self.supervisor.memory.keep_own(self.kept)
        yield 0.05
        model, error = ((*self.model, "NaN"), "it is not finite") if self.poisoned else (self.model, None)
        taken = protocol.SnapshotTaken(step, previous=self.kept, error=error, differing=self.differing(self.model))
        self.supervisor.memory.take(self.order, taken, model)

    def differing(self, model):
        if self.rank or not any(isinstance(step, Skewed) for step in model):
            return []
        ranks = list(range(self.world_size))
        return [{"leaf": "w", "ranks": ranks, "odd_ranks": ranks[-1:] if len(ranks) > 2 else []}]

    def save(self, step):
        self.send(protocol.Busy("save", step=step))
        yield from self.wait(_GRUG, lambda: not self.saving)
        self.saving, model, began = True, self.model, self.sim.clock.now
        self.send(protocol.SaveStarted(step))
        if self.snapshot_every:
            yield from self.snapshot(step)
        else:
            yield 0.05

        def written(error):
            if self.alive and not self.frozen:
                if error is None:
                    self.storage.write_share(
                        Checkpoint(step, self.spec.attempt, self.spec.run_id).key, self.rank, model
                    )
                seconds, bad = self.sim.clock.now - began, ["w"] if self.poisoned else []
                share = protocol.ShareSaved(step, 0.05, seconds, bytes=100, non_finite=bad, error=error)
                self.send(replace(share, differing=self.differing(model)))

        self.request(2, written, "save_timeout")
        self.send(protocol.Busy("save", ended=True))


class WatchedCommand(Process):
    """Rank 0 prints each step, and writes a marker at every second one and on SIGTERM."""

    def sigterm(self):
        if not self.stuck:
            self.send(protocol.Preempted("was sent SIGTERM"))
            if self.rank == 0 and self.finished_step:
                self.storage.write_marker(self.finished_step)
            self.exit(0)

    def main(self):
        model = ()
        try:
            yield from self.start_python()
            self.open_device("error")
            yield from self.collective()
            for step in range(max(self.storage.markers, default=0) + 1, self.config["run"]["steps"] + 1):
                if step == self.scenario.slow_step:
                    self.place = _COMPILER
                    yield self.scenario.slow_seconds
                yield from self.compute(step)
                self.finished_step = step
                if self.rank == 0:
                    loss, model = self.sim.numbers.train(model, self.spec.attempt, step)
                    self.send(protocol.StepSeen(step, self.scenario.step_seconds, {"loss": loss}))
                    if step % 2 == 0:
                        self.storage.write_marker(step)
        except Raised as error:
            self.exit(1, [str(error)])
            return 1
        self.leaving = True
        return 0
