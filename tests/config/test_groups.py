"""`workers`: what each group's workers are planned to run with."""

import json
from dataclasses import dataclass, field
from itertools import permutations

import pytest

import grug
from grug.cli.plan import render
from grug.config.live import with_live
from grug.config.resolved import Resolved
from grug.planning.diff import changes
from grug.soak.policies import choose_policies
from grug.worker.config import worker_config

GANG = "cluster: {nodes: 3, processes_per_node: 2, address: auto}\nrun: {command: [train]}\n"


@pytest.fixture
def load(write):
    return lambda text, *overrides, shell=None: grug.load(write(GANG + text), overrides, shell=shell or {})


def each(resolved, name):
    return [worker.env.get(name) for worker in grug.plan(resolved).workers]


def decays(resolved):
    return [worker.allocator.dirty_decay_ms for worker in grug.plan(resolved).workers]


def resumed(resolved, *overrides):
    return grug.load(Resolved.from_json(json.loads(json.dumps(resolved.to_json()))), overrides, shell={})


@pytest.mark.parametrize(
    ("selector", "ranks"),
    [
        ("ranks: 0", [0]),
        ("ranks: 1-3", [1, 2, 3]),
        ("ranks: '0, 4-99'", [0, 4, 5]),
        ("ranks: [5, 1-2]", [1, 2, 5]),
        ("nodes: 1", [2, 3]),
        ("nodes: 1-2, ranks: [0, 2, 4]", [2, 4]),
        ("hosts: gpu-*", []),
    ],
)
def test_a_group_reaches_the_workers_that_it_selects(load, selector, ranks):
    resolved = load(f"workers: {{a: {{{selector}, env: {{A: 'r{{grug.rank}}'}}}}}}")
    assert each(resolved, "A") == [f"r{rank}" if rank in ranks else None for rank in range(6)]
    assert [worker["rank"] for worker in grug.plan(resolved).to_json()["workers"] if worker["groups"] == ["a"]] == ranks
    assert resolved.warnings == ()


def test_a_group_beats_its_own_layer_and_a_stronger_layer_beats_both(load, write):
    text = "workers: {a: {ranks: 0, env: {NCCL_DEBUG: group}}}\nenv: {NCCL_DEBUG: file}"
    assert each(load(text), "NCCL_DEBUG")[:2] == ["group", "file"]
    assert each(load(text, shell={"NCCL_DEBUG": "shell"}), "NCCL_DEBUG")[:2] == ["shell", "shell"]
    assert each(load(text, "env.NCCL_DEBUG=typed"), "NCCL_DEBUG")[:2] == ["typed", "typed"]
    write(text, "base.yaml")
    assert each(load("extends: base.yaml\nenv: {NCCL_DEBUG: later}"), "NCCL_DEBUG")[:2] == ["later", "later"]
    for words in permutations(["env.NCCL_DEBUG=typed", "workers.a.env.NCCL_DEBUG=own"]):
        resolved = load(text, *words, shell={"NCCL_DEBUG": "shell"})
        assert each(resolved, "NCCL_DEBUG")[:2] == each(resumed(resolved), "NCCL_DEBUG")[:2] == ["own", "typed"]
        assert each(resumed(resolved, "env.NCCL_DEBUG=resumed"), "NCCL_DEBUG")[:2] == ["resumed", "resumed"]


def test_flags_merge_by_key_and_a_plans_config_gives_the_same_plan(load, write):
    text = """
env: {XLA_FLAGS: --xla_dump_to=all --xla_dump_hlo_as_text, B: 1}
workers:
  a:
    ranks: 0
    env: {XLA_FLAGS: --xla_dump_to=a --xla_dump_hlo_pass_re=x, B: null, MALLOC_CONF: "narenas:5,thp:never"}
    allocator: {dirty_decay_ms: 0, reuse_large: false, path: /a.so}
"""
    resolved = load(text, "env.XLA_FLAGS=--xla_dump_hlo_pass_re=y", "allocator.path=/all.so")
    first, second = grug.plan(resolved).workers[:2]
    assert first.env["XLA_FLAGS"] == "--xla_dump_to=a --xla_dump_hlo_as_text --xla_dump_hlo_pass_re=y"
    assert second.env["XLA_FLAGS"] == "--xla_dump_to=all --xla_dump_hlo_as_text --xla_dump_hlo_pass_re=y"
    assert first.allocator == grug.AllocatorConfig(path="/all.so", dirty_decay_ms=0, arenas=5, reuse_large=False)
    assert second.allocator == grug.AllocatorConfig(path="/all.so")
    assert (first.env.get("B"), second.env["B"]) == (None, "1")

    saved = write(json.dumps(grug.plan(resolved).to_json()["config"]), "plan.json")
    for again in (grug.load(saved, shell={}), resumed(resolved)):
        assert changes(resolved, again) == []
        assert [each.allocator for each in grug.plan(again).workers[:2]] == [first.allocator, second.allocator]
        assert each(again, "XLA_FLAGS") == each(resolved, "XLA_FLAGS") and each(again, "B") == each(resolved, "B")


def test_a_group_may_have_another_kind_of_allocator(load):
    workers = grug.plan(load("workers: {a: {ranks: 0, allocator: {kind: system}}}")).workers
    assert [(each.allocator.kind, "MALLOC_CONF" in each.env) for each in workers[:2]] == [
        ("system", False),
        ("jemalloc", True),
    ]
    text = "allocator: {kind: system}\nworkers: {a: {ranks: 0, allocator: {kind: jemalloc, arenas: 3}}}"
    assert [value and "narenas:3" in value for value in each(load(text), "MALLOC_CONF")[:2]] == [True, None]
    assert each(load(text, "allocator.kind=system"), "MALLOC_CONF")[0] is None


CANARY = "workers: {a: {nodes: 0, allocator: {dirty_decay_ms: 0}}}"


def test_an_override_moves_empties_or_removes_a_group(load):
    assert decays(load(CANARY, "workers.a.nodes=2")) == [10000] * 4 + [0, 0]
    for words in (
        ["workers.a.allocator.dirty_decay_ms=null"],
        ["workers.a=null"],
        ["workers.a=null", "workers.a.ranks=0"],
    ):
        assert decays(load(CANARY, *words)) == decays(resumed(load(CANARY), *words)) == [10000] * 6
    assert load(CANARY, "workers.a=null").config.workers == {}


def test_grug_set_beats_a_group_but_not_a_later_launchs_override(load):
    live = {"allocator.dirty_decay_ms": "7"}
    assert decays(with_live(load(CANARY), live)) == decays(with_live(load(CANARY), live, is_inherited=True)) == [7] * 6
    typed = load(CANARY, "workers.a.allocator.dirty_decay_ms=1")
    assert decays(with_live(typed, live)) == [7] * 6
    assert decays(with_live(typed, live, is_inherited=True)) == [1, 1, 7, 7, 7, 7]


def test_a_soak_puts_every_worker_under_each_policy(load):
    resolved = load(CANARY)
    policies = {policy.name: policy.overrides for policy in choose_policies(resolved, [], None)}
    assert decays(grug.load(resolved, policies["default"])) == [10000] * 6
    assert policies["as-configured"] == ()


def test_the_forecast_is_for_the_group_that_keeps_most(load):
    def kept(text):
        return grug.plan(load(f"memory: {{checkpoint: 6GiB}}\n{text}")).host_memory.per_process["kept_by_allocator"]

    assert kept("workers: {a: {nodes: 0, allocator: {dirty_decay_ms: -1}}}") == 2**30 > kept("") == kept(CANARY)


@pytest.mark.parametrize(
    ("one", "other", "key"),
    [
        ("env: {A: 1}", "env: {A: 2}", "env.A"),
        ("env: {A: 1}", "env: {A: null}", "env.A"),
        ("env: {XLA_FLAGS: --xla_dump_to=a}", "env: {XLA_FLAGS: --xla_dump_to=b}", "env.XLA_FLAGS --xla_dump_to"),
        ("env: {XLA_FLAGS: null}", "env: {XLA_FLAGS: --xla_dump_to=b}", "env.XLA_FLAGS"),
        ("allocator: {arenas: 1}", "env: {MALLOC_CONF: 'narenas:3'}", "allocator.arenas"),
        ("allocator: {kind: system}", "allocator: {kind: jemalloc}", "allocator.kind"),
        ("env: {A: 1}", "env: {A: 1}", None),
        ("env: {XLA_FLAGS: --xla_dump_to=a}", "env: {XLA_FLAGS: --xla_dump_hlo_as_text}", None),
    ],
)
def test_two_groups_may_not_disagree_about_a_worker(load, one, other, key):
    text = f"workers:\n  a: {{ranks: 1-2, {one}}}\n  b: {{nodes: 1, {other}}}"
    assert load(text, "workers.b.nodes=2").warnings == ()
    if key is None:
        assert grug.plan(load(text)).workers[2].seat.groups == ("a", "b")
        return
    with pytest.raises(grug.ConfigError) as caught:
        load(text)
    assert str(caught.value).startswith(
        f"my.yaml:5: workers.b and workers.a (my.yaml:4) both select rank 2, and disagree about {key}. "
    )


def test_a_stronger_layer_settles_a_disagreement(load):
    text = "workers: {a: {ranks: 0, env: {A: 1}}, b: {ranks: 0-1, env: {A: 2}}}"
    assert each(load(text, "env.A=3"), "A")[:3] == ["3", "3", "3"]
    assert each(resumed(load(text, "workers.a.env.A=4")), "A")[:3] == ["4", "2", None]
    assert each(resumed(load(text, "workers.a.env.A=4"), "workers.b.env.A=5"), "A")[:3] == ["5", "5", None]


def test_groups_by_host_are_judged_as_far_as_a_plan_can(load):
    def groups(one, other):
        return f"workers: {{a: {{{one}, env: {{A: 1}}}}, b: {{{other}, env: {{A: 2}}}}}}"

    assert load(groups("hosts: east-*", "hosts: west-*")).warnings == ()
    assert "the run ends there" in load(groups("hosts: east-*", "ranks: 0")).warnings[0]
    with pytest.raises(grug.ConfigError, match="both select rank 0 on east-7"):
        load(groups("hosts: east-*", "hosts: [west-1, east-7]"))


@pytest.mark.parametrize(
    ("group", "message"),
    [
        ("{ranks: 6}", "my.yaml:3: workers.a selects no worker: the run has ranks 0-5 on nodes 0-2."),
        ("{ranks: 0, nodes: 1}", "and a worker must match both"),
        ("{ranks: 0, env: {XLA_FLAGS: --xla_cpu_enable_fast_math}}", "must be the same on all ranks"),
    ],
)
def test_a_group_that_will_not_do_what_it_says_is_a_warning(load, group, message):
    (warning,) = load(f"workers: {{a: {group}}}").warnings
    assert message in warning


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        ("{a: {env: {A: 1}}}", "workers.a does not say which workers"),
        ("{a: {rank: 0}}", "Did you mean workers.a.ranks?"),
        ("{a: {ranks: 3-1}}", "workers.a.ranks has 3-1, which goes down. Write 1-3."),
        ("{a: {ranks: -1}}", "not a number or a range"),
        ("{a: {nodes: gpu-7}}", "workers.a.nodes has 'gpu-7'"),
        ("{a: {hosts: 'gpu[01-04]'}}", "a host list as Slurm writes it"),
        ("{a: {hosts: '^gpu.+$'}}", "not a host name or a pattern"),
        ("{a b: {ranks: 0}}", "workers has the name 'a b'"),
        ("{a: {ranks: 0, env: {A: }}}", "workers.a.env.A has no value"),
        ("{a: {ranks: 0, env: {GRUG_RANK: 1}}}", "workers.a.env.GRUG_RANK is set by grug"),
        ("{a: {ranks: 0, env: {A: '{grug.rnak}'}}}", "workers.a.env.A has the unknown placeholder"),
        ("{a: {ranks: 0, env: {MALLOC_CONF: 'narena:1'}}}", "unknown jemalloc option narena"),
        ("{a: {ranks: 0, env: {MALLOC_CONF: 'narenas:1'}, allocator: {arenas: 2}}}", "give it once"),
        ("{a: {ranks: 0, env: {HF_TOKEN: hush}}}", "workers.a.env.HF_TOKEN is a secret"),
        ("4", "workers holds keys"),
    ],
)
def test_a_malformed_group_is_refused_with_its_place(write, refusal, groups, message):
    (line,) = refusal(write(f"{GANG}workers: {groups}")).splitlines()
    assert line.startswith("my.yaml:3: ") and message in line and "hush" not in line


def test_a_plan_shows_each_group_once_with_its_origins(load):
    text = "env: {A: 1}\nworkers:\n  probe: {ranks: 0-3, env: {A: 2, B: 2}}\n  nic: {hosts: gpu-*, env: {C: 3}}"
    lines = [" ".join(line.split()) for line in render(grug.plan(load(text, "env.B=4"))).splitlines()]
    start = lines.index("Group probe: 4 workers, ranks 0-3 (my.yaml:5)")
    assert lines[start + 1 : start + 6] == [
        "A 2 my.yaml:5 (over 1, my.yaml:3)",
        "B 4 command line (over 2, my.yaml:5)",
        "",
        "Group nic: the workers that are placed on gpu-* (my.yaml:6)",
        "C 3 my.yaml:6",
    ]
    assert "A 1 my.yaml:3" in lines[:start] and not any("workers." in line for line in lines)


def test_a_recipe_gives_groups_as_objects():
    canary = grug.WorkerGroupConfig(ranks=[0], allocator=grug.GroupAllocatorConfig(dirty_decay_ms=0))
    config = grug.LaunchConfig(cluster=grug.ClusterConfig(processes_per_node=2), workers={"canary": canary})
    resolved = grug.load(config, shell={})
    assert (decays(resolved), resolved.config.workers) == ([0, 10000], {"canary": canary})


@dataclass(frozen=True)
class Loaders:
    count: int = 4


@dataclass(frozen=True)
class WithCount(grug.LaunchConfig):
    workers: int = 4


@dataclass(frozen=True)
class WithSection(grug.LaunchConfig):
    workers: Loaders = field(default_factory=Loaders)


@pytest.mark.parametrize(("config", "data"), [(WithCount(), 4), (WithSection(), {"count": 4})])
def test_a_users_own_setting_of_that_name_stays_theirs(refusal, config, data):
    resolved = grug.load(config, shell={})
    stored = resumed(resolved).to_json()
    assert stored["config"]["workers"] == grug.plan(resolved).to_json()["config"]["workers"] == data
    assert render(grug.plan(resolved)) and worker_config(stored).workers == config.workers
    assert worker_config(stored | {"schema": {"module": "gone", "qualname": "Gone"}}).workers == data
    assert "a `workers` of its own" in refusal(Resolved.from_json(stored), ["workers.a.ranks=0"])
