"""Why a process ended, from its exit status and its last lines.

The patterns in `failures.py` and `hostmem/oom.py` read a failure's message. So that holds only what ended the process,
and nothing that it printed and outlived. In doubt it holds less: a plain error costs a restart, while a false verdict
of `oom` ends the run.
"""

import re
import signal
from collections.abc import Sequence

from grug.controller.failures import Failure
from grug.protocol import Exited

DIED_OF_SIGTERM = (-signal.SIGTERM, 128 + signal.SIGTERM)
_ABORTED = (-signal.SIGABRT, 128 + signal.SIGABRT)
_TRACEBACK = "Traceback (most recent call last):"
# The exception of a Python that only relays the failure of the program that it ran.
_RELAYED = re.compile(r"(subprocess\.)?CalledProcessError\b")

# C++ logs as `E0102 03:04:05.678 9 file.cc:10] ...`, or as `2026-01-02 03:04:05.678: E path/file.cc:10] ...`.
_NATIVE_LOG = r"(?:^{0}\d{{4}} |^\d{{4}}-[\d :.-]+: {0} ).*?\.(?:cc|h):\d+\]"
_FATAL = re.compile(
    _NATIVE_LOG.format("F") + r"|^terminate called|^LLVM ERROR|^Fatal Python error: (?!Aborted)|Assertion .* failed"
)
_NATIVE_ERROR = re.compile(_NATIVE_LOG.format("E"))
# What may be printed after the cause, while the process and its children wind down.
_AFTERMATH = re.compile(
    _NATIVE_LOG.format("[IW]") + r"|\bNCCL (WARN|INFO)\b|^\S.*:\d+: \w*Warning: |^Exception ignored"
    r"|^-+$|^For simplicity, JAX has removed|^Set the environment variable HYDRA_FULL_ERROR"
    r"|\bAborted\s*(\(core dumped\).*)?$"
)
# A log line of a level at which the program goes on, or one that says that it does. XLA's allocators log each refusal
# of the driver's as an error, and then ask for less.
_OUTLIVED = re.compile(
    r"^[IW]\d{4} |^[^A-Za-z]*(?:[\w.-]+\W+)?(?:DEBUG|INFO|WARN|WARNING)\b|^\W*(?i:warning|warn|info|note)\b"
    r"|^[\w.]*Warning: |(?i:not a failure|\bretrying\b|\bwill retry\b|\bfalling back\b|\bcontinuing\b)"
    r"|\.cc:\d+\] (?i:failed to alloc|could not allocate)"
)
# The lines of XLA's reports of memory, and of its statuses, that are not indented.
_REPORT_HEADING = re.compile(
    r"BufferAssignment |Peak buffers:|Total \w+ usage|Output size |Program \w+ requirement|Largest program allocations"
    r"|=== Source Location Trace|\S+\.(cc|h):\d+$|absl::Status: |RPC: |Additional GRPC error|:[A-Z_]+:"
)


def from_exit(exited: Exited) -> Failure:
    """A failure that is known only from outside."""
    code = exited.returncode or 0
    if exited.killed_for_memory:
        return Failure("oom", "SIGKILL", memory="kernel")
    names = {number.value: number.name for number in signal.Signals}
    how = f"killed by {names.get(-code, f'signal {-code}')}" if code < 0 else f"exited with code {code}"
    cause = _cause(code, exited.uncaught, _statements(exited.last_lines))
    return Failure("killed" if code < 0 else "error", f"{how}: {cause}" if cause else how)


def _cause(code: int, uncaught: str | None, statements: Sequence[str]) -> str:
    if code in _ABORTED:
        # A dump of the stack follows the fatal line.
        fatal = [each for each in statements if _FATAL.search(each)]
        return uncaught or _one_line(fatal[-1] if fatal else _last_words(statements))
    if code < 0 or code - 128 in (signal.SIGKILL, signal.SIGSEGV, signal.SIGBUS, signal.SIGTERM):
        # A signal comes unannounced, also to a process behind a shell.
        return ""
    if uncaught is not None and not _RELAYED.match(uncaught):
        return uncaught
    return _one_line(_last_words(statements))


def _last_words(statements: Sequence[str]) -> str:
    """The last thing printed, unless it shows that the program was going on."""
    said = [each for each in statements if not _AFTERMATH.search(each.partition("\n")[0])]
    last = said[-1] if said else ""
    # C++ also logs errors as it is torn down after an exception.
    while said and _NATIVE_ERROR.search(said[-1]):
        said.pop()
    if not said or not said[-1].startswith(_TRACEBACK):
        return "" if _OUTLIVED.search(last.partition("\n")[0]) else last
    exception = _exception(said[-1])
    if _RELAYED.match(exception):
        return _last_words(said[:-1]) or exception
    if len(said) > 2 and said[-2].startswith("The above exception was the direct cause"):
        return f"{exception} (from {_exception(said[-3])})"
    return exception


def _statements(lines: Sequence[str]) -> list[str]:
    """The lines, with those of one traceback, warning or report joined."""
    statements: list[list[str]] = []
    in_traceback = False
    for line in lines:
        indented = line[:1].isspace()
        if not statements and indented:
            # The start of it is no longer among the last lines.
            in_traceback = any(each.startswith('  File "') for each in lines[:4])
            statements.append([_TRACEBACK, line] if in_traceback else [line])
        elif line == _TRACEBACK:
            # That of an exception in a finalizer belongs to the line that says so.
            if statements and statements[-1][-1].startswith("Exception ignored"):
                statements[-1].append(line)
            else:
                statements.append([line])
            in_traceback = True
        elif statements and (indented or in_traceback or _REPORT_HEADING.match(line)):
            statements[-1].append(line)
            in_traceback &= indented
        else:
            statements.append([line])
    return ["\n".join(each) for each in statements]


def _exception(traceback: str) -> str:
    """What follows the frames."""
    found = re.search(r"\n(\S.*)", traceback, re.DOTALL) if traceback.startswith(_TRACEBACK) else None
    return found[1] if found else traceback


def _one_line(statement: str) -> str:
    return " ".join(statement.split())[:1000]
