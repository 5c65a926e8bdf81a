import socket
from pathlib import Path

from grug.config.loading import load
from grug.doctor import port
from grug.doctor.findings import Finding, grouped, render
from grug.doctor.host import judge_memory, judge_versions
from grug.doctor.storage import Probe, estimate_save, judge_sharing
from grug.hostmem.forecast import Forecast
from grug.storage.local import LocalStore

GiB = 2**30
USUAL = {"Python": "3.11.7", "Ray": "2.61.0", "JAX": "0.10.2", "jaxlib": "0.10.2"}


def test_the_node_with_the_rare_version_is_blamed():
    found = judge_versions(load("tiny").config, {"a": USUAL | {"jaxlib": "0.9.0"}, "b": USUAL, "c": USUAL})
    assert [each.status for each in found.values()] == ["failed", "ok", "ok"]
    assert "jaxlib 0.9.0, but other nodes have jaxlib 0.10.2" in found["a"].detail


def test_an_old_ray_fails_and_a_newer_one_is_noted():
    old, new = (judge_versions(load("tiny").config, {"a": USUAL | {"Ray": ray}})["a"] for ray in ("2.9.3", "3.1.0"))
    assert (old.status, new.status) == ("failed", "ok")
    assert "has Ray 2.9.3, and grug needs" in old.detail and "Ray 3.1.0 is newer" in new.detail


def test_only_the_built_in_trainer_needs_jax_beside_grug():
    nodes = {"a": USUAL | {"JAX": None, "jaxlib": None}}
    assert "Install JAX and jaxlib" in judge_versions(load("tiny").config, nodes)["a"].detail
    assert judge_versions(load("tiny", ["run.command=[train]"]).config, nodes)["a"].status == "ok"


def test_a_cgroup_limit_counts_even_where_the_profile_allows_more():
    expected = Forecast({"runtime": 100 * GiB}, 4, 800 * GiB)
    assert judge_memory(expected, 800 * GiB, 800 * GiB).status == "ok"
    limited = judge_memory(expected, 800 * GiB, 256 * GiB)
    assert limited.status == "failed"
    assert "a cgroup limit of 256.0 GiB" in limited.detail and "Raise the container's memory limit" in limited.detail


def test_a_port_that_refuses_is_named():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        found = port.dial({"good": ("127.0.0.1", port.listen("127.0.0.1")), "bad": closed.getsockname()})
    assert found.status == "failed"
    assert "on bad: Connection refused. Open TCP ports" in found.detail


def test_two_nodes_that_each_see_their_own_disk_are_both_blamed():
    assert set(judge_sharing("/run", {"a": True, "b": True}, {"a": "a", "b": "b"})) == {"a", "b"}


def test_two_winners_of_one_file_mean_that_create_is_not_exclusive():
    found = judge_sharing("/run", {"a": True, "b": True}, {"a": "b", "b": "b"})
    assert list(found) == ["a"] and "exclusive create" in found["a"].detail


def test_the_probe_notices_storage_that_changes_a_byte(tmp_path, monkeypatch):
    def damage(store, keys):
        path = Path(store.path(keys[-1]))
        content = bytearray(path.read_bytes())
        content[-1] ^= 1
        path.write_bytes(content)

    monkeypatch.setattr(LocalStore, "settle", damage)
    found = Probe(load("tiny", [f"run.dir={tmp_path}"]), "probe", "a", 0).measure()
    assert "other bytes than were written" in found.detail


def test_a_save_takes_as_long_as_the_slowest_node_needs_for_its_share():
    hero = load("hero")
    found, figures = estimate_save(hero, {"a": GiB, "b": GiB / 4})
    assert figures["seconds"] == figures["checkpoint_bytes"] / 176 / (GiB / 4)
    assert found.status == "ok" and "about 2m16s for 5.8 TiB, at 256.0 MiB/s on the slowest node, b" in found.detail
    found, _ = estimate_save(hero, {"a": 2**20})
    assert found.status == "failed" and "over checkpoint.every_time=1h" in found.detail


def test_like_nodes_are_shown_once():
    nodes = [f"n{n}" for n in range(176)]
    good, bad = Finding("memory", "ok", "enough"), Finding("memory", "failed", "too little")
    checks = grouped((node, bad if n < 8 else good) for n, node in enumerate(nodes))
    assert render({"nodes": nodes, "checks": checks}).splitlines() == [
        "ok       memory     168 nodes: enough",
        "FAILED   memory     n0, n1, n2, n3, n4, n5 and 2 more: too little",
        "",
        "Failed: memory.",
    ]
