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


@dataclass(frozen=True)
class Product:
    """A product of [m, k] and [k, n] matrices, and whether it ran in a generated kernel.

    The sizes are those of the call that it was compiled in, and None where they depend on data.
    """

    op: str
    dtype: str
    m: int | None
    n: int | None
    k: int | None
    generated: bool
    reason: str

    def __str__(self) -> str:
        m, n, k = ("?" if size is None else size for size in (self.m, self.n, self.k))
        who = "generated" if self.generated else "PyTorch's library"
        return f"{self.op} of {self.dtype} [{m}, {k}] x [{k}, {n}]: {who}, since {self.reason}"


@dataclass(eq=False)
class Profile:
    """What ran, in order."""

    launches: list[_native.Launch] = field(default_factory=list)
    fallbacks: list[Fallback] = field(default_factory=list)
    products: list[Product] = field(default_factory=list)
    copies: list[_native.Copy] = field(default_factory=list)

    def __str__(self) -> str:
        lines = [f"launches: {len(self.launches)}"]
        for launch in self.launches:
            where = launch.device + (" (simulated)" if launch.simulated else "")
            traffic = f"reads {launch.bytes_read:,} bytes, writes {launch.bytes_written:,}"
            lines.append(f"  {launch.name} on {where}: {traffic}")
        if self.products:
            lines.append(f"products: {len(self.products)}")
            lines += [f"  {n} x {what}" for what, n in collections.Counter(self.products).items()]
        if self.copies:
            lines.append(f"copies: {len(self.copies)}")
            for to_device, place in (True, "device"), (False, "host"):
                sizes = [copy.bytes for copy in self.copies if copy.to_device == to_device]
                lines.append(f"  {len(sizes)} to the {place}: {sum(sizes):,} bytes")
        lines.append(f"fallbacks: {len(self.fallbacks)}")
        lines += [f"  {n} x {what}" for what, n in collections.Counter(self.fallbacks).items()]
        return "\n".join(lines)


_lock = threading.Lock()
_open: list[Profile] = []


def record(
    launches: Sequence[_native.Launch],
    fallbacks: Sequence[Fallback],
    products: Sequence[Product] = (),
    copies: Sequence[_native.Copy] = (),
) -> None:
    for each in tuple(_open):
        each.launches += launches
        each.fallbacks += fallbacks
        each.products += products
        each.copies += copies


@contextlib.contextmanager
def profile() -> Iterator[Profile]:
    """Records what every thread runs while it is open. Profiles may nest."""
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
