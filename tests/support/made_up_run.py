"""Writes a run directory attempt by attempt, with the records of a real launcher and the metrics that a test gives."""

import grug
from grug.config.live import with_live
from grug.planning.diff import changes
from grug.planning.plan import materialize
from grug.protocol import RankInfo
from grug.rundir.directory import RunDirectory, encode
from grug.rundir.forks import Fork, all_skipped, write_parent
from grug.storage import open_store

COMMIT = "a" * 40


def falling_loss(step):
    return {"loss": 2 + 9 / step**0.4 + (step * 7919 % 101) / 2000}


class MadeUpRun:
    def __init__(self, path, *, parent=None, at=0):
        self.directory = RunDirectory(open_store(str(path)))
        self.url, self.name = self.directory.url, self.directory.url.rpartition("/")[2]
        self.id, self.step, self.now = self.directory.establish(self.name), at, parent.now + 1 if parent else 1.8e9
        self._own = [f"run.name={self.name}", f"run.dir={self.url}", "run.steps=10000000"]
        self._launches = self._attempts = 0
        if parent:
            write_parent(self.directory, Fork(parent.url, parent.id, at, f"checkpoints/step-{at}", self.now))
            self._own += [f"run.init_from={parent.url}", f"run.init_step={at}"]

    def launch(self, *overrides, preset="tiny", commit=COMMIT, dirty=False):
        self._launches += 1
        self.now += 100
        self.resolved = grug.load(preset, [*self._own, *overrides], shell={})
        origin = {"started": self.now, "cwd": "/srv/code", "git": {"commit": commit, "dirty": dirty}}
        self.directory.write_launch(self._launches, {"resolved": self.resolved.to_json(), **origin})
        return self

    def train(self, last, metrics=falling_loss, *, first=None, seconds=lambda step: 1.0, sets=None, **nodes):
        """One attempt, whose first step takes a minute to compile. `sets` has a `grug set` for each of some steps."""
        self._attempts += 1
        self.now += 10
        record = {"run": self.id, "launch": self._launches, "started": self.now}
        self.directory.store.create(f"attempts/{self._attempts:04d}/attempt.json", encode(record))
        mib = nodes.pop("mib", lambda step, rank: 1000)
        self.directory.write_environments(self._attempts, workers := self._workers(**nodes))
        first, skipped, line = first or self.step + 1, all_skipped(self.directory), self.directory.lines().current
        events = [{"event": "began", "time": self.now, "resumed_from": first - 1 or None, "line": line}]
        for step in (step for step in range(first, last + 1) if step not in skipped):
            took = 60.0 if step == first else seconds(step)
            self.now += took
            fields = {"step": step, "seconds": took, "gap_seconds": 0.0, "metrics": metrics(step)}
            events.append({"event": "step", "time": self.now, **fields})
            if step == first or step % max(5, (step - first) // 300) == 0:
                used = [mib(step, rank) for rank in range(len(workers))]
                events.append({"event": "memory", "time": self.now, "mib": used, "page_faults": step})
            if step in (sets or {}):
                events.append({"event": "set", "time": self.now, "step": step, "changes": self._set(sets[step])})
        self.directory.write_events(self._attempts, 1, events)
        self.step = last
        status = {"state": "finished", "name": self.name, "step": last, "skipped_steps": sorted(skipped)}
        self.directory.write_status(status | {"launch": self._launches})
        return self

    def _set(self, overrides):
        before, self.resolved = self.resolved, with_live(self.resolved, overrides)
        found = [vars(change) for change in changes(before, self.resolved)]
        self.directory.write_change({"launch": self._launches, "changes": found, "resolved": self.resolved.to_json()})
        return found

    def _workers(self, node_env=lambda node: {}, hosts="node", world_size=None, jemalloc="5.3.0"):
        cluster, workers = self.resolved.config.cluster, []
        world_size, coordinator = world_size or cluster.world_size, f"{hosts}0:{20000 + int(self.id, 16) % 9999}"
        for rank in range(world_size):
            node, local = divmod(rank, cluster.ranks_per_node)
            plan = materialize(self.resolved, RankInfo(rank, world_size, local, node, coordinator), node_env(node))
            policy = {name: value for name, value in vars(plan.allocator).items() if name != "path"}
            probed = policy | {"version": jemalloc, "library": "/usr/lib/libjemalloc.so.2"}
            workers.append(plan.to_json() | {"allocator": probed, "cpus": None, "host": f"{hosts}{node}"})
        return workers
