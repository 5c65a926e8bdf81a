"""Which groups of workers each rank is in, from attempt to attempt."""

import math
from dataclasses import replace

import pytest
from simulator.scenario import Fault, Scenario, from_seed
from simulator.simulation import simulate
from support.controller import Driver

from grug import CheckpointConfig, RecoveryConfig, WorkerGroupConfig, protocol
from grug.controller import effects

GROUPS = {
    "first": WorkerGroupConfig(ranks=0),
    "third": WorkerGroupConfig(nodes=2),
    "odd": WorkerGroupConfig(hosts="NODE-*[13579]"),
}
BASE = Scenario(
    nodes=3,
    steps=20,
    workers=GROUPS,
    repair_seconds=math.inf,
    checkpoint=CheckpointConfig(every_steps=None),
    recovery=RecoveryConfig(standby=True, snapshot_every_steps=2),
)


def assert_each_worker_has_its_groups(run):
    for gang in run.cluster.gangs.values():
        for rank, process in gang.items():
            node, number = rank // run.scenario.ranks_per_node, int(process.supervisor.node.host[5:])
            expected = {"first": rank == 0, "third": node == 2, "odd": number % 2 == 1}
            assert process.groups == tuple(name for name in expected if expected[name])


def test_a_spare_takes_over_a_places_groups_and_brings_its_hosts():
    run = simulate(replace(BASE, spare_nodes=1, faults=(Fault("lose_node", "step 9", rank=0),)))
    first, second = run.cluster.gangs.values()
    assert (first[0].groups, second[0].groups) == (("first",), ("first", "odd"))
    assert_each_worker_has_its_groups(run)


def test_a_spares_standby_is_used_for_a_place_that_has_no_group():
    run = simulate(replace(BASE, spare_nodes=1, faults=(Fault("lose_node", "step 9", rank=1),)))
    assert all(process.was_standby for process in run.cluster.gangs[2].values())


def test_a_group_that_a_smaller_gang_lacks_is_a_warning_once():
    faults = (Fault("lose_node", "step 6", rank=0), Fault("kill", "step 14", rank=0))
    run = simulate(replace(BASE, free_nodes=0, min_nodes=2, faults=faults))
    assert [len(gang) for gang in run.cluster.gangs.values()] == [3, 2, 2]
    assert sum("workers.third selects no worker: this attempt has 2 ranks" in text for text in run.said) == 1
    assert_each_worker_has_its_groups(run)


def test_groups_hold_through_any_faults():
    for seed in range(40):
        assert_each_worker_has_its_groups(simulate(replace(from_seed(seed), workers=GROUPS)))


def driver(*overrides):
    return Driver(command=("train",), overrides=overrides)


def test_a_host_pattern_that_matches_nobody_is_a_warning_with_the_hosts():
    warnings = [each.text for each in driver("workers.a.hosts=gpu-*").effects if isinstance(each, effects.Warn)]
    assert warnings == ["workers.a selects no worker: this attempt has 2 ranks, on node-0, node-1."]


@pytest.mark.parametrize(("host", "starts"), [("node-0", True), ("node-1", False)])
def test_no_worker_starts_where_two_groups_disagree_about_one(host, starts):
    run = driver("workers.a.ranks=1", "workers.a.env.A=1", f"workers.b.hosts={host}", "workers.b.env.A=2")
    assert bool(run.sent(protocol.Prepare)) == starts
    if not starts:
        cause = run.state.attempt.cause
        assert cause.kind == "config" and "both select rank 1 on node-1, and disagree about env.A" in cause.message
