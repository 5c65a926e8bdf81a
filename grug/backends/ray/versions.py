"""The releases of Ray that grug runs on, and what to do about any other. Nothing here imports Ray.

A submitted run uses the cluster's own Ray, which pip's check of grug's requirements never sees.
"""

import importlib.metadata
import importlib.util
import re
from collections.abc import Mapping
from typing import Any

from grug.errors import ConfigError, LaunchError

# A test holds pyproject.toml and the manual to these.
OLDEST = (2, 54)
NEWEST = (2, 61)

_RANGE = "{}.{} to {}.{}".format(*OLDEST, *NEWEST)
_REQUIREMENT = f"ray[default]>={OLDEST[0]}.{OLDEST[1]},<{NEWEST[0]}.{NEWEST[1] + 1}"
_SAME_IN_THE_JOB = "A job must keep the cluster's Ray"


def _release(version: str) -> tuple[int, ...]:
    """The major and minor numbers. A private build that has none is taken for a new one."""
    numbers = re.match(r"(\d{1,9})\.(\d{1,9})", version)
    return (int(numbers[1]), int(numbers[2])) if numbers else (NEWEST[0] + 1, 0)


def is_too_old(version: str) -> bool:
    return _release(version) < OLDEST


def untested(version: str) -> str | None:
    """A warning for a newer Ray. It is not refused, because users cannot downgrade a cluster either."""
    if _release(version) <= NEWEST:
        return None
    return (
        f"Ray {version} is newer than the releases that this grug was tested on, {_RANGE}. "
        "If the run does not start, upgrade grug."
    )


def too_old(python: str, version: str) -> str:
    return f"{python} has Ray {version}, and grug needs {_RANGE}. Install '{_REQUIREMENT}' on every node of the run."


def too_old_for_cluster(cluster: str, version: str) -> str:
    return (
        f"{cluster} has Ray {version}, and grug needs {_RANGE}. A job cannot bring a Ray of its own, so use another "
        f"cluster, or start this one again with '{_REQUIREMENT}' on every node."
    )


def require_installed() -> None:
    """This machine's Ray must be there, and new enough."""
    if importlib.util.find_spec("ray") is None:
        raise LaunchError(f"cluster.backend=ray needs Ray. Install '{_REQUIREMENT}', or set cluster.backend=local.")
    try:
        version = importlib.metadata.version("ray")
    except importlib.metadata.PackageNotFoundError:
        # A build from source, whose version only its import would tell.
        return
    if is_too_old(version):
        raise LaunchError(too_old("this Python", version))


def mismatch(address: str, error: str) -> str | None:
    """What to do when `error` is Ray's refusal of a process whose Ray or Python differs from the cluster's."""
    found = re.findall(r"Ray: (\S+)\s+Python: (\S+)", error)
    if len(found) != 2:
        return None
    (ray, python), (our_ray, our_python) = found
    cluster = f"the cluster at cluster.address={address}"
    if is_too_old(ray):
        return too_old_for_cluster(cluster, ray)
    fixes = [f"use Python {python}"] if python != our_python else []
    if ray != our_ray:
        fixes.append(f"install 'ray[default]=={ray}'")
    return (
        f"{cluster} has Ray {ray} on Python {python}, and this process has Ray {our_ray} on Python {our_python}. "
        f"To join it, {' and '.join(fixes)}. Or use `grug submit`, which runs on the cluster's own."
    )


def require_same_ray(runtime_env: Mapping[str, Any], version: str) -> None:
    """Refuse packages that name another Ray than the cluster's. Ray would refuse them too, after installing them."""
    from packaging.requirements import InvalidRequirement, Requirement

    for installer in ("pip", "uv"):
        wanted = runtime_env.get(installer) or []
        for line in wanted.get("packages", []) if isinstance(wanted, Mapping) else wanted:
            try:
                requirement = Requirement(re.split(r"\s+(?:#|--|\\)", str(line))[0])
            except InvalidRequirement:
                continue
            # A marker is about the cluster's machines, so it cannot be evaluated here.
            names_ray = requirement.name.lower() == "ray" and requirement.marker is None
            if names_ray and not requirement.specifier.contains(version, prereleases=True):
                raise ConfigError(
                    f"cluster.runtime_env.{installer} asks for {requirement}, and the cluster has Ray {version}. "
                    f"{_SAME_IN_THE_JOB}: remove that line, or make it ray=={version}."
                )


def replaced(error: str, version: str) -> str | None:
    """What to do when `error` is Ray's refusal of packages that brought another Ray along."""
    if "Changing the ray version is not allowed" not in error:
        return None
    return (
        f"a package in cluster.runtime_env installs another Ray than the cluster's {version}. {_SAME_IN_THE_JOB}: "
        f"add ray=={version} to the packages, and drop or change whichever then conflicts with it."
    )
