"""The exceptions that Crossfuse raises. Each is also the built-in one that PyTorch would raise."""

from pathlib import Path


class Error(RuntimeError):
    """The base of them all."""


class InvalidArgumentError(Error, ValueError):
    """A graph, an option or an argument is malformed."""


class OutOfRangeError(Error, IndexError):
    """A kernel met an index out of range, or divided an integer by zero."""


class OutOfMemoryError(Error, MemoryError):
    """A device has no room."""


class MismatchError(Error):
    """Under the `check` option, a device's result differs from the reference's."""

    def __init__(self, message: str, case: Path | None = None) -> None:
        super().__init__(message)
        self.case = case  # The file that repeats the run.


class OverlapError(Error):
    """An input that is updated shares memory with another. Nothing has been changed."""


class UnavailableError(Error):
    """A plugin, its driver or a device is missing."""


class UnsupportedError(Error, NotImplementedError):
    """Something is valid, but Crossfuse cannot run it."""
