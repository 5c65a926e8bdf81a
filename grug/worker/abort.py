"""How a rank leaves after an error."""

import os
import sys
import traceback
from collections.abc import Callable
from typing import NoReturn

from grug.errors import EXIT_FAILED, ConfigError, GrugError, LaunchError, RunFailed, StorageError
from grug.protocol import Failed, FailureKind
from grug.worker.link import Link


def abort(
    link: Link, error: BaseException, step: int | None = None, wait_for_save: Callable[[], None] = lambda: None
) -> NoReturn:
    """Report the error, and skip the orderly exit in which JAX would wait for peers that wait for this rank.

    `wait_for_save` lets a save that is under way end. The launcher kills this process if that takes too long.
    """
    if isinstance(error, GrugError):
        message = str(error)
    else:
        traceback.print_exception(error)
        message = f"{type(error).__name__}: {error}".removesuffix(": ")
    try:
        try:
            sys.stdout.flush()
            sys.stderr.flush()
        finally:
            link.send(Failed(_failure_kind(error), message[:4000], final=isinstance(error, RunFailed), step=step))
        wait_for_save()
    finally:
        os._exit(EXIT_FAILED)


def _failure_kind(error: BaseException) -> FailureKind:
    if isinstance(error, ConfigError):
        return "config"
    if isinstance(error, StorageError):
        return "storage"
    return "launch" if isinstance(error, LaunchError) else "error"
