"""The two environments that CI tests are the two ends of the range that pyproject.toml allows."""

import importlib.metadata
import tomllib

import pytest
from packaging.requirements import Requirement
from packaging.version import Version
from support.harness import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
ALLOWED = {each.name: each.specifier for each in map(Requirement, PROJECT["dependencies"])}


def bound(name, operator):
    [version] = [Version(limit.version) for limit in ALLOWED[name] if limit.operator == operator]
    return version


def pins(file):
    lines = [line for line in (ROOT / file).read_text().splitlines() if line and not line.startswith("#")]
    return {each.name: Version(next(iter(each.specifier)).version) for each in map(Requirement, lines)}


OLDEST, NEWEST = pins("requirements.lock"), pins("requirements-newest.txt")


def test_the_lock_has_the_oldest_jax_that_is_allowed():
    assert OLDEST["jax"] == OLDEST["jaxlib"] == bound("jax", ">=")


@pytest.mark.parametrize("name", ["jax", "optax", "ray"])
def test_no_later_minor_release_is_allowed_than_the_newest_that_is_tested(name):
    assert bound(name, "<") == Version(f"{NEWEST[name].major}.{NEWEST[name].minor + 1}")


@pytest.mark.both_ends
def test_the_tests_run_on_one_of_the_ends():
    assert Version(importlib.metadata.version("jax")) in (OLDEST["jax"], NEWEST["jax"])
