"""Gives a worker's environment its allocator on this node, and proves that the policy takes effect."""

import glob
import importlib.util
import json
import os
import platform
import re
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from grug.config.sections.memory import AllocatorConfig
from grug.errors import LaunchError
from grug.process import SITE_FOLDER

_PROVEN_SETTINGS = ("dirty_decay_ms", "muzzy_decay_ms", "arenas", "background_thread")
_OR_GO_WITHOUT = "or set allocator.kind=system to run without it."


@dataclass(frozen=True)
class Preload:
    """What puts an allocator policy in effect for one worker."""

    policy: AllocatorConfig
    env: dict[str, str]
    """The variables to set over the worker's environment."""
    library: str | None = None
    warnings: tuple[str, ...] = ()


def preload(policy: AllocatorConfig, env: Mapping[str, str], *, demanded: bool, scratch: Path) -> Preload:
    """How to put `policy` in effect here. If the user `demanded` jemalloc, there is no fallback to the system's."""
    added = {"PYTHONPATH": os.pathsep.join(filter(None, [str(SITE_FOLDER), env.get("PYTHONPATH")]))}
    if policy.kind == "system":
        return Preload(policy, added)
    if sys.platform != "linux":
        cause = f"jemalloc cannot be preloaded on {platform.system()}"
        if demanded:
            raise LaunchError(f"{cause}. Set allocator.kind=system.")
        return Preload(replace(policy, kind="system"), added, warnings=(f"{cause}; using the system allocator.",))

    preloaded = [entry for entry in re.split(r"[: ]", env.get("LD_PRELOAD", "")) if entry]
    own = next((entry for entry in preloaded if "jemalloc" in Path(entry).name), None)
    library = own if own and policy.path is None else find_jemalloc(policy.path)
    entry = library
    if re.search(r"[: ]", library):
        # The loader splits LD_PRELOAD at these, and has no escape for them.
        entry = str(scratch / "libjemalloc.so")
        os.symlink(library, entry)
    others = [other for other in preloaded if other != library]
    added["LD_PRELOAD"] = ":".join([entry, *others])
    added["GRUG_REUSE_LARGE"] = str(int(policy.reuse_large))
    warnings = tuple(
        f"LD_PRELOAD names the allocator {other}, but {library} comes first and serves malloc. "
        "Set allocator.kind=system to use yours."
        for other in others
        if re.search(r"(tc|mi|je)malloc", Path(other).name)
    )
    return Preload(policy, added, library, warnings)


def find_jemalloc(configured: str | None) -> str:
    if configured is not None:
        path = os.path.abspath(os.path.expanduser(configured))
        if not os.path.isfile(path):
            raise LaunchError(f"allocator.path={configured} does not exist. Install it there, or unset allocator.path.")
        return path
    folders = [f"/usr/lib/{platform.machine()}-linux-gnu", "/usr/lib64", "/usr/lib", "/usr/local/lib"]
    candidates = [path for folder in folders for path in sorted(glob.glob(f"{folder}/libjemalloc.so.2*"))]
    ray = importlib.util.find_spec("ray")
    if ray is not None and ray.origin is not None:
        candidates.append(str(Path(ray.origin).parent / "core" / "libjemalloc.so"))
    for path in candidates:
        if os.path.isfile(path):
            return path
    raise LaunchError(f"jemalloc is not installed. Install libjemalloc2, name it in allocator.path, {_OR_GO_WITHOUT}")


def probe(policy: AllocatorConfig, env: Mapping[str, str]) -> dict[str, Any]:
    """Start a bare Python with `env`, and return its allocator's settings if they are the policy's.

    The loader and jemalloc both print one line about a bad value and carry on, so stderr is checked too.
    """
    command = [sys.executable, "-I", "-S", str(SITE_FOLDER / "_grug_jemalloc.py")]
    result = subprocess.run(
        command, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
    )
    if unloaded := re.search(r"object '(.+?)' from LD_PRELOAD cannot be preloaded \((.+?)\)", result.stderr):
        raise LaunchError(
            f"LD_PRELOAD names {unloaded[1]}, which cannot be loaded ({unloaded[2]}). "
            "Install it on this node, or take it out of LD_PRELOAD."
        )
    if complaints := re.findall(r"<jemalloc>: (.+)", result.stderr):
        raise LaunchError(
            f"jemalloc rejects MALLOC_CONF={env.get('MALLOC_CONF', '')}: {'; '.join(dict.fromkeys(complaints))}. "
            "Correct it where it is set; if `grug plan` does not show it, that is this node's own environment."
        )
    reports = [line for line in result.stdout.splitlines() if line.startswith('{"kind"')]
    if result.returncode or not reports:
        raise LaunchError(
            f"Python does not start with the worker's environment (exit {result.returncode}): "
            f"{result.stderr.strip()[-500:]}\nCheck LD_PRELOAD={env.get('LD_PRELOAD', '')} and MALLOC_CONF."
        )
    settings: dict[str, Any] = json.loads(reports[0])
    if problem := mismatch(policy, settings):
        raise LaunchError(problem)
    return settings


def mismatch(policy: AllocatorConfig, settings: Mapping[str, Any]) -> str | None:
    """How the settings that a process read back differ from the policy, if they do."""
    if settings["kind"] != policy.kind:
        if policy.kind == "system":
            return "allocator.kind=system, but jemalloc serves malloc. Take it out of LD_PRELOAD."
        return (
            "jemalloc does not serve malloc. Check that allocator.path is a jemalloc built without a symbol prefix "
            f"and that no wrapper resets LD_PRELOAD, {_OR_GO_WITHOUT}"
        )
    if policy.kind == "system":
        return None
    names = _PROVEN_SETTINGS + (("reuse_large",) if policy.reuse_large else ())
    wrong = [
        f"allocator.{name} reads back as {json.dumps(settings[name])}, not {json.dumps(getattr(policy, name))}"
        for name in names
        if settings[name] != getattr(policy, name)
    ]
    if not wrong:
        return None
    return f"{'; '.join(wrong)}. Look for a wrapper that changes MALLOC_CONF, and set the value in the config instead."
