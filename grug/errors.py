"""The errors that grug shows without a traceback, and the exit code of each outcome."""

EXIT_FINISHED = 0
EXIT_FAILED = 1
EXIT_BAD_CONFIG = 2
EXIT_NOT_LAUNCHED = 3
EXIT_STOPPED = 75


class GrugError(Exception):
    """An error whose message names the place, the cause and the fix."""

    exit_code = EXIT_FAILED


class ConfigError(GrugError):
    """The config or the command line is wrong. Holds every problem found, one per line."""

    exit_code = EXIT_BAD_CONFIG

    def __init__(self, *problems: str) -> None:
        super().__init__(*problems)
        self.problems = problems

    def __str__(self) -> str:
        return "\n".join(self.problems)


class NotHere(ConfigError):
    """This machine lacks a file, a right or a package that a cluster's nodes may have."""


class LaunchError(GrugError):
    """The workers could not be started as planned."""

    exit_code = EXIT_NOT_LAUNCHED


class RunFailed(GrugError):
    """The run started and then failed."""


class NonFinite(RunFailed):
    """A step gave NaN or infinity."""


class StorageError(GrugError):
    """Storage refused or did not answer. It does not mean that the stored data is corrupt.

    A `passing` fault may go away by itself, as throttling or an outage does. Any other needs a person.
    """

    def __init__(self, message: str, passing: bool = False) -> None:
        super().__init__(message)
        self.passing = passing
