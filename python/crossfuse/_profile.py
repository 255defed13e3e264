"""Seeing what compiled functions run."""

from __future__ import annotations

import collections
import contextlib
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from crossfuse import _native


@dataclass(frozen=True)
class Fallback:
    """An operator that ran in PyTorch although it is no matmul, convolution or attention."""

    op: str
    reason: str

    def __str__(self) -> str:
        return f"{self.op}: {self.reason}"


@dataclass(eq=False)
class Profile:
    """What ran, in order."""

    launches: list[_native.Launch] = field(default_factory=list)
    fallbacks: list[Fallback] = field(default_factory=list)

    def __str__(self) -> str:
        lines = [f"launches: {len(self.launches)}"]
        for launch in self.launches:
            where = launch.device + (" (simulated)" if launch.simulated else "")
            traffic = f"reads {launch.bytes_read:,} bytes, writes {launch.bytes_written:,}"
            lines.append(f"  {launch.name} on {where}: {traffic}")
        lines.append(f"fallbacks: {len(self.fallbacks)}")
        lines += [f"  {n} x {what}" for what, n in collections.Counter(self.fallbacks).items()]
        return "\n".join(lines)


_lock = threading.Lock()
_open: list[Profile] = []


def record(launches: Sequence[_native.Launch], fallbacks: Sequence[Fallback]) -> None:
    for each in tuple(_open):
        each.launches += launches
        each.fallbacks += fallbacks


@contextlib.contextmanager
def profile() -> Iterator[Profile]:
    """Records the launches and fallbacks of every thread while it is open. Profiles may nest."""
    result = Profile()
    with _lock:
        _open.append(result)
        _native.set_recorder(record)
    try:
        yield result
    finally:
        with _lock:
            _open.remove(result)
            if not _open:
                _native.set_recorder(None)
