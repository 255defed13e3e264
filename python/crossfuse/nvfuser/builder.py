"""Plays a definition's steps into a native graph."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import torch

from crossfuse._calls import Call
from crossfuse._native import DType, Expr, Graph, Value
from crossfuse._products import Chooser
from crossfuse.errors import InvalidArgumentError, UnsupportedError
from crossfuse.nvfuser import dtypes
from crossfuse.nvfuser.handles import Handle
from crossfuse.pytorch.tensors import FLOATS, HIGHEST, LOWEST, NARROW_FLOATS, NUMBER_DTYPES

Function = TypeVar("Function", bound=Callable[..., Any])
SEED = -1

# Each takes a Builder and the op's arguments, and returns a Term, or a tuple or list of them.
OPS: dict[str, Callable[..., Any]] = {}


@dataclasses.dataclass(frozen=True, eq=False)
class Term:
    """What a handle stands for in one graph."""

    value: Value
    is_tensor: bool = True
    is_input: bool = False
    size: Expr | None = None  # An integer or bool scalar that is known before the run starts.
    number: float | None = None  # A float scalar that is a constant.
    sources: frozenset[int] = frozenset()  # The scalar inputs that a scalar is computed from.
    stride_order: Sequence[int] = ()  # Asked for, in case it becomes an output.
    permutes: tuple[Value, Sequence[int]] | None = None  # A library can read that value in place.
    # A type that graphs lack. `value` then holds the real part, or the codes.
    carried: torch.dtype | None = None
    imag: Value | None = None
    pairs: Value | None = None  # A complex input as it lies in memory.

    @property
    def memory(self) -> Value:
        """Of an input."""
        return self.pairs or self.value


Operand = Term | float
Size = Term | int


class InexpressibleSizeError(UnsupportedError):
    """A size that is no Expr of this graph's symbols, as one that passes through floats is not."""

    def __init__(self, message: str, term: int) -> None:
        super().__init__(message)
        self.term = term  # Its index among the builder's.


@dataclasses.dataclass(frozen=True)
class Input:
    dtype: DType
    shape: tuple[int, ...] | None  # None for a scalar. An extent of -1 is any.
    carried: torch.dtype | None = None


@dataclasses.dataclass(frozen=True)
class Step:
    name: str
    function: Callable[..., Any]
    args: Sequence[Any]
    kwargs: Mapping[str, Any]


def op(names: str, **renamed: str) -> Callable[[Function], Function]:
    """Enters a function in OPS. `renamed` maps keywords of other dialects to its parameters."""

    def register(function: Function) -> Function:
        def call(*args: Any, **kwargs: Any) -> Any:
            return function(*args, **{renamed.get(key, key): x for key, x in kwargs.items()})

        OPS.update(dict.fromkeys(names.split(), call))
        return function

    return register


def product(sizes: Iterable[Expr]) -> Expr:
    return functools.reduce(Expr.__mul__, sizes, Expr(1))


class Builder:
    """One graph in the making. `make_input` gives the Term of the input at a position.

    A sketch is built while the script runs, without inputs. It is never compiled: it tells ranks
    and types, finds a mistake at its line, and notes which scalar inputs decide sizes.
    """

    def __init__(
        self,
        make_input: Callable[[Builder, int], Term],
        *,
        sketch: bool = False,
        standalone: bool = False,
        products: Chooser | None = None,
    ) -> None:
        self.g = Graph()
        self.make_input = make_input
        self.standalone = standalone  # The graph must run without PyTorch.
        self.products = products or Chooser(preference="generated")
        self.terms: list[Term] = []  # By their handles' indices.
        self.scalars: list[int] = []  # The position of each among the inputs, or SEED.
        self.calls: list[Call] = []
        self.outputs: list[Term] = []
        self.homes: dict[Term, Term] = {}  # From an aliased output to its input.
        self.updated: set[int] = set()  # The ids of inputs.
        self.sizing: set[int] = set()
        self.given_sizes: dict[int, Expr] = {}  # What the host computes, by the terms' indices.
        self.seed: Value | None = None
        self._sketch = sketch
        self._draws = 0
        self._symbols = 0

    def play(self, step: Step) -> Any:
        """Returns what the step's function does, and appends its results to `terms`."""
        try:
            kwargs = {key: self._resolve(x) for key, x in step.kwargs.items()}
            results = step.function(self, *self._resolve(step.args), **kwargs)
        except UnsupportedError as error:
            error.args = (f"{step.name}: {error}",)
            raise
        except (TypeError, ValueError) as error:
            raise InvalidArgumentError(f"{step.name}: {error}") from None
        self.terms += [results] if isinstance(results, Term) else results or []
        return results

    def _resolve(self, argument: Any) -> Any:
        if isinstance(argument, list | tuple):
            return [self._resolve(item) for item in argument]
        return self.terms[argument.index] if isinstance(argument, Handle) else argument

    def scalar(self, dtype: DType, position: int) -> Value:
        self.scalars.append(position)
        return self.g.scalar(dtype, "seed" if position == SEED else f"in{position}")

    def input(self, declared: Input, shape: Sequence[Expr], name: str) -> Term:
        g, carried = self.g, declared.carried
        if not (carried and carried.is_complex):
            return Term(g.input(declared.dtype, shape, name), is_input=True, carried=carried)
        pairs = g.input(declared.dtype, [*shape, 2], name)
        real, imag = (g.reshape(g.narrow(pairs, len(shape), i, 1, 1), shape) for i in (0, 1))
        return Term(real, is_input=True, carried=carried, imag=imag, pairs=pairs)

    def packed(self, term: Term) -> Value:
        """Complex numbers gain a last dim of 2."""
        if not term.imag:
            return term.value
        shape = self.g.shape(term.value)
        parts = [self.g.reshape(x, [*shape, 1]) for x in (term.value, term.imag)]
        return self.g.cat(parts, len(shape))

    def symbol(self, low: int, high: int = HIGHEST) -> Expr:
        self._symbols += 1
        return self.g.symbol(f"s{self._symbols}", low, high)

    def next_seed(self) -> Value:
        """A key for one random op. Each run is given one seed, as an input of its own."""
        if self.seed is None:
            self.seed = self.make_input(self, SEED).value
        self._draws += 1
        return self.g.apply("add", self.seed, self._draws)

    def finish(self) -> None:
        """Adds the outputs. One that is an input, or was written to one, is that input itself."""
        for term in self.outputs:
            home = self.homes.get(term, term)
            self.g.output(home.memory if home.is_input else self._laid_out(term))

    def _laid_out(self, term: Term) -> Value:
        shape = self.g.shape(term.value)
        pairs = list(zip(term.stride_order or range(len(shape))[::-1], shape, strict=True))
        pairs += [(-1, Expr(2))] if term.imag else []
        strides = [product(n.max(1) for inner, n in pairs if inner < place) for place, _ in pairs]
        return self.g.materialize(self.packed(term), strides)

    def update(self, target: Operand, value: Value) -> None:
        if not isinstance(target, Term) or not target.is_input:
            raise InvalidArgumentError("only a tensor input can be written to")
        self.g.update(target.memory, self.g.cast(value, self.dtype(target)))
        self.updated.add(target.memory.id)

    # Reading arguments.

    def term(self, x: Operand, dtype: DType | None = None) -> Term:
        """Makes a constant of a Python number."""
        if isinstance(x, Term):
            return x
        if isinstance(x, complex):
            real, imag = (self.g.full([], part, DType.f64) for part in (x.real, x.imag))
            return Term(real, is_tensor=False, carried=torch.complex128, imag=imag)
        own = next((d for kind, d in NUMBER_DTYPES.items() if isinstance(x, kind)), None)
        if own is None:
            raise InvalidArgumentError(f"{x!r} is not a tensor, a scalar or a number")
        dtype = dtype or own
        value = self.g.full([], x, dtype)
        if dtype in FLOATS:
            return Term(value, is_tensor=False, number=x)
        size = Expr(int(bool(x) if dtype == DType.bool else x)) if own != DType.f64 else None
        return Term(value, is_tensor=False, size=size)

    def tensor(self, x: Operand) -> Value:
        if not isinstance(x, Term) or not x.is_tensor:
            raise InvalidArgumentError("an argument that must be a tensor is not one")
        return x.value

    def shape(self, x: Operand) -> list[Expr]:
        return self.g.shape(self.tensor(x))

    def dtype(self, x: Operand) -> DType:
        return self.g.dtype(self.term(x).value)

    def cast(self, x: Operand, dtype: DType) -> Value:
        return self.g.cast(self.term(x).value, dtype)

    def size(self, x: Size) -> Expr:
        if not isinstance(x, Term):
            return Expr(x.__index__()) if hasattr(x, "__index__") else self.size(self.term(x))
        if x.is_tensor:
            raise InvalidArgumentError("a size must be a scalar")
        self.sizing |= x.sources
        if x.size is not None:
            return x.size
        if x.number is not None and abs(x.number) <= HIGHEST:
            return Expr(int(x.number))
        if self._sketch:
            return self.symbol(LOWEST)
        index = self.terms.index(x)
        if index in self.given_sizes:
            return self.given_sizes[index]
        message = "a size comes from a float input, or from more than arithmetic"
        raise InexpressibleSizeError(message, index)

    def sizes(self, vector: Sequence[Size]) -> list[Expr]:
        return [self.size(x) for x in vector]

    def dim(self, dim: int, rank: int) -> int:
        if not -rank <= dim < rank:
            raise InvalidArgumentError(f"a tensor of rank {rank} has no dim {dim}")
        return dim % rank

    def dims(self, dims: Sequence[int], rank: int) -> list[int]:
        wrapped = [self.dim(dim, rank) for dim in dims]
        if len(set(wrapped)) != len(wrapped):
            raise InvalidArgumentError(f"{list(dims)} names a dim twice")
        return wrapped

    def common_dtype(self, *operands: Operand) -> DType:
        """Tensors with dims come before tensors of rank 0, and those before scalars."""

        def standing(x: Term) -> tuple[int, DType]:
            dtype = self.dtype(x)
            if x.is_tensor:
                return 2 if self.shape(x) else 1, dtype
            return 0, DType.f32 if dtype in NARROW_FLOATS else dtype

        return dtypes.promote(standing(self.term(x)) for x in operands)
