"""Groups of workers in real processes."""

import os
import signal

import psutil
from support.harness import LOCAL, eventually, loop

GANG = [LOCAL, "cluster.processes_per_node=3", "cluster.devices_per_process=1", "mesh.expert=1"]
GROUPS = """
env: {NCCL_DEBUG: WARN}
extends: tiny
workers:
  canary: {ranks: 1, env: {NCCL_DEBUG: INFO}, allocator: {dirty_decay_ms: 0, reuse_large: false}}
  glibc: {ranks: 2, hosts: "*", allocator: {kind: system}}
"""


def proven(cli):
    """Each worker's allocator, once all have read theirs back and made a step."""

    def read():
        workers = cli.status()["workers"]
        return (
            workers
            and all(each["allocator"] and each["step"] > 1 and each["rss_bytes"] for each in workers)
            and workers
        )

    return [(each["allocator"]["kind"], each["allocator"].get("dirty_decay_ms")) for each in eventually(read)]


def test_each_worker_proves_its_own_allocator_and_the_report_compares_the_groups(cli):
    (cli.folder / "groups.yaml").write_text(GROUPS)
    words = ["groups.yaml", *GANG, f"run.dir={cli.run_dir}", "run.steps=1e6", "checkpoint.every_steps=null"]
    run = cli.start("run", *words, *loop())
    run.expect(r"read back inside rank 1: jemalloc .* dirty_decay_ms=0 ")
    assert proven(cli) == [("jemalloc", 10000), ("jemalloc", 0), ("system", None)]
    processes = [psutil.Process(worker["pid"]) for worker in cli.status()["workers"]]
    assert [process.environ()["NCCL_DEBUG"] for process in processes] == ["WARN", "INFO", "WARN"]
    has_jemalloc = [any("jemalloc" in each.path for each in process.memory_maps()) for process in processes]
    assert has_jemalloc == [True, True, False]

    assert "read back inside ranks 0-1" in cli("set", cli.run_dir, "allocator.dirty_decay_ms=500")
    os.kill(processes[1].pid, signal.SIGKILL)
    run.expect(r"read back inside rank 1: jemalloc .* dirty_decay_ms=500 .*reuse_large=false")
    eventually(lambda: cli.status()["attempts"] == 2)
    assert proven(cli) == [("jemalloc", 500), ("jemalloc", 500), ("system", None)]
    cli("stop", cli.run_dir)
    run.finish(75)

    report = cli.report()
    assert [(row["name"], row["ranks"]) for row in report["groups"]] == [("canary", [1]), ("glibc", [2]), (None, [0])]
    for key in ("own_step_seconds", "training_page_faults", "peak_rss_bytes"):
        assert [row[key] for row in report["groups"]] == [report["workers"][rank][key] for rank in (1, 2, 0)]
    assert "(the others)" in cli("report", cli.run_dir)
    cli("report", cli.run_dir, "--html", "report.html")
    assert "Groups of workers" in (cli.folder / "report.html").read_text()


def test_the_doctor_checks_each_groups_allocator(cli):
    words = [*GANG, f"run.dir={cli.run_dir}", "workers.a.ranks=2", "workers.a.allocator.path=/absent.so"]
    assert "workers.a: allocator.path=/absent.so does not exist" in cli("doctor", "tiny", *words, code=3)
