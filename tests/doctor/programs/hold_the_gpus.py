"""Reserves one GPU on each of two nodes, and keeps them after it exits. Takes the cluster's address and the head's."""

import sys

import ray
from ray.util.placement_group import placement_group

cluster, head = sys.argv[1:]
ray.init(cluster, log_to_driver=False, _node_ip_address=head)
group = placement_group([{"CPU": 2, "GPU": 1}] * 2, lifetime="detached")
assert group.wait(100)
