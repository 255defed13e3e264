"""The steps of a graph that a Python function runs, in either front end."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from crossfuse._native import DType, Expr, Graph, SlotRef, Value, Wiring
from crossfuse._profile import Fallback


class Schema(NamedTuple):
    """An ATen op's call, as python/native/operator.h takes it."""

    name: str
    overload: str
    arguments: list[tuple[str, Any]]
    results: str
    attempt: Callable[..., tuple[Any, bool]]


@dataclass(eq=False)
class Call:
    """The Python half of a graph's call. Its arguments hold references and Exprs."""

    value: Value  # No node's, if it is made after the graph has run.
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)
    fallback: Fallback | None = None
    may_alias: bool = True  # What it returns may be a view of an operand.
    schema: Schema | None = None  # If it may go through the stable C interface.
    results: list[int] = field(default_factory=list)
    kept: SlotRef | None = None  # Where the object that it returns is put.

    def result(
        self, graph: Graph, index: int, dtype: DType, shape: Sequence[Expr], strides: Sequence[Expr]
    ) -> Value:
        self.results.append(index)
        return graph.result(self.value, index, dtype, shape, strides)

    def add_to(self, wiring: Wiring) -> None:
        keep = self.kept.index if self.kept else None
        call = self.function, self.args, self.kwargs
        wiring.add_call(*call, self.results, keep, self.fallback, self.may_alias, self.schema)
