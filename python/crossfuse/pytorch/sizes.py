"""PyTorch's symbolic integers as Crossfuse's.

Nothing here, or anywhere in the importer, compares SymInts: that would add a guard, and a backward
graph is compiled after the guards are final.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import sympy
import torch
from torch.utils._sympy import functions

from crossfuse._native import Expr, Graph, Wiring
from crossfuse.pytorch.values import Untranslatable

LOWEST, HIGHEST = -(2**63), 2**63 - 1
Extract = Callable[[Any], int] | None

_FOLDS: dict[tuple[type, ...], Callable[[Expr, Expr], Expr]] = {
    (sympy.Add,): operator.add,
    (sympy.Mul,): operator.mul,
    (functions.FloorDiv,): operator.floordiv,
    (functions.Mod, functions.PythonMod, sympy.Mod): operator.mod,
    (functions.Max, sympy.Max): Expr.max,
    (functions.Min, sympy.Min): Expr.min,
}


def formula(size: int | torch.SymInt) -> sympy.Expr:
    return size.node.expr if isinstance(size, torch.SymInt) else sympy.Integer(size)


def hint(size: int | torch.SymInt) -> int | None:
    """Its value in the call that was traced, unless that depends on data."""
    value = size.node.hint if isinstance(size, torch.SymInt) else size
    return value if isinstance(value, int) else None


def dim_order(meta: torch.Tensor) -> list[int]:
    """Its dims from the outermost, in the call that was traced."""
    return sorted(range(meta.dim()), key=lambda dim: -(hint(meta.stride(dim)) or 0))


def overlaps_itself(meta: torch.Tensor) -> bool:
    """Whether two elements may share an address, other than by expansion."""
    if meta.layout != torch.strided or meta.is_nested:
        return False
    dims = [(hint(meta.stride(d)) or 0, hint(meta.shape[d]) or 0) for d in range(meta.dim())]
    walked = sorted((stride, size) for stride, size in dims if stride > 0 and size > 1)
    return any(outer < inner * size for (inner, size), (outer, _) in itertools.pairwise(walked))


def is_dense(meta: torch.Tensor, order: Sequence[int]) -> bool:
    """Whether its elements fill their memory, with the dims in this order from the outermost."""

    def unless_empty(expr: sympy.Expr) -> sympy.Expr:
        """PyTorch's strides have Max(1, size), which is the size if there are any elements."""
        return expr.replace(
            lambda e: e.func is functions.Max and len(e.args) == 2 and 1 in e.args,
            lambda e: e.args[0] * e.args[1],
        )

    expected = sympy.Integer(1)
    for dim in reversed(order):
        size, stride = formula(meta.shape[dim]), formula(meta.stride(dim))
        if size != 1 and unless_empty(stride - expected).expand() != 0:
            return False
        expected *= size
    return True


class Sizes:
    """Adds a symbol to the graph for each of PyTorch's, when it is first needed."""

    def __init__(self, graph: Graph, wiring: Wiring) -> None:
        self._graph = graph
        self._wiring = wiring
        self._sources: dict[sympy.Expr, tuple[torch.SymInt, int, Extract]] = {}
        self._converted: dict[sympy.Expr, Expr] = {}
        self._assumed: set[Expr] = set()
        self._count = 0

    def offer(self, size: int | torch.SymInt, slot: int, extract: Extract = None) -> None:
        """Notes where a call's arguments hold this integer. The first offer is the one taken."""
        if isinstance(size, torch.SymInt) and not isinstance(size.node.hint, torch.SymInt):
            self._sources.setdefault(formula(size), (size, slot, extract))

    def new_symbol(self, slot: int, extract: Extract, low: int = 0, high: int = HIGHEST) -> Expr:
        symbol = self._graph.symbol(f"s{self._count}", low, high)
        self._wiring.add_symbol(slot, extract)
        self._count += 1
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
        if non_negative not in self._assumed:
            self._assumed.add(non_negative)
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

    def many(self, sizes: Iterable[int | torch.SymInt]) -> list[Expr]:
        return [self.one(size) for size in sizes]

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
        bounds = size.node.shape_env.bound_sympy(expr)
        low = int(bounds.lower) if isinstance(bounds.lower, sympy.Integer) else LOWEST
        high = int(bounds.upper) if isinstance(bounds.upper, sympy.Integer) else HIGHEST
        return self.new_symbol(slot, extract, max(low, LOWEST), min(high, HIGHEST))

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
