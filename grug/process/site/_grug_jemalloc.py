"""Applies the allocator policy inside this process, and reads it back. As a script it prints the result."""

from __future__ import annotations

import ctypes
import json
import os
from ctypes import c_bool, c_char_p, c_size_t, c_ssize_t, c_uint, c_uint64, c_void_p
from typing import Any

_ALL_ARENAS = 4096
_NO_THRESHOLD = 1 << 62


class Jemalloc:
    """The jemalloc that serves this process's `malloc`."""

    def __init__(self, process: ctypes.CDLL) -> None:
        self._mallctl, self._malloc, self._free = process.mallctl, process.malloc, process.free
        self._mallctl.argtypes = [c_char_p, c_void_p, c_void_p, c_void_p, c_size_t]
        self._malloc.argtypes, self._malloc.restype = [c_size_t], c_void_p
        self._free.argtypes = [c_void_p]

    @staticmethod
    def find() -> Jemalloc | None:
        process = ctypes.CDLL(None)
        if not hasattr(process, "mallctl"):
            return None
        jemalloc = Jemalloc(process)
        # The library can be loaded while another one answers malloc. Builds without statistics cannot tell.
        before = jemalloc._read("thread.allocated", c_uint64)
        jemalloc._allocate_and_free(1 << 16)
        return jemalloc if before is None or jemalloc._read("thread.allocated", c_uint64) > before else None

    def reuse_large_buffers(self) -> None:
        """Give buffers of any size the configured decay.

        Buffers over 8 MiB go to an arena of their own whose decay is 0, and every arena purges freed runs
        over its threshold at once. Only an arena that exists can be changed, so this creates them all.
        """
        own = self._read("thread.arena", c_uint)
        for index in range(self._read("opt.narenas", c_uint)):
            self._write("thread.arena", c_uint(index))
        self._write("thread.arena", c_uint(own))
        self._allocate_and_free(2 * (self._read("opt.oversize_threshold", c_size_t) or 1))
        for arena in self._arenas():
            self._write(f"{arena}.oversize_threshold", c_size_t(_NO_THRESHOLD))
            for decay in ("dirty_decay_ms", "muzzy_decay_ms"):
                self._write(f"{arena}.{decay}", c_ssize_t(self._read(f"opt.{decay}", c_ssize_t)))

    def reset_after_fork(self) -> None:
        """Go back to the settings that a new process starts with. jemalloc turns its thread off in a forked child."""
        self._write("background_thread", c_bool(bool(self._read("opt.background_thread", c_bool))))
        self.set_decay({name: self._read(f"opt.{name}", c_ssize_t) for name in ("dirty_decay_ms", "muzzy_decay_ms")})

    def set_decay(self, decay: dict[str, int]) -> None:
        """Without `reuse_large`, the arena of large buffers keeps its decay of 0. It comes after the ordinary ones."""
        large = f"arena.{self._read('opt.narenas', c_uint)}"
        for name, milliseconds in decay.items():
            for arena in ["arenas", *self._arenas()]:
                if arena != large or _reuses_large():
                    self._write(f"{arena}.{name}", c_ssize_t(milliseconds))

    def decay(self) -> None:
        """Advance the decay clocks, which stand still in an arena that nobody allocates from."""
        self._mallctl(f"arena.{_ALL_ARENAS}.decay".encode(), None, None, None, 0)

    def purge(self) -> None:
        self._mallctl(f"arena.{_ALL_ARENAS}.purge".encode(), None, None, None, 0)

    def settings(self) -> dict[str, Any]:
        decay = self._read("arena.0.dirty_decay_ms", c_ssize_t)
        return {
            "kind": "jemalloc",
            "version": self._read("version", c_char_p).decode().split("-")[0],
            "dirty_decay_ms": decay,
            "muzzy_decay_ms": self._read("arena.0.muzzy_decay_ms", c_ssize_t),
            "arenas": self._read("opt.narenas", c_uint),
            "background_thread": self._read("background_thread", c_bool),
            "reuse_large": all(
                self._read(f"{arena}.dirty_decay_ms", c_ssize_t) == decay
                # Before 5.3 an arena has no threshold of its own.
                and self._read(f"{arena}.oversize_threshold", c_size_t) in (_NO_THRESHOLD, None)
                for arena in self._arenas()
            ),
        }

    def _arenas(self) -> list[str]:
        names = [f"arena.{index}" for index in range(self._read("arenas.narenas", c_uint))]
        return [name for name in names if self._read(f"{name}.dirty_decay_ms", c_ssize_t) is not None]

    def _allocate_and_free(self, size: int) -> None:
        self._free(self._malloc(size))

    def _read(self, name: str, kind: Any) -> Any:
        value, size = kind(), c_size_t(ctypes.sizeof(kind))
        return None if self._mallctl(name.encode(), ctypes.byref(value), ctypes.byref(size), None, 0) else value.value

    def _write(self, name: str, value: Any) -> None:
        # A write that fails shows in settings(), which the supervisor checks.
        self._mallctl(name.encode(), None, None, ctypes.byref(value), ctypes.sizeof(value))


def _reuses_large() -> bool:
    return os.environ.get("GRUG_REUSE_LARGE") == "1"


def apply_policy(forked: bool = False) -> tuple[Jemalloc | None, dict[str, Any]]:
    """The process's jemalloc, if it has one, and the settings now in effect."""
    jemalloc = Jemalloc.find()
    if jemalloc is None:
        return None, {"kind": "system"}
    if forked:
        jemalloc.reset_after_fork()
    if _reuses_large():
        jemalloc.reuse_large_buffers()
    return jemalloc, jemalloc.settings()


if __name__ == "__main__":
    print(json.dumps(apply_policy()[1]))
