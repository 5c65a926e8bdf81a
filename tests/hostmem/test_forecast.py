import json
from pathlib import Path

import pytest
from support.cluster import refusing_address
from support.harness import ALONE, LOCAL, SMALL_MODEL

import grug

GiB = 2**30
OWN_TRAINER = ["cluster.accelerator=gb200", "cluster.nodes=176", "memory.checkpoint=4993GiB"]


def host_memory(*overrides, source=None, command=("train",)):
    resolved = grug.load(source or grug.LaunchConfig(), overrides, command=command, shell={})
    return grug.plan(resolved).to_json()["host_memory"]


def test_every_item_counts_once_for_each_process_of_a_node():
    forecast = host_memory(*OWN_TRAINER, "memory.offloaded_per_process=78GiB", "memory.runtime_per_process=10GiB")
    items = forecast["per_process"]
    assert (items["offloaded_state"], items["runtime"]) == (78 * GiB, 10 * GiB)
    assert items["save_staging"] == pytest.approx(4993 * GiB / 704)
    assert forecast["peak_bytes_per_node"] == 4 * sum(items.values())
    assert forecast["limit_bytes_per_node"] == 890 * 10**9


def test_the_staging_limit_and_the_allocator_change_the_forecast():
    assert host_memory(*OWN_TRAINER, "checkpoint.staging_per_process=1GiB")["per_process"]["save_staging"] == GiB
    kept = [host_memory(*OWN_TRAINER, f"allocator.dirty_decay_ms={ms}")["per_process"] for ms in (0, 10000, -1)]
    assert 0 == kept[0]["kept_by_allocator"] < kept[1]["kept_by_allocator"] < kept[2]["kept_by_allocator"]


def test_offloading_the_built_in_trainers_optimizer_adds_its_size():
    on, off = (host_memory(f"offload.optimizer={flag}", source="olmoe-1b-7b", command=None) for flag in ("on", "off"))
    nodes = grug.load("olmoe-1b-7b").config.cluster.nodes
    assert on["peak_bytes_per_node"] - off["peak_bytes_per_node"] == pytest.approx(6_919_161_856 * 8 / nodes, rel=0.01)


def test_a_command_that_states_no_sizes_has_no_forecast(cli):
    assert host_memory()["peak_bytes_per_node"] is None
    assert "unknown" in cli("plan", "tiny", "--", "true")


def test_too_little_memory_is_a_warning_in_a_plan_and_stops_a_run(cli):
    tight = "cluster.host_memory_per_node=100MB"
    assert "would exhaust host memory" in cli("plan", "tiny", tight)
    with refusing_address() as address:
        submitted = cli("submit", "tiny", tight, f"--address={address}", code=2)
    for output in (cli.run(tight, code=2), submitted):
        assert "runtime" in output and "times 2" in output and "set cluster.host_memory_per_node=1GiB" in output
    assert not Path(cli.run_dir).exists()


def test_without_a_stated_limit_it_is_the_nodes_own_and_can_be_overridden(cli):
    huge = [LOCAL, "memory.checkpoint=1GiB", "memory.offloaded_per_process=100TiB"]
    assert "would exhaust host memory" in cli.run(*huge, "--", "true", code=2)
    cli.run(*huge, "cluster.host_memory_per_node=1PiB", "--", "true")


@pytest.mark.both_ends
def test_the_report_puts_the_forecast_beside_a_measured_peak_that_is_near_it(cli):
    # The compiler is much of the peak, so it runs with the flags that a user has.
    cli.run(*ALONE, *SMALL_MODEL, "env.XLA_FLAGS=null", "run.steps=1")
    report = json.loads(cli("report", cli.run_dir, "--json"))
    planned = cli.json("plan", "tiny", *ALONE, *SMALL_MODEL)["host_memory"]["peak_bytes_per_node"]
    assert report["host_memory"]["peak_bytes_per_node"] == planned
    assert report["host_memory"]["measured_bytes_per_node"] == report["workers"][0]["peak_rss_bytes"] > 0
    assert planned == pytest.approx(report["host_memory"]["measured_bytes_per_node"], rel=0.2)
    assert "at most, forecast" in cli("report", cli.run_dir)
