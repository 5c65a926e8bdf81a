"""How the workers map onto the hardware, and the checks that they can.

In order: the shapes of TPU slices, the cluster settings that a profile implies, the sizes of the mesh's axes, and
where those axes fall on the devices.
"""

import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

from grug.config.nearest import divisors, either, suggest
from grug.config.profiles import PROFILES, Profile, profile_of
from grug.config.sections.cluster import ClusterConfig

Problem = tuple[str, str]
"""The dotted key at fault, and the message."""

_2D_TOPOLOGIES = ("1x1", "2x2", "2x4", "4x4", "4x8", "8x8", "8x16", "16x16")
_SMALL_3D_TOPOLOGIES = ("2x2x1", "2x2x2", "2x2x4", "2x4x4")
_WELL_FORMED = r"[1-9][0-9]{0,3}(x[1-9][0-9]{0,3}){0,2}"


def topologies(profile: Profile, given: str | None = None) -> list[str]:
    """The shapes of slice that Ray can place, smallest and then most compact first."""
    if profile.largest_slice is None and given and re.fullmatch(_WELL_FORMED, given):
        return [given]
    if profile.topology_axes == 2:
        return list(_2D_TOPOLOGIES)
    # Larger three-dimensional slices are built of 4x4x4 blocks.
    xs, ys, zs = (range(4, limit + 1, 4) for limit in profile.largest_slice or (16, 16, 16))
    shapes = [(x, y, z) for x in xs for y in ys for z in zs if x <= y <= z]
    shapes.sort(key=lambda shape: (math.prod(shape), shape[-1]))
    return [*_SMALL_3D_TOPOLOGIES, *("x".join(map(str, shape)) for shape in shapes)]


def chips(topology: str) -> int:
    return math.prod(map(int, topology.split("x")))


def host_shapes(profile: Profile, topology: str) -> list[int]:
    """The numbers of chips that each host of such a slice can have, the usual one first."""
    usual = min(profile.devices_per_node, chips(topology))
    # A two-dimensional slice of eight chips is one host, or two.
    return [8, usual] if profile.topology_axes == 2 and usual < chips(topology) == 8 else [usual]


def _chips_per_host(profile: Profile, topology: str, devices: int | None, hosts: float | None) -> int:
    """The shape that the user's `devices` for a process or `hosts` in a slice ask for."""
    shapes = host_shapes(profile, topology)
    wanted = (devices, hosts and chips(topology) / hosts)
    return next((shape for each in wanted for shape in shapes if each == shape), shapes[0])


def implied_settings(cluster: Mapping[str, Any], *, nodes_given: bool) -> dict[str, Any]:
    """Values for the cluster settings that the user left unset, from the accelerator's profile."""
    profile = profile_of(cluster["accelerator"], cluster["accelerator_profile"]) or PROFILES["cpu"]
    processes, devices, implied = cluster["processes_per_node"], cluster["devices_per_process"], {}
    if profile.platform == "tpu":
        known = topologies(profile, cluster["topology"])
        wanted = cluster["nodes"] * (devices or profile.devices_per_node) / cluster["slices"]
        topology = cluster["topology"] or next((each for each in known if chips(each) == wanted), None)
        hosts = cluster["nodes"] / cluster["slices"] if nodes_given else None
        per_host = _chips_per_host(profile, topology, devices, hosts) if topology in known else profile.devices_per_node
        implied = {"topology": topology, "processes_per_node": 1, "devices_per_process": per_host}
        if topology in known and not nodes_given:
            implied["nodes"] = cluster["slices"] * chips(topology) // per_host
    elif processes is None:
        implied = {"processes_per_node": max(profile.devices_per_node // (devices or 1), 1), "devices_per_process": 1}
    else:
        implied = {"devices_per_process": max(profile.devices_per_node // processes, 1)}
    return {name: value for name, value in implied.items() if cluster[name] is None or name == "nodes"}


def profile_problems(cluster: ClusterConfig) -> Iterator[Problem]:
    """Checks that the accelerator is known, or described."""
    name, described, key = cluster.accelerator, cluster.accelerator_profile, "cluster.accelerator_profile"
    if described.like is None:
        if name not in PROFILES:
            advice = f"{suggest(name, PROFILES)} To describe another, set {key}.like and .device_memory."
            yield "cluster.accelerator", f"cluster.accelerator={name} has no profile. {advice}"
    elif described.like not in PROFILES:
        yield f"{key}.like", f"{key}.like={described.like} is no profile. {suggest(described.like, PROFILES)}"
    elif name in PROFILES:
        advice = f"Give yours another name in cluster.accelerator, or set {key}.like=null."
        yield f"{key}.like", f"{key}.like is for an accelerator that grug does not know, and it knows {name}. {advice}"
    elif not re.fullmatch(r"[A-Za-z0-9][\w.-]*", name, re.ASCII):
        yield "cluster.accelerator", f"cluster.accelerator={name!r} is not a name. Use letters, digits, - and _."
    elif described.device_memory is None and cluster.profile.platform != "cpu":
        yield f"{key}.like", f"{key}.device_memory is not set for {name}. Give the memory of one device, as in 96GiB."


def slice_problems(cluster: ClusterConfig) -> Iterator[Problem]:
    """Checks that a TPU cluster is made of whole slices, and that no other cluster has TPU settings."""
    profile = cluster.profile
    if profile.platform != "tpu":
        for name, unset in (("topology", None), ("slices", 1)):
            if getattr(cluster, name) != unset:
                yield f"cluster.{name}", f"cluster.{name} is for TPUs, and the accelerator is {cluster.accelerator}."
        return
    known, topology = topologies(profile, cluster.topology), cluster.topology
    if cluster.ranks_per_node != 1:
        yield "cluster.processes_per_node", "A TPU host runs one process. Set cluster.processes_per_node=1."
    if topology not in known:
        well_formed = topology and re.fullmatch(_WELL_FORMED, topology)
        wanted = chips(str(topology)) if well_formed else cluster.devices / cluster.slices
        near = ", ".join(sorted(known, key=lambda each: abs(chips(each) - wanted))[:4])
        key, shown = ("topology", topology) if topology else ("nodes", f"{cluster.nodes} in {cluster.slices} slice(s)")
        yield (
            f"cluster.{key}",
            f"cluster.{key}={shown} is no {cluster.accelerator} slice. Set cluster.topology: {near}.",
        )
        return
    per_host = _chips_per_host(profile, str(topology), cluster.devices_per_process, cluster.nodes / cluster.slices)
    if chips(str(topology)) % per_host:
        hosts = f"{chips(str(topology))} chips, which hosts of {per_host} do not add up to"
        yield "cluster.topology", f"cluster.topology={topology} has {hosts}. Check it and the chips of a host."
        return
    for name, needed in (
        ("devices_per_process", per_host),
        ("nodes", cluster.slices * chips(str(topology)) // per_host),
    ):
        if getattr(cluster, name) != needed:
            whole = f"{cluster.slices} whole {cluster.accelerator} slice(s) of {topology}"
            yield (
                f"cluster.{name}",
                f"cluster.{name}={getattr(cluster, name)} does not fit {whole}. Set it to {needed}.",
            )


def mesh_sizes(mesh: Mapping[str, int], devices: int) -> dict[str, int]:
    """The mesh with its -1 replaced by the devices that are left. It must have passed `mesh_problems`."""
    left = devices // math.prod(size for size in mesh.values() if size != -1)
    return {axis: left if size == -1 else size for axis, size in mesh.items()}


def mesh_problems(mesh: Mapping[str, int], devices: int) -> list[Problem]:
    """Checks that the axes' sizes multiply to the number of devices."""
    problems = [
        (f"mesh.{axis}", f"mesh.{axis}={size} is not a size. Use 1 or more, or -1 for the devices that are left.")
        for axis, size in mesh.items()
        if size < 1 and size != -1
    ]
    free = [f"mesh.{axis}" for axis, size in mesh.items() if size == -1]
    if len(free) > 1:
        problems.append((free[-1], f"{' and '.join(free)} are each -1. Only one axis can take what is left."))
    fixed = {axis: size for axis, size in mesh.items() if size != -1}
    product = math.prod(fixed.values())
    if problems or (devices % product == 0 if free else devices == product):
        return problems
    # Blame the largest axis that does not divide the devices, or else the largest of all.
    axis = max(fixed, key=lambda name: (devices % fixed[name] != 0, fixed[name]))
    shown = " x ".join(f"mesh.{name}={size}" for name, size in fixed.items() if size > 1 or name == axis)
    cluster = f"the {devices} devices (cluster.nodes x processes_per_node x devices_per_process)"
    if not free:
        return [(f"mesh.{axis}", f"{shown} does not equal {cluster}. Change a size, or set one axis to -1.")]
    room, remainder = divmod(devices, product // fixed[axis])
    sizes = [] if remainder else divisors(room)
    advice = f"For mesh.{axis}, use {either(sizes)}." if sizes else "Use smaller sizes, or more devices."
    return [(f"mesh.{axis}", f"{shown} does not divide {cluster}. {advice}")]


def device_order(mesh: Mapping[str, int]) -> list[str]:
    """The axes from the outermost to the innermost. `data` goes outside, where the links are slowest."""
    return sorted(mesh, key=lambda axis: axis != "data")


def expert_span(mesh: Mapping[str, int]) -> int:
    """How many consecutive devices one expert group is spread over."""
    order = device_order(mesh)
    return math.prod(mesh[axis] for axis in order[order.index("expert") :]) if mesh.get("expert", 1) > 1 else 1


def nodes_per_expert_group(cluster: ClusterConfig, mesh: Mapping[str, int]) -> int:
    """The fewest consecutive nodes that hold whole expert groups."""
    return math.lcm(expert_span(mesh), cluster.devices_per_node) // cluster.devices_per_node


def experts_fit_nvlink(cluster: ClusterConfig, mesh: Mapping[str, int]) -> bool:
    return nodes_per_expert_group(cluster, mesh) <= cluster.profile.nvlink_nodes


def layout_problems(cluster: ClusterConfig, mesh: Mapping[str, int]) -> Iterator[Problem]:
    """Checks that only the data axis crosses TPU slices."""
    if mesh.get("data", 1) % cluster.slices:
        per_slice = cluster.devices // cluster.slices
        yield (
            "cluster.slices",
            f"Only mesh.data may cross slices, and {mesh.get('data', 1)} is no multiple of "
            f"cluster.slices={cluster.slices}. Make the other axes divide one slice's {per_slice} devices.",
        )


def layout_warnings(cluster: ClusterConfig, mesh: Mapping[str, int]) -> Iterator[Problem]:
    """Warns of more GPUs than a node usually has, and of expert groups that leave an NVLink domain."""
    profile = cluster.profile
    if profile.platform != "gpu":
        return
    if cluster.devices_per_node > profile.devices_per_node:
        usual = f"a {cluster.accelerator} node usually has {profile.devices_per_node}"
        yield "cluster.processes_per_node", f"each node needs {cluster.devices_per_node} GPUs, and {usual}."
    if not experts_fit_nvlink(cluster, mesh):
        domain = profile.nvlink_nodes * cluster.devices_per_node
        yield (
            "mesh.expert",
            f"mesh.expert={mesh['expert']} does not fit in NVLink domains of {domain} GPUs, so tokens will cross "
            "the slower network between nodes.",
        )
