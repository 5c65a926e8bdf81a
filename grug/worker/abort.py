"""How a rank leaves after an error."""

import os
import sys
import traceback
from collections.abc import Callable
from typing import NoReturn

from grug.errors import EXIT_FAILED, ConfigError, GrugError, LaunchError, RunFailed
from grug.protocol import Failed, FailureKind
from grug.worker.link import Link


def abort(
    link: Link, error: BaseException, step: int | None = None, linger: Callable[[], None] = lambda: None
) -> NoReturn:
    """Report the error, and skip the orderly exit in which JAX would wait for peers that wait for this rank.

    `linger` lets a save that is under way end. The launcher decides for how long.
    """
    kind: FailureKind
    if isinstance(error, GrugError):
        kind = "config" if isinstance(error, ConfigError) else "launch" if isinstance(error, LaunchError) else "error"
        message = str(error)
    else:
        traceback.print_exception(error)
        kind, message = "error", f"{type(error).__name__}: {error}".removesuffix(": ")
    try:
        try:
            sys.stdout.flush()
            sys.stderr.flush()
        finally:
            link.send(Failed(kind, message[:4000], final=isinstance(error, RunFailed), step=step))
        linger()
    finally:
        os._exit(EXIT_FAILED)
