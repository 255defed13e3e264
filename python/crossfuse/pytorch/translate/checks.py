"""The errors that eager's kernels raise for their data, which must survive dead code's removal."""

from __future__ import annotations

from torch.fx import Node

from crossfuse._native import DType, Graph, Value
from crossfuse.pytorch.translate import labels


class Checks:
    """Values that a graph computes only for their faults, as outputs that nobody looks at."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._checks: list[tuple[Value, Value | None]] = []

    def add(self, faulting: Value, unless_computed: Value | None = None) -> None:
        """It is left out if another value, which has the same faults, is computed in full."""
        g = self._graph
        self._checks.append((g.any(faulting, range(len(g.shape(faulting)))), unless_computed))

    def require(self, node: Node, holds: Value, message: str) -> None:
        """Makes the run an error of `node`'s unless every element holds."""
        g = self._graph
        fails = g.cast(g.apply("not", g.all(holds, range(len(g.shape(holds))))), DType.i64)
        labels.attach(g, node, message)
        self.add(g.gather(g.full([1], 0, DType.bool), [fails], [0]))
        labels.attach(g, node)

    def add_outputs(self) -> None:
        """After the graph's own, so that their positions stay."""
        computed = self._graph.fully_computed() if self._checks else []
        for check, other in self._checks:
            if other is None or not computed[other.id]:
                self._graph.output(check)
