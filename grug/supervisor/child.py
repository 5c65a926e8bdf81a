"""One attempt's worker process, as its supervisor sees it."""

import contextlib
import json
import shutil
import signal
import socket
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import psutil

from grug.hostmem import allocator, process
from grug.process.channel import Channel
from grug.process.tree import ProcessTree
from grug.protocol import (
    SUPERVISOR_SOCKET,
    AllocatorChanged,
    AllocatorReport,
    AllocatorSettings,
    DecaySettings,
    DumpStacks,
    Exited,
    Failed,
    ForWorker,
    Join,
    Leaving,
    Message,
    Output,
    Preempted,
    Proceed,
    Running,
    SetDecay,
    Signalled,
    Stacks,
    StepDone,
    Terminate,
    Usage,
)
from grug.supervisor import stacks
from grug.supervisor.output import Log, Redactor, whole_lines
from grug.supervisor.setup import Setup
from grug.supervisor.steps import StepReader

_USAGE_SECONDS = 1.0
# A process with hundreds of gigabytes takes this many samples to die.
_KILL_MEMORY_SAMPLES = 60
_MOST_RANKS_ECHOED = 8
# JAX's own handler is in C++, where the agent cannot see it.
_JAX_CAUGHT_SIGTERM = "SIGTERM caught at"


class Child:
    def __init__(self, setup: Setup, emit: Callable[[Message], None]) -> None:
        self._setup = setup
        self._emit = emit
        self._redactor = Redactor(setup.secrets)
        self._gone = threading.Event()
        self._reaper: threading.Thread | None = None
        self._readers: list[threading.Thread] = []
        self._pythons: dict[int, AllocatorSettings] = {}
        # What the processes have read back since their start, after a change of the decay.
        self._changed: dict[int, AllocatorSettings] = {}
        self._proven_pid: int | None = None
        self._decay: DecaySettings = {}
        self._reporting = threading.Lock()
        self._worker: Channel | None = None
        self._worker_pid: int | None = None
        self._signalled = False
        self._peak_rss_bytes = 0
        self._starting_faults: int | None = None
        # The count a moment ago: a kill long before, of some other process, explains nothing.
        self._kernel_kills = deque([process.kernel_kills()], maxlen=_KILL_MEMORY_SAMPLES)

    def start(self) -> None:
        setup, seat = self._setup, self._setup.seat
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(setup.env[SUPERVISOR_SOCKET])
        self._listener.listen(128)
        try:
            self._tree = ProcessTree(setup.command, setup.env, scratch=setup.scratch, cpus=setup.record["cpus"])
        except BaseException:
            self._listener.close()
            raise
        # The more ranks, the less often each one writes, so that the gang's rate of new objects stays flat.
        every_seconds = max(1.0, seat.world_size / 32 if seat.rank else 0)
        self._log = Log(partial(setup.directory.write_log, setup.briefing.attempt, seat.rank), every_seconds)
        self._emit(Running(self._tree.pid, None))
        self._readers.append(_spawn(self._read_output))
        _spawn(self._accept)
        _spawn(self._keep_measuring)
        self._reaper = _spawn(self._reap)

    def obey(self, order: Message) -> None:
        if isinstance(order, ForWorker) and self._worker is not None:
            self._worker.send(order.to_json())
        elif isinstance(order, SetDecay):
            self._post_decay(order.decay)
        elif isinstance(order, DumpStacks):
            pids = [self._worker_pid] if self._worker_pid else list(self._pythons)
            text, frozen = stacks.collect(pids, self._setup.scratch / "stacks")
            if text:
                self._log.store(self._redactor.bytes(f"[grug: the gang hung, and this rank was here]\n{text}".encode()))
            self._emit(Stacks(text, frozen))
        elif isinstance(order, Terminate) and self._reaper is not None and not (self._gone.is_set() or self._signalled):
            self._tree.terminate()

    def end(self) -> bool:
        """Kill whatever still runs, and wait for it. Returns whether the worker ever started."""
        if self._reaper is None:
            shutil.rmtree(self._setup.scratch, ignore_errors=True)
            return False
        self._tree.kill()
        self._reaper.join()
        return True

    def _post_decay(self, decay: DecaySettings) -> None:
        """Every Python of the worker looks at this file, those that start later included."""
        self._decay |= decay
        draft = self._setup.scratch / "decay.draft"
        # The folder goes with the worker.
        with contextlib.suppress(FileNotFoundError):
            draft.write_text(json.dumps(self._decay))
            draft.replace(draft.with_suffix(""))

    def _reap(self) -> None:
        returncode = self._tree.wait()
        self._gone.set()
        for_memory = (
            returncode in (-signal.SIGKILL, 128 + signal.SIGKILL) and process.kernel_kills() > self._kernel_kills[0]
        )
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        # The worker's last words come before the news of its exit.
        for reader in self._readers:
            reader.join(timeout=5)
        self._log.close()
        self._emit(Exited(returncode, list(self._log.last_lines), for_memory))

    def _read_output(self) -> None:
        seat, pattern = self._setup.seat, self._setup.resolved.config.watch.step_pattern
        steps = StepReader(pattern) if pattern else None
        with self._tree.output as stream:
            for data in whole_lines(stream, self._redactor):
                lines = self._log.add(data)
                if seat.rank == 0 or seat.world_size <= _MOST_RANKS_ECHOED:
                    self._emit(Output(lines))
                for seen in steps.read(lines) if steps and self._worker is None else ():
                    if not self._goes_on_from_checkpoint(seen.step):
                        steps = None
                        break
                    self._relay_step(seen)
                if any(_JAX_CAUGHT_SIGTERM in line for line in lines):
                    self._note_sigterm()

    def _goes_on_from_checkpoint(self, step: int) -> bool:
        """A trainer that has missed its checkpoints is killed here and now, before it can save over them."""
        marked = self._setup.briefing.marked_step
        if marked is None or step >= marked:
            return True
        message = (
            f"it began at step {step}, below its checkpoint of step {marked}, so it has not resumed. It was killed "
            "before it could overwrite anything. Check that the command restores from where watch.checkpoints looks."
        )
        self._emit(Failed("error", message, final=True))
        self._tree.kill()
        return False

    def _note_sigterm(self) -> None:
        self._signalled = True
        self._emit(Preempted("was sent SIGTERM"))

    def _is_outermost(self, pid: int) -> bool:
        """Whether no other Python of this worker started it. Those that one did are the trainer's own helpers."""
        try:
            return self._pythons.keys().isdisjoint(parent.pid for parent in psutil.Process(pid).parents())
        except psutil.Error:
            return pid == self._tree.pid

    def _keep_measuring(self) -> None:
        while True:
            self._measure()
            self._kernel_kills.append(process.kernel_kills())
            if self._gone.wait(_USAGE_SECONDS):
                return

    def _measure(self) -> None:
        memory = process.measure({self._tree.pid, *self._pythons})
        if memory.rss_bytes:
            self._peak_rss_bytes = max(self._peak_rss_bytes, memory.peak_rss_bytes)
            training = max(memory.page_faults - (self._starting_faults or memory.page_faults), 0)
            self._emit(Usage(memory.rss_bytes, self._peak_rss_bytes, memory.page_faults, training))

    def _relay_step(self, message: Message) -> None:
        if self._starting_faults is None:
            self._starting_faults = process.measure({self._tree.pid, *self._pythons}).page_faults
        self._emit(message)

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                reader = _spawn(partial(self._converse, Channel(self._listener.accept()[0])))
                self._readers = [*(other for other in self._readers if other.is_alive()), reader]

    def _converse(self, channel: Channel) -> None:
        for data in channel:
            match message := Message.from_json(data):
                case AllocatorReport(pid, settings):
                    with self._reporting:
                        living = {other: each for other, each in self._pythons.items() if psutil.pid_exists(other)}
                        self._pythons = living | {pid: settings}
                    if not self._is_outermost(pid) or self._prove(pid):
                        channel.send(Proceed().to_json())
                case AllocatorChanged(pid, settings):
                    with self._reporting:
                        self._changed = {p: each for p, each in self._changed.items() if p in self._pythons}
                        self._changed[pid] = settings
                    if pid == self._proven_pid:
                        self._emit(Running(pid, settings))
                case Signalled(pid, in_gang):
                    if in_gang or pid == self._worker_pid or self._is_outermost(pid):
                        self._note_sigterm()
                    channel.send(Proceed().to_json())
                case Join(pid):
                    if self._prove(pid):
                        self._worker, self._worker_pid = channel, pid
                        self._emit(message)
                        channel.send(self._setup.briefing.to_json())
                case StepDone():
                    self._relay_step(message)
                case Failed():
                    self._emit(replace(message, message=self._redactor.text(message.message)))
                case Leaving():
                    self._measure()
                    self._emit(message)
                case _:
                    self._emit(message)
        channel.close()

    def _prove(self, pid: int) -> bool:
        settings = self._pythons[pid]
        self._proven_pid = pid
        self._emit(Running(pid, self._changed.get(pid, settings)))
        if problem := allocator.mismatch(self._setup.policy, settings):
            self._emit(Failed("launch", problem))
        return problem is None


def _spawn(work: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=work, name="grug-child", daemon=True)
    thread.start()
    return thread
