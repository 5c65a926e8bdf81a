"""Drives the `grug` command as a user would."""

import contextlib
import json
import os
import re
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil

from grug.report.status import LIVE_STATES, read_status
from grug.report.summary import read_report
from grug.rundir.directory import RunDirectory

ROOT = Path(__file__).parents[2]
PATIENCE = 150
LOCAL = "cluster.backend=local"
ALONE = [LOCAL, "cluster.processes_per_node=1", "mesh.expert=2"]
SMALL_MODEL = [
    "trainer.model.layers=1",
    "trainer.model.hidden=32",
    "trainer.model.expert_hidden=32",
    "trainer.data.batch=8",
    "trainer.data.sequence=16",
    "env.XLA_FLAGS=--xla_backend_optimization_level=0",
]


def program(path, *args):
    """The words that make a Python file the workers' command. Programs live in `programs/` beside their tests."""
    return ["--", sys.executable, str(path), *map(str, args)]


def loop(*scenario):
    """The words that make support/loop.py the workers' command: `loop()`, or `loop(file, class_name, *args)`."""
    return ["--", sys.executable, "-P", str(Path(__file__).with_name("run_loop.py")), *map(str, scenario)]


def eventually(condition, what="the condition"):
    """Wait for something that offers no event to wait on, and return its value."""
    deadline = time.monotonic() + PATIENCE
    while True:
        began = time.thread_time()
        if value := condition():
            return value
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        # Looking must not take the cores from what is waited for.
        time.sleep(min(max(0.05, 20 * (time.thread_time() - began)), 0.5))


class Command:
    """A running `grug`, with its stdout and stderr together in `text`."""

    def __init__(self, argv, cwd, env):
        self.process = subprocess.Popen(
            argv, cwd=cwd, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, start_new_session=True
        )
        self.text = ""
        self._ended = False
        self._changed = threading.Condition()
        threading.Thread(target=self._read, daemon=True).start()

    def _read(self):
        with self.process.stdout as stream:
            for line in stream:
                with self._changed:
                    self.text += line.decode(errors="replace")
                    self._changed.notify_all()
        with self._changed:
            self._ended = True
            self._changed.notify_all()

    def expect(self, pattern, times=1):
        """Wait until `pattern` has been printed that often, and return its matches."""
        with self._changed:
            self._changed.wait_for(lambda: self._ended or len(re.findall(pattern, self.text)) >= times, PATIENCE)
            found = re.findall(pattern, self.text)
        assert len(found) >= times, f"{pattern!r} is not {times} times in:\n{self.text}"
        return found

    def finish(self, code=0):
        with self._changed:
            assert self._changed.wait_for(lambda: self._ended, PATIENCE), f"still running:\n{self.text}"
        assert self.process.wait(PATIENCE) == code, f"exit {self.process.returncode}, not {code}:\n{self.text}"
        assert not re.search(r"^Traceback", self.text, re.MULTILINE), self.text
        return self.text


class Harness:
    def __init__(self, folder):
        self.folder = Path(folder)
        self.run_dir = str(self.folder / "run")
        self.program = [sys.executable, "-P", "-m", "grug"]
        shell = re.compile("XLA_|JAX_|NCCL_|MALLOC_|LD_PRELOAD|RAY_")
        self.env = {name: value for name, value in os.environ.items() if not shell.match(name)}
        self.env["XDG_CACHE_HOME"] = str(self.folder / "cache")
        self._commands = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for command in self._commands:
            command.process.kill()
            command.process.wait()
        try:
            eventually(lambda: not self.survivors(), "every process to end")
        finally:
            for process in self.survivors():
                process.kill()

    def start(self, *words, env=None):
        self._commands.append(Command([*self.program, *map(str, words)], self.folder, self.env | (env or {})))
        return self._commands[-1]

    def __call__(self, *words, code=0, env=None):
        return self.start(*words, env=env).finish(code)

    def launch(self, *words, env=None):
        return self.start("run", "tiny", f"run.dir={self.run_dir}", *words, env=env)

    def run(self, *words, code=0, env=None):
        return self.launch(*words, env=env).finish(code)

    def json(self, *words):
        return json.loads(self(*words, "--json"))

    def status(self):
        return read_status(RunDirectory.existing(self.run_dir))

    def report(self):
        return read_report(RunDirectory.existing(self.run_dir))

    def saved_steps(self):
        return [checkpoint["step"] for checkpoint in self.status()["checkpoints"]]

    def losses(self):
        return [(step["step"], step["loss"]) for step in self.report()["steps"]]

    def survivors(self):
        """Whatever runs in this folder, as all that a run starts does."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if Path(process.cwd()).is_relative_to(self.folder) and process.pid != os.getpid():
                    found.append(process)
        return found

    def use(self, cluster, machine=None):
        """From here on, commands run on a machine of the cluster's network: by default one outside the cluster."""
        self.program = [*(cluster.on(machine) if machine else cluster.client), sys.executable, "-P", "-m", "grug"]
        self.env |= cluster.client_env

    def ended(self):
        """Wait for a run that no command of this harness follows, and return its status."""
        return eventually(lambda: (now := self.status())["state"] not in LIVE_STATES and now, "the run to end")
