"""The sizes of the mesh's axes."""

import math
from collections.abc import Mapping


def mesh_sizes(mesh: Mapping[str, int], devices: int) -> dict[str, int]:
    """The mesh with its -1 worked out. It must have no problems."""
    left = devices // math.prod(size for size in mesh.values() if size != -1)
    return {axis: left if size == -1 else size for axis, size in mesh.items()}


def mesh_problems(mesh: Mapping[str, int], devices: int) -> list[tuple[str, str]]:
    """As (dotted key at fault, message)."""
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
    axis = max(fixed, key=lambda name: (devices % fixed[name] != 0, fixed[name]))
    shown = " x ".join(f"mesh.{name}={size}" for name, size in fixed.items() if size > 1 or name == axis)
    cluster = f"the {devices} devices (cluster.nodes x processes_per_node x devices_per_process)"
    if not free:
        return [(f"mesh.{axis}", f"{shown} does not equal {cluster}. Change a size, or set one axis to -1.")]
    room, remainder = divmod(devices, product // fixed[axis])
    small = [size for size in range(1, math.isqrt(room) + 1) if room % size == 0 and not remainder]
    sizes = [str(size) for size in sorted({*small, *(room // size for size in small)})]
    options = " or ".join(filter(None, [", ".join(sizes[:-1]), *sizes[-1:]]))
    advice = f"For mesh.{axis}, use {options}." if sizes else "Use smaller sizes, or more devices."
    return [(f"mesh.{axis}", f"{shown} does not divide {cluster}. {advice}")]
