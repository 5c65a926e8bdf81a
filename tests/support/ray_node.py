"""A script that is one node of a test cluster: what `ray start --block` does, less what no test needs.

It imports Ray and then waits to be told to start, so that every node imports while the head starts.
"""

import socket
import sys
import time
from unittest import mock

from ray._private import ray_constants, services, utils
from ray._private.node import Node
from ray._private.parameter import RayParams
from ray.core.generated.autoscaler_pb2 import DrainNodeReason

from grug.process.channel import Channel

SYSTEM_CONFIG = {
    "prestart_worker_first_driver": False,
    "enable_worker_prestart": False,
    "enable_metrics_collection": False,
    # A dead node refuses each check at once, and a busy one has the whole timeout to answer.
    "health_check_initial_delay_ms": 0,
    "health_check_period_ms": 300,
    "health_check_timeout_ms": 10_000,
    "health_check_failure_threshold": 3,
}
start_process = services.start_ray_process


def start(parameters, head, jobs):
    def start_without_extras(command, kind, *arguments, **keywords):
        if kind == "dashboard":
            command = [*command, "--modules-to-load=JobHead"]
        return start_process(command, kind, *arguments, **keywords)

    services.start_ray_process = start_without_extras
    parameters = RayParams(
        **parameters,
        object_store_memory=80 * 2**20,
        include_log_monitor=False,
        no_monitor=True,
        dashboard_port=0,
        dashboard_agent_listen_port=0,
        _system_config=SYSTEM_CONFIG if head else None,
    )
    # Only the agent that starts jobs needs more than Ray's minimal one.
    missing = None if head and jobs else ImportError()
    with (
        mock.patch.object(Node, "start_api_server"),
        mock.patch.object(utils, "get_dashboard_dependency_error", return_value=missing),
    ):
        return Node(parameters, head=head, shutdown_at_exit=False, spawn_reaper=False)


def main():
    test = Channel(socket.socket(fileno=int(sys.argv[1])))
    requests = iter(test)
    request = next(requests)
    node = start(**request)
    # Without this file a job joins whichever cluster on the machine Ray finds first.
    utils.write_ray_address(node.gcs_address, node.get_temp_dir_path())
    test.send({"id": node.node_id, "gcs": node.gcs_address})
    if request["head"] and request["jobs"]:
        # The dashboard's module for nodes, which is not loaded, tells the Jobs API this.
        key, namespace = ray_constants.KV_HEAD_NODE_ID_KEY, ray_constants.KV_NAMESPACE_JOB
        node.get_gcs_client().internal_kv_put(key, node.node_id.encode(), True, namespace)
        node.start_api_server(include_dashboard=True, raise_on_failure=True)
        test.send(f"http://{node.webui_url}")
    for node_id, seconds in requests:
        deadline = int((time.time() + seconds) * 1000)
        reason = DrainNodeReason.DRAIN_NODE_REASON_PREEMPTION
        test.send(node.get_gcs_client().drain_node(node_id, reason, "preempted by a test", deadline))


if __name__ == "__main__":
    main()
