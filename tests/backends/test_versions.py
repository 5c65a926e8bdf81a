"""What grug says of a Ray or a Python that is not the one that it was installed with."""

import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from support.cluster import RayCluster
from support.harness import ROOT
from support.site_proxy import dashboard_of

import grug
from grug.backends.ray import versions
from grug.launcher import entrypoint

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
OLDEST, NEWEST = ("{}.{}".format(*release) for release in (versions.OLDEST, versions.NEWEST))


def after(release):
    return f"{release[0]}.{release[1] + 1}"


def test_the_package_and_the_manual_give_the_ranges_that_grug_checks():
    assert f"ray[default]>={OLDEST}.0,<{after(versions.NEWEST)}" in PROJECT["dependencies"]
    assert f"ray=={OLDEST}.0" in (ROOT / "scripts/test-optional").read_text()
    oldest, newest = ("{}.{}".format(*each) for each in (entrypoint.OLDEST_PYTHON, entrypoint.NEWEST_PYTHON))
    assert PROJECT["requires-python"] == f">={oldest},<{after(entrypoint.NEWEST_PYTHON)}"
    assert f"Ray {OLDEST} to {NEWEST} and Python {oldest} to {newest}" in (ROOT / "docs/guides/cluster.md").read_text()


def submit(cli, version, *words, code):
    with dashboard_of(version) as port:
        words = ["submit", "tiny", f"run.dir={cli.run_dir}", f"--address=127.0.0.1:{port}", *words, "--", "true"]
        return cli(*words, code=code)


def test_a_cluster_whose_ray_is_too_old_is_refused_before_anything_is_created(cli):
    output = submit(cli, "2.9.3", code=3)
    assert f"has Ray 2.9.3, and grug needs {OLDEST} to {NEWEST}" in output and f"'ray[default]>={OLDEST}," in output
    assert not Path(cli.run_dir).exists()


def test_a_newer_ray_is_tried_with_a_warning(cli):
    output = submit(cli, "3.0.0.dev0", code=3)
    assert "warning: the cluster's Ray 3.0.0.dev0 is newer" in output
    assert "did not take the job" in output


def test_a_requirements_file_that_would_replace_the_clusters_ray_is_refused(cli):
    (cli.folder / "requirements.txt").write_text("einops\nray[default]==2.61.0  # via grug-launch\n")
    output = submit(cli, "2.55.1", "cluster.runtime_env.pip=requirements.txt", code=2)
    assert "asks for ray[default]==2.61.0, and the cluster has Ray 2.55.1" in output and "warning" not in output


@pytest.mark.parametrize("wanted", [{"pip": ["Ray>2.56"]}, {"uv": {"packages": ["ray==2.61.0 --hash=sha256:00"]}}])
def test_so_is_any_other_way_to_name_it(wanted):
    with pytest.raises(grug.ConfigError, match=r"make it ray==2\.55\.1"):
        versions.require_same_ray(wanted, "2.55.1")
    versions.require_same_ray(wanted, "2.61.0")


def test_packages_that_leave_ray_alone_pass():
    lines = ["ray", "rayon==1", "--pre", "./local.whl", "ray==2.9; python_version < '3.8'"]
    assert versions.require_same_ray({"pip": lines}, "2.55.1") is None


def test_an_old_ray_on_this_machine_is_refused_by_run_and_by_doctor(cli):
    record = cli.folder / "site/ray-2.9.3.dist-info"
    record.mkdir(parents=True)
    (record / "METADATA").write_text("Name: ray\nVersion: 2.9.3\n")
    cli.env["PYTHONPATH"] = str(record.parent)
    assert "this Python has Ray 2.9.3, and grug needs" in cli.run("--", "true", code=3)
    assert "FAILED   cluster    this Python has Ray 2.9.3" in cli("doctor", "cluster.address=auto", code=3)


def test_the_jobs_entrypoint_says_what_the_clusters_python_lacks(monkeypatch, capsys):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "version_info", (3, 10, 13))
        assert entrypoint.main() == 3
    assert "and grug needs 3.11 to" in capsys.readouterr().err

    # -S hides every installed package.
    command = [sys.executable, "-S", "-P", entrypoint.__file__]
    bare = subprocess.run(command, env=os.environ | {"PYTHONPATH": str(ROOT)}, capture_output=True, text=True)
    assert bare.returncode == 3
    assert "lacks something that grug needs: No module named" in bare.stderr and "Traceback" not in bare.stderr


def test_joining_a_cluster_of_other_versions_says_what_to_install(cli, tmp_path_factory):
    with RayCluster(tmp_path_factory.mktemp("cluster")) as cluster:
        cluster.run_on_head(Path(__file__).parent / "programs/claim_versions.py", cluster.address, "2.55.9", "3.12.99")
        cli.use(cluster, cluster.head)
        output = cli.run(f"cluster.address={cluster.address}", "--", "true", code=3)
    assert "To join it, use Python 3.12.99 and install 'ray[default]==2.55.9'. Or use `grug submit`" in output
