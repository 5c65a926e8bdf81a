"""The life of one attempt's worker process: it is started, signalled, killed and reaped here."""

import shutil
import threading
from collections.abc import Callable

from grug.process.tree import ProcessTree
from grug.protocol import (
    DumpStacks,
    Exited,
    ForWorker,
    Leaving,
    Message,
    Preempted,
    Running,
    SetDecay,
    Stacks,
    StepDone,
    StepSeen,
    Terminate,
)
from grug.supervisor import stacks
from grug.supervisor.memory import MemorySampler
from grug.supervisor.output import OutputReader, Redactor
from grug.supervisor.setup import Setup
from grug.supervisor.worker_server import WorkerServer


class Child:
    """Runs the worker's command once. After a successful `start`, it always emits `Running` and later `Exited`."""

    def __init__(self, setup: Setup, emit: Callable[[Message], None]) -> None:
        self._setup = setup
        self._emit = emit
        redactor = Redactor(setup.secrets)
        self._server = WorkerServer(setup, redactor, self._report)
        self._output = OutputReader(setup, redactor, self._report, lambda: self._server.worker_pid is not None)
        self._memory = MemorySampler(lambda: {self._tree.pid, *self._server.python_pids()}, emit)
        self._reaper: threading.Thread | None = None
        self._exited = False
        self._got_sigterm = False

    def start(self) -> None:
        setup = self._setup
        self._server.listen()
        try:
            self._tree = ProcessTree(setup.command, setup.env, scratch=setup.scratch, cpus=setup.record["cpus"])
        except BaseException:
            self._server.close()
            raise
        self._emit(Running(self._tree.pid, None))
        self._output.start(self._tree)
        self._server.start(self._tree.pid)
        self._memory.start()
        self._reaper = threading.Thread(target=self._reap, name="grug-child", daemon=True)
        self._reaper.start()

    def handle(self, message: Message) -> None:
        """Act on a message from the launcher."""
        match message:
            case ForWorker():
                self._server.send_to_worker(message)
            case SetDecay(decay):
                self._server.publish_decay(decay)
            case DumpStacks():
                self._dump_stacks()
            # A second SIGTERM could interrupt the save that the first one began.
            case Terminate() if self._reaper is not None and not (self._exited or self._got_sigterm):
                self._tree.terminate()

    def end(self) -> bool:
        """Kill whatever still runs, and wait for it. Returns whether the worker ever started."""
        if self._reaper is None:
            shutil.rmtree(self._setup.scratch, ignore_errors=True)
            return False
        self._tree.kill()
        self._reaper.join()
        return True

    def _report(self, message: Message) -> None:
        """Pass on to the launcher what the server or the output reader has learned."""
        match message:
            case StepDone() | StepSeen():
                self._memory.note_step()
            case Leaving():
                # A short run may end before the next periodic sample.
                self._memory.sample()
            case Running(pid):
                self._tree.follow(pid)
            case Preempted():
                self._got_sigterm = True
        self._emit(message)

    def _dump_stacks(self) -> None:
        worker_pid = self._server.worker_pid
        pids = [worker_pid] if worker_pid else self._server.python_pids()
        text, frozen = stacks.collect(pids, self._setup.scratch / "stacks")
        if text:
            self._output.add_to_log(f"[grug: the gang hung, and this rank was here]\n{text}")
        self._emit(Stacks(text, frozen))

    def _reap(self) -> None:
        # Whether the trainer was sent SIGTERM along with its wrapper is not known, so `_got_sigterm` stays as it is.
        returncode = self._tree.wait(on_orphaned=lambda: self._emit(Preempted("was sent SIGTERM")))
        self._exited = True
        self._memory.stop()
        killed_for_memory = self._memory.was_oom_killed(returncode)
        # Both wait for their readers, so that the worker's last messages and lines come before `Exited`.
        self._server.close()
        last_lines = self._output.close()
        self._emit(Exited(returncode, last_lines, killed_for_memory, self._server.uncaught))
