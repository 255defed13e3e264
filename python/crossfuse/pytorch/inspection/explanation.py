"""What `explain` returns."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from dataclasses import dataclass, field

from crossfuse._native import Launch
from crossfuse._profile import Profile
from crossfuse.pytorch.inspection import page
from crossfuse.pytorch.inspection.page import Cell, Table, duration


@dataclass(frozen=True)
class Place:
    """Where something is in the user's program. A field that is not known is empty."""

    module: str = ""  # Its path, as `named_modules` gives it.
    module_type: str = ""
    source: str = ""  # Such as "model.py:41".
    code: str = ""

    def __str__(self) -> str:
        return ", ".join(filter(None, (self.module or self.module_type, self.source)))

    def cells(self, others: Sequence[str] = ()) -> list[Cell]:
        return [Cell(self.module, self.module_type, more=others), Cell(self.source, self.code)]


@dataclass(frozen=True)
class Kernel:
    """One launch. Its place is that of its heaviest op. A simulated device gives no times."""

    name: str  # As in PyTorch's profiler.
    launch: Launch
    place: Place
    backward: bool  # Whether autograd ran it.
    boundary: str  # Why it was not fused with the launch that feeds it, if one does.
    seconds: float | None = None
    roofline_seconds: float | None = None  # What it would take at the device's best rates.
    limit: str = ""  # Which of those decides: "memory" or "arithmetic".

    @property
    def roofline_share(self) -> float | None:
        """It can pass 1 if the operands stay in a cache."""
        return (self.roofline_seconds or 0) / self.seconds if self.seconds else None

    @property
    def lost_seconds(self) -> float:
        return max((self.seconds or 0) - (self.roofline_seconds or 0), 0)


@dataclass(frozen=True)
class Call:
    """An op that a compiled graph left to PyTorch. It is timed once, in its first run."""

    op: str
    place: Place
    seconds: float
    fallback: str | None  # The reason, unless it is a library's product or the like.


@dataclass(frozen=True)
class GraphBreak:
    source: str
    reason: str


@dataclass(frozen=True)
class Uncompiled:
    """The ops of one line that ran outside every compiled graph."""

    place: Place
    ops: dict[str, int]  # How often each ran.

    def describe_ops(self) -> str:
        return ", ".join(op if n == 1 else f"{n} x {op}" for op, n in self.ops.items())


@dataclass(eq=False, repr=False)
class Explanation(Profile):
    """A profile of one call, with what it cost and what was not compiled."""

    title: str = ""
    kernels: list[Kernel] = field(default_factory=list)  # Those that lose the most time first.
    calls: list[Call] = field(default_factory=list)  # The slowest first.
    graph_breaks: list[GraphBreak] = field(default_factory=list)
    uncompiled: list[Uncompiled] = field(default_factory=list)
    devices: list[str] = field(default_factory=list)  # Each described, with its best rates.

    def __str__(self) -> str:
        lines = [super().__str__()]
        if self.graph_breaks:
            lines.append(f"graph breaks: {len(self.graph_breaks)}")
            lines += [f"  {x.source}: {x.reason}" for x in self.graph_breaks]
        if self.uncompiled:
            lines.append(f"not compiled: {page.plural(self._uncompiled_ops(), 'op')}")
            lines += _first([f"  {x.place}: {x.describe_ops()}" for x in self.uncompiled])
        if timed := [group for group in self._groups() if group[0].seconds]:
            lines.append(f"time in kernels: {duration(self._kernel_seconds())}")
            lines.append(f"  {'lost':>8} {'time':>8} {'roofline':>8} {'launches':>8}  kernel")
            lines += _first([*map(_line, timed)])
        if self.calls:
            lines.append(f"time in PyTorch's ops: {duration(self._call_seconds())}")
            lines += _first([f"  {duration(x.seconds):>8}  {x.op}, {x.place}" for x in self.calls])
        return "\n".join(lines)

    __repr__ = __str__

    def html(self) -> str:
        """A whole page, which needs no other file and runs no script."""
        return page.document(f"Crossfuse: {self.title}", self._repr_html_())

    def _repr_html_(self) -> str:
        timed = any(kernel.seconds for kernel in self.kernels)
        lost = sum(kernel.lost_seconds for kernel in self.kernels)
        figures = {
            "launches": f"{len(self.launches):,}",
            "in kernels": duration(self._kernel_seconds() if timed else None),
            "lost to the roofline": duration(lost if timed else None),
            "in PyTorch's ops": duration(self._call_seconds()),
            "fallbacks": f"{len(self.fallbacks):,}",
            "graph breaks": f"{len(self.graph_breaks):,}",
            "ops not compiled": f"{self._uncompiled_ops():,}",
        }
        tables = [*self._problem_tables(), self._kernel_table(), *self._library_tables()]
        return page.report(self.title, self.devices, figures, tables)

    def _kernel_seconds(self) -> float:
        return sum(kernel.seconds or 0 for kernel in self.kernels)

    def _call_seconds(self) -> float:
        return sum(call.seconds for call in self.calls)

    def _uncompiled_ops(self) -> int:
        return sum(sum(x.ops.values()) for x in self.uncompiled)

    def _groups(self) -> list[list[Kernel]]:
        """The launches that repeat one line's work at one size, as a model's layers do."""
        groups = collections.defaultdict(list)
        for x in self.kernels:
            traffic = x.launch.bytes_read, x.launch.bytes_written, x.roofline_seconds
            groups[_short(x), x.place.source, x.launch.device, traffic].append(x)
        return sorted(groups.values(), key=lambda group: -sum(x.lost_seconds for x in group))

    def _problem_tables(self) -> list[Table]:
        fallbacks = collections.Counter(self.fallbacks)
        return [
            Table(
                "Graph breaks",
                "Nothing is fused across a break.",
                ["Source", "Reason"],
                [[Cell(x.source), Cell(x.reason)] for x in self.graph_breaks],
            ),
            Table(
                "Not compiled",
                "These ops ran one by one, outside every compiled graph.",
                ["Module", "Source", "Ops"],
                [[*x.place.cells(), Cell(x.describe_ops())] for x in self.uncompiled],
            ),
            Table(
                "Fallbacks",
                "Compiled graphs left these to PyTorch. Each splits a fusion in two.",
                ["Runs", "Op", "Reason"],
                [[Cell(str(n)), Cell(x.op), Cell(x.reason)] for x, n in fallbacks.items()],
                numbers=1,
            ),
        ]

    def _kernel_table(self) -> Table:
        groups, rows = self._groups(), []
        most = sum(x.lost_seconds for x in groups[0]) if groups else 0
        for group in groups:
            first, (lost, seconds, share) = group[0], _totals(group)
            traffic = f"reads {first.launch.bytes_read:,} bytes"
            traffic += f", writes {first.launch.bytes_written:,}"
            boundary = first.boundary and f"Not fused with its producer: {first.boundary}"
            others = dict.fromkeys(x.place.module for x in group)
            rows.append(
                [
                    Cell(duration(lost), bar=lost / most if lost and most else 0),
                    Cell(duration(seconds)),
                    Cell(share, first.limit),
                    Cell(str(len(group))),
                    Cell(_short(first), "\n".join(filter(None, (traffic, boundary)))),
                    *first.place.cells([*others][1:]),
                ]
            )
        return Table(
            "Kernels, by time lost",
            "A kernel's roofline is the longer of its bytes at the copy rate and its operations at "
            "the peak, and it loses whatever it takes beyond that. One whose operands stay in a "
            "cache can pass 100%. Times are totals over a row's launches.",
            ["Lost", "Time", "Roofline", "Launches", "Kernel", "Module", "Source"],
            rows,
            numbers=4,
        )

    def _library_tables(self) -> list[Table]:
        products = collections.Counter(self.products)
        return [
            Table(
                "PyTorch's ops inside compiled graphs",
                "Each was timed once, so a time includes whatever a library does on first use.",
                ["Time", "Op", "Module", "Source"],
                [
                    [Cell(duration(x.seconds)), Cell(x.op, x.fallback or ""), *x.place.cells()]
                    for x in self.calls
                ],
                numbers=1,
            ),
            Table(
                "Products",
                "Who computed each product, convolution and attention, and why.",
                ["Runs", "Product"],
                [[Cell(str(n)), Cell(str(x))] for x, n in products.items()],
                numbers=1,
            ),
        ]


def _short(kernel: Kernel) -> str:
    return kernel.name.removeprefix("crossfuse::") + " (backward)" * kernel.backward


def _totals(group: list[Kernel]) -> tuple[float | None, float | None, str]:
    """The time lost, the time, and the share of the roofline."""
    if not (seconds := sum(x.seconds or 0 for x in group)):
        return None, None, "-"
    share = sum(x.roofline_seconds or 0 for x in group) / seconds
    return sum(x.lost_seconds for x in group), seconds, f"{share:.0%}"


def _line(group: list[Kernel]) -> str:
    lost, seconds, share = _totals(group)
    figures = f"{duration(lost):>8} {duration(seconds):>8} {share:>8} {len(group):8}"
    return f"  {figures}  {_short(group[0])}, {group[0].place}".removesuffix(", ")


def _first(lines: list[str], most: int = 15) -> list[str]:
    rest = [f"  and {len(lines) - most} more, which html() has"]
    return lines if len(lines) <= most else lines[:most] + rest
