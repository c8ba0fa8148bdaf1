"""The exceptions that actline raises. Their messages are written for users."""

from os import PathLike


class ActlineError(Exception):
    """Base class of the errors that a user can fix."""


class UsageError(ActlineError, ValueError):
    """An option value that is invalid for any input."""


class DeviceMemoryError(ActlineError):
    """A GPU has too little free memory for the work."""


class InputError(ActlineError):
    """An input that cannot be used. `source` names it, and `cause` gives the reason."""

    def __init__(self, source: str | PathLike[str], cause: str) -> None:
        super().__init__(str(source), cause)
        self.source = str(source)
        self.cause = cause

    def __str__(self) -> str:
        return f"{self.source}: {self.cause}"


class DamagedInputError(InputError):
    """A video that could be read only in part. `partial` is the result for that part."""

    partial: object = None


def describe_error(error: BaseException) -> str:
    """Return the message of `error`, without its errno or file name."""
    return getattr(error, "strerror", None) or str(error) or type(error).__name__
