"""PyTorch's symbolic integers as Crossfuse's. No SymInts are compared, lest that add a guard."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterable
from typing import Any

import sympy
import torch

from crossfuse._native import Expr, Graph, Wiring
from crossfuse.pytorch.graphs import Untranslatable
from crossfuse.pytorch.tensors import HIGHEST, LOWEST, hint
from crossfuse.pytorch.torch_internals import formula, functions, traced_value, value_range

Extract = Callable[[Any], int] | None

_FOLDS: dict[tuple[type, ...], Callable[[Expr, Expr], Expr]] = {
    (sympy.Add,): operator.add,
    (sympy.Mul,): operator.mul,
    (functions.FloorDiv,): operator.floordiv,
    (functions.Mod, functions.PythonMod, sympy.Mod): operator.mod,
    (functions.Max, sympy.Max): Expr.max,
    (functions.Min, sympy.Min): Expr.min,
}
_TYPICAL_UNKNOWN = 32  # What a saved model's kernels are tuned for, if a size depends on data.


class Sizes:
    """Adds a symbol to the graph for each of PyTorch's, when it is first needed."""

    def __init__(
        self, graph: Graph, wiring: Wiring, arguments: list[Any], exported: bool = False
    ) -> None:
        """`arguments` are the traced ones, from which each call's symbols will be read.

        PyTorch traces a size as at least 2, but an `exported` graph is taken to hold for 1 too.
        """
        self._exported = exported
        self.examples: list[int] = []  # Each symbol's value in the traced call.
        self.slots: list[int] = []  # The argument that holds each symbol.
        self.names: dict[Any, str] = {}  # By PyTorch's formula.
        self._graph, self._wiring = graph, wiring
        self._sources: dict[sympy.Expr, tuple[torch.SymInt, int, Extract]] = {}
        self._converted: dict[sympy.Expr, Expr] = {}
        self.assumed: dict[Expr, None] = {}
        for slot, x in enumerate(arguments):
            self._offer(x, slot)
        for slot, x in enumerate(arguments):
            if isinstance(x, torch.Tensor) and x.layout == torch.strided:
                for dim, (size, stride) in enumerate(zip(x.shape, x.stride(), strict=True)):
                    self._offer(size, slot, operator.methodcaller("size", dim))
                    self._offer(stride, slot, operator.methodcaller("stride", dim))

    def _offer(self, size: int | torch.SymInt, slot: int, extract: Extract = None) -> None:
        """Notes where a call's arguments hold this integer. The first offer is the one taken."""
        if isinstance(size, torch.SymInt) and not isinstance(traced_value(size), torch.SymInt):
            self._sources.setdefault(formula(size), (size, slot, extract))

    def new_symbol(
        self,
        slot: int,
        extract: Extract,
        low: int = 0,
        high: int = HIGHEST,
        example: int = 0,
        key: Any = None,
    ) -> Expr:
        symbol = self._graph.symbol(
            self.names.setdefault(object() if key is None else key, f"s{len(self.names)}"),
            low,
            high,
        )
        self.slots.append(slot)
        self._wiring.add_symbol(slot, extract)
        self.examples.append(example)
        return symbol

    def one(self, size: int | torch.SymInt) -> Expr:
        if isinstance(size, int) and LOWEST <= size <= HIGHEST:
            return Expr(int(size))
        return self.convert(formula(size))

    def integer(self, number: int | torch.SymInt) -> Expr | None:
        """A Python integer, unless only Python can compute it: its own have no limit."""
        try:
            expr = self.one(number)
        except Untranslatable:
            return None
        if not formula(number).is_Atom:
            self.assume(expr.max(-expr))
        return expr

    def assume(self, non_negative: Expr) -> None:
        """PyTorch takes any call in which this is negative, or a part of it leaves 64 bits."""
        if non_negative not in self.assumed:
            self.assumed[non_negative] = None
            self._wiring.add_precondition(non_negative)

    def _magnitude(self, expr: sympy.Expr) -> int:
        """A bound on the expression and its parts, in the call that was traced."""
        if isinstance(expr, sympy.Integer):
            return abs(int(expr))
        if expr.is_Symbol:
            return max(abs(hint(self._sources[expr][0]) or 1), 1) if expr in self._sources else 1
        parts = [self._magnitude(part) for part in expr.args]
        if isinstance(expr, sympy.Pow | functions.PowByNatural):
            return int(parts[0] ** min(parts[1], 64))
        if isinstance(expr, sympy.Mul):
            return math.prod(parts)
        return sum(parts) if isinstance(expr, sympy.Add) else max(parts, default=1)

    def has_sizes_for(self, formula: sympy.Basic) -> bool:
        """Whether all of its symbols are already the graph's."""
        return bool(formula.free_symbols <= self._converted.keys())

    def describe(self, formula: sympy.Basic) -> str:
        """With the graph's names for its symbols."""
        return str(formula.xreplace({x: sympy.Symbol(self.names[x]) for x in formula.free_symbols}))

    def many(self, sizes: Iterable[int | torch.SymInt]) -> list[Expr]:
        return [self.one(size) for size in sizes]

    def layout(self, meta: torch.Tensor) -> tuple[list[Expr], list[Expr]]:
        return self.many(meta.shape), self.many(meta.stride())

    def convert(self, expr: sympy.Expr) -> Expr:
        if expr not in self._converted:
            try:
                self._converted[expr] = self._from_parts(expr)
            except Untranslatable:
                # A backward graph may be given a product, say, and not its factors.
                if expr not in self._sources:
                    raise
                self._converted[expr] = self._from_source(expr)
        return self._converted[expr]

    def _from_source(self, expr: sympy.Expr) -> Expr:
        size, slot, extract = self._sources[expr]
        lower, upper = value_range(size)
        low = int(lower) if isinstance(lower, sympy.Integer) else LOWEST
        high = int(upper) if isinstance(upper, sympy.Integer) else HIGHEST
        example, high = hint(size), min(high, HIGHEST)
        low = 1 if self._exported and low == 2 and example is not None else max(low, LOWEST)
        if example is None:
            example = max(min(_TYPICAL_UNKNOWN, high), low)
        return self.new_symbol(slot, extract, low, high, example, expr)

    def _from_parts(self, expr: sympy.Expr) -> Expr:
        if isinstance(expr, sympy.Integer) and LOWEST <= int(expr) <= HIGHEST:
            return Expr(int(expr))
        if self._magnitude(expr) > HIGHEST:
            raise Untranslatable(f"{expr} does not fit in 64 bits")
        parts = expr.args
        if isinstance(expr, sympy.Symbol):
            raise Untranslatable("a size depends on data")
        for kinds, fold in _FOLDS.items():
            if isinstance(expr, kinds):
                return functools.reduce(fold, map(self.convert, parts))
        if isinstance(expr, sympy.Pow | functions.PowByNatural):
            base, power = parts
            if isinstance(power, sympy.Integer) and 0 < int(power) <= 16:
                return functools.reduce(operator.mul, [self.convert(base)] * int(power))
        if isinstance(expr, sympy.Abs):
            return self.convert(parts[0]).max(-self.convert(parts[0]))
        if isinstance(expr, functions.Identity):
            return self.convert(parts[0])
        ratio = parts[0] if expr.func in (functions.CeilToInt, functions.FloorToInt) else None
        if ratio is not None and ratio.func is functions.IntTrueDiv:
            top, bottom = map(self.convert, ratio.args)
            return -(-top // bottom) if isinstance(expr, functions.CeilToInt) else top // bottom
        raise Untranslatable(f"the size {expr} is no integer expression that Crossfuse has")
