import json

from grug.config.loading import load
from grug.config.schema import LaunchConfig
from grug.planning.plan import RankInfo, materialize, plan

RANK_INFO = RankInfo(rank=3, world_size=4, local_rank=1, node_rank=1, coordinator="10.0.0.1:1234")
POLICY = "background_thread:true,dirty_decay_ms:10000,muzzy_decay_ms:0,narenas:2"


def worker(*overrides, source="tiny", shell=None, node=None, command=None):
    return materialize(load(source, overrides, shell=shell or {}, command=command), RANK_INFO, node or {})


def test_each_layer_beats_the_ones_before_it():
    name = "JAX_CPU_COLLECTIVES_IMPLEMENTATION"
    config = LaunchConfig(env={name: "4"})
    planned = worker(f"env.{name}=6", source=config, shell={name: "5"}, node={name: "3"})
    (part,) = planned.parts[name]
    assert (planned.env[name], part.origin) == ("6", "command line")
    assert part.overrode == (("5", "shell"), ("4", "config object"), ("3", "node"), ("gloo", "cpu profile"))


def test_one_option_of_malloc_conf_changes_and_the_rest_stay():
    assert worker().env["MALLOC_CONF"] == POLICY
    assert worker(shell={"MALLOC_CONF": "dirty_decay_ms:0"}).env["MALLOC_CONF"] == POLICY.replace("10000", "0")


def test_a_node_beats_the_default_policy_but_not_the_users():
    planned = worker("allocator.arenas=4", node={"MALLOC_CONF": "narenas:8,dirty_decay_ms:5,misspelt:1"})
    assert (planned.allocator.arenas, planned.allocator.dirty_decay_ms) == (4, 5)
    assert planned.env["MALLOC_CONF"].endswith("narenas:4,misspelt:1")


def test_the_system_allocator_gets_no_policy():
    assert "MALLOC_CONF" not in worker("allocator.kind=system").env


def test_null_removes_a_nodes_variable_but_not_the_allocator_policy():
    node = {"A": "1", "XLA_FLAGS": "--xla_a", "MALLOC_CONF": "narenas:8,tcache:false"}
    env = worker("env.A=null", "env.XLA_FLAGS=null", "env.MALLOC_CONF=null", node=node).env
    assert not {"A", "XLA_FLAGS"} & set(env)
    assert env["MALLOC_CONF"] == POLICY


def test_placeholders_are_replaced_in_config_values_alone():
    text = "{grug.rank} {grug.coordinator_port} {grug.config.mesh.data} {grug.run_name} {rank} $HOME"
    planned = worker(
        "run.name={grug.rank}",
        f"env.A={text}",
        command=["echo", text],
        shell={"NCCL_A": text},
        node={"TPU_A": text, "GRUG_RANK": "9"},
    )
    assert planned.env["A"] == planned.command[1] == "3 1234 1 {grug.rank} {rank} $HOME"
    assert planned.env["NCCL_A"] == planned.env["TPU_A"] == text
    assert (planned.env["GRUG_RANK"], planned.env["GRUG_COORDINATOR_HOST"]) == ("3", "10.0.0.1")


def test_secrets_and_a_nodes_other_variables_reach_the_worker_and_no_record():
    node = {"HF_TOKEN": "hidden1", "NCCL_AUTH_TOKEN": "hidden2", "OTHER": "hidden3"}
    planned = worker("env.WANDB_API_KEY=hidden4", node=node)
    assert planned.env.items() >= (node | {"WANDB_API_KEY": "hidden4"}).items()
    assert "hidden" not in json.dumps(planned.to_json()) + repr(planned) + repr(planned.parts)


def test_a_plan_places_every_worker_and_leaves_the_coordinator_open():
    resolved = load("tiny", ["cluster.nodes=3", "env.AT={grug.rank}@{grug.coordinator}"], command=["true"], shell={})
    workers = plan(resolved).workers
    assert [(w.seat.node_rank, w.seat.local_rank) for w in workers] == [(n, p) for n in range(3) for p in range(2)]
    assert [w.env["AT"] for w in workers] == [f"{rank}@{{grug.coordinator}}" for rank in range(6)]
    assert plan(resolved).to_json()["model"] is None


def test_a_plans_config_loads_back_to_the_same_plan(tmp_path):
    shell = {"MALLOC_CONF": "narenas:1,tcache:false", "XLA_FLAGS": "--xla_a", "HF_TOKEN": "abc"}
    first = plan(load("tiny", ["env.A=null", "env.B=010", "env_from_shell=HF_TOKEN"], shell=shell))
    (tmp_path / "plan.json").write_text(json.dumps(first.to_json()["config"]))
    second = plan(load(tmp_path / "plan.json", shell={"HF_TOKEN": "abc"}))
    assert second.resolved.config == first.resolved.config
    assert [w.env for w in second.workers] == [w.env for w in first.workers]
