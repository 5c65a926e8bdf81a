"""Gives JAX a persistent compilation cache that the supervisor stores, unless the program has chosen its own.

JAX's keys are kept: they cover the program itself, the versions, the flags and the devices. Its storage is not, since
only process 0 writes there, and a torn entry is never replaced.
"""

from __future__ import annotations

import contextlib
import json
import os
import socket
import sys
import threading
from collections import Counter
from typing import Any

import _grug_jax

# Ranks that are further apart than this each go by what they have found.
_AGREEMENT_MS = 60_000

_SUPERVISOR = os.environ.get("GRUG_SUPERVISOR", "/")

_compiling = threading.local()
_agreements: Counter[str] = Counter()


def install() -> None:
    if os.path.exists(_marker()):
        _grug_jax.after_import("jax._src.compiler", _hook)


def is_in_use() -> bool:
    """Whether the run has a cache, and the program has neither a cache of its own nor a wish to see each compile."""
    options = sys.modules["jax"].config
    return (
        os.path.exists(_marker())
        and options.jax_enable_compilation_cache
        and not options.jax_compilation_cache_dir
        and "--xla_dump_to" not in os.environ.get("XLA_FLAGS", "")
    )


def load(key: str) -> bytes | None:
    return _request({"type": "LoadProgram", "key": key}) or None


def store(key: str, entry: bytes, seconds: float) -> None:
    if seconds >= _shortest_compile():
        _request({"type": "StoreProgram", "key": key, "size": len(entry), "seconds": seconds}, entry)


def hits() -> int:
    """How many programs this thread has loaded."""
    return getattr(_compiling, "hits", 0)


def count(hit: bool) -> None:
    _compiling.hits = hits() + hit
    _request({"type": "ProgramLookedUp", "hit": hit})


def all_have(key: str, hit: bool, processes: list[int]) -> bool:
    """Whether each of the processes has found the program.

    On GPUs they share out a compile's autotuning, so one that compiled alone would wait for the others for ever.
    """
    client = _grug_jax.client()
    _agreements[key] += 1
    topic = f"grug/cache/{key}/{_agreements[key]}"
    try:
        if not hit:
            client.key_value_set(f"{topic}/missed", "1", allow_overwrite=True)
        client.wait_at_barrier(topic, _AGREEMENT_MS, processes)
        return not client.key_value_dir_get(f"{topic}/")
    except RuntimeError:
        return hit


class _Cache:
    """What JAX calls a CacheInterface."""

    def get(self, key: str) -> bytes | None:
        return load(key)

    def put(self, key: str, value: bytes) -> None:
        store(key, value, _compiling.seconds)


def _hook(compiler: Any) -> None:
    # It takes long to import, and most of a worker's Pythons never get here.
    import inspect

    try:
        cache = compiler.compilation_cache
        get_cache, read, write = cache._get_cache, compiler._cache_read, compiler._cache_write
        read_signature, write_signature = inspect.signature(read), inspect.signature(write)
    except AttributeError:
        return
    needed = {"cache_key", "compile_time_secs", "module_name", "backend", "executable"}
    if not (needed <= set(write_signature.parameters) and {"cache_key", "backend"} <= set(read_signature.parameters)):
        return

    def counted_read(*arguments: Any, **named: Any) -> Any:
        found = read(*arguments, **named)
        if not is_in_use():
            return found
        given, hit = read_signature.bind(*arguments, **named).arguments, found[0] is not None
        if len(processes := _compile_together(given["backend"], given.get("executable_devices", ()))) > 1:
            hit = all_have(given["cache_key"], hit, processes)
        count(hit)
        return found if hit else (None, None)

    def write_on_every_rank(*arguments: Any, **named: Any) -> None:
        given = write_signature.bind(*arguments, **named).arguments
        # A JAX that names the callbacks here cannot load a program that has any.
        if not is_in_use() or given.get("host_callbacks"):
            return write(*arguments, **named)
        _compiling.seconds = seconds = given["compile_time_secs"]
        # Not every program can be serialized. That one is compiled again next time, and counted as a miss.
        with contextlib.suppress(RuntimeError):
            cache.put_executable_and_time(
                given["cache_key"], given["module_name"], given["executable"], given["backend"], int(seconds)
            )

    cache._get_cache = lambda backend: _Cache() if is_in_use() else get_cache(backend)
    compiler._cache_read, compiler._cache_write = counted_read, write_on_every_rank


def _compile_together(backend: Any, devices: Any) -> list[int]:
    if backend.platform != "gpu" or not _grug_jax.in_gang():
        return []
    return sorted({device.process_index for device in devices})


def _shortest_compile() -> float:
    """By default JAX leaves out compiles under a second, and a restart is made of dozens of those."""
    name = "jax_persistent_cache_min_compile_time_secs"
    seconds = getattr(sys.modules["jax"].config, name)
    return seconds if seconds != 1 or name.upper() in os.environ else 0


def _marker() -> str:
    return os.path.join(os.path.dirname(_SUPERVISOR), "compile-cache")


def _request(message: dict[str, Any], payload: bytes = b"") -> bytes:
    """All that the supervisor answers."""
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as supervisor:
        # The program may have called `socket.setdefaulttimeout`.
        supervisor.settimeout(None)
        supervisor.connect(_SUPERVISOR)
        supervisor.sendall(json.dumps(message).encode() + b"\n")
        if payload:
            supervisor.sendall(payload)
        supervisor.shutdown(socket.SHUT_WR)
        with supervisor.makefile("rb") as answer:
            return answer.read()
    return b""
