"""`grug plan` for 704 and 7,040 workers, beside `import jax`. Each is a whole process, start-up included."""

import sys
from functools import partial

from measure import GRUG, cost_of, interleaved, median_cost


def plan(nodes: int) -> list[str]:
    per_rank = ["env.SHARD={grug.rank}", "env.XLA_FLAGS=--xla_dump_to=/tmp/{grug.rank}"]
    cluster = [f"cluster.nodes={nodes}", "cluster.processes_per_node=4", "cluster.devices_per_process=1"]
    groups = ["workers.probe.ranks=0-3", "workers.probe.env.NCCL_DEBUG=INFO", "workers.canary.nodes=5"]
    groups += ["workers.canary.allocator.dirty_decay_ms=0", "workers.nic.hosts=rack2-*", "workers.nic.env.IFNAME=eth1"]
    run = ["run.dir=/shared/run", "trainer.data.paths=/shared/text", f"trainer.data.batch={nodes * 4}", "mesh.expert=8"]
    return [*GRUG, "plan", "tiny", "--json", *cluster, *per_rank, *groups, *run]


def main() -> None:
    commands = {"import jax": [sys.executable, "-c", "import jax"], "704": plan(176), "7,040": plan(1760)}
    runs = interleaved({name: partial(cost_of, command) for name, command in commands.items()}, repeats=21)
    costs = {name: median_cost(results) for name, results in runs.items()}
    for name, cost in costs.items():
        print(f"{name:12}{cost.seconds:6.2f} s {cost.peak_mib:6.0f} MiB")
    jax, small, large = costs.values()
    print(f"704 workers / import jax: {small.seconds / jax.seconds:.2f}x the time")
    print(
        f"7,040 / 704: {large.seconds / small.seconds:.1f}x the time, {large.peak_mib / small.peak_mib:.1f}x the memory"
    )


if __name__ == "__main__":
    main()
