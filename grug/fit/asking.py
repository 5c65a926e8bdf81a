"""Asks a device's compiler. It runs in a sidecar, since XLA reads its flags once and aborts on an unknown one."""

import contextlib
import os
import re
import signal
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from grug.config.resolved import Resolved
from grug.errors import ConfigError, GrugError
from grug.process.sidecar import Sidecar
from grug.text import count

_COMPILER_VARIABLES = ("XLA_", "JAX_", "LIBTPU_INIT_ARGS")
_THIS_MACHINES_TPU = ("TPU_", "MEGASCALE_")
_OFFLINE = {
    "JAX_PLATFORMS": "cpu",
    # The run's cache may be in a bucket, and a plan creates nothing.
    "JAX_ENABLE_COMPILATION_CACHE": "false",
}
_UNKNOWN_FLAG = re.compile(r"Unknown (command line flag|flags? in XLA_FLAGS).*|Illegal value .*|Couldn't interpret .*")
_SHOWN_CHARACTERS = 600
# A rejected flag is named before a long list of the valid ones.
_KEPT_LINES = 10_000


def ask_compiler(resolved: Resolved, worker_env: Mapping[str, str], offline: Mapping[str, str]) -> dict[str, Any]:
    """The answer of `grug.fit.compiling`. The variables in `offline` keep the compiler off this machine's devices."""
    if sys.stderr.isatty():
        nodes = count(resolved.config.cluster.nodes, "node")
        print(f"Compiling the training step for {nodes}, which takes minutes for a large model.", file=sys.stderr)
    scratch = tempfile.mkdtemp(prefix="grug-fit-")
    env = _environment(os.environ, worker_env) | _OFFLINE | {**offline, "TPU_LOG_DIR": scratch, "TMPDIR": scratch}
    compiler = Sidecar("grug.fit.compiling", env, Path(scratch), kept_lines=_KEPT_LINES)
    with contextlib.closing(compiler.channel):
        compiler.channel.send(resolved.to_json())
        answer = next(iter(compiler.channel), None)
    if answer is None:
        raise _crash(compiler.wait(), "\n".join(compiler.last_lines()))
    compiler.kill()
    return answer


def first_line(text: str) -> str:
    return text.strip().partition("\n")[0][:_SHOWN_CHARACTERS]


def _environment(own: Mapping[str, str], worker: Mapping[str, str]) -> dict[str, str]:
    """The compiler's flags come only from the plan, which has already merged in the shell's."""
    env = {name: text for name, text in own.items() if not name.startswith(_COMPILER_VARIABLES + _THIS_MACHINES_TPU)}
    env |= {name: text for name, text in own.items() if name == "TPU_LIBRARY_PATH"}
    return env | {name: text for name, text in worker.items() if name.startswith(_COMPILER_VARIABLES)}


def _crash(code: int | None, output: str) -> GrugError:
    if flag := _UNKNOWN_FLAG.search(output):
        return ConfigError(
            f"The compiler rejects a flag: {first_line(flag[0])}",
            "Correct it in LIBTPU_INIT_ARGS or XLA_FLAGS. `grug plan` shows where each flag comes from.",
        )
    if code == -signal.SIGKILL:
        return GrugError("The compiler was killed, most likely for want of memory. Use --fit on a larger machine.")
    return GrugError(f"The compiler ended with code {code} and no answer. It said:\n{output[-_SHOWN_CHARACTERS * 3 :]}")
