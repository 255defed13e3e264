"""The exceptions that Crossfuse raises. Each is also the built-in one that PyTorch would raise."""


class Error(RuntimeError):
    """The base of them all."""


class InvalidArgumentError(Error, ValueError):
    """A graph, an option or an argument is malformed."""


class OutOfRangeError(Error, IndexError):
    """A kernel met an index out of range, or divided an integer by zero."""


class OutOfMemoryError(Error, MemoryError):
    """A device has no room."""


class UnavailableError(Error):
    """A plugin, its driver or a device is missing."""


class UnsupportedError(Error, NotImplementedError):
    """Something is valid, but Crossfuse cannot run it."""
