"""The graphs of one definition, and which of them a call runs.

The first call's sizes are folded in. An extent that later changes becomes a symbol, which it shares
with the extents that equal it, so that a few graphs serve all sizes. 0 and 1 stay constants, since
they decide what broadcasts, and so does -1.

A size that is no expression of symbols, such as one that passes through floats, is found by playing
the definition with the call's own extents. It is then passed in, and treated as one more extent.
"""

from __future__ import annotations

import dataclasses
import logging
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from crossfuse import _native
from crossfuse._native import DType, Expr
from crossfuse._products import Chooser
from crossfuse.errors import InvalidArgumentError, UnsupportedError
from crossfuse.nvfuser.builder import SEED, Builder, InexpressibleSizeError, Input, Step, Term
from crossfuse.nvfuser.dtypes import as_graph_sees
from crossfuse.pytorch.graphs import Untranslatable
from crossfuse.pytorch.run.target import DEVICE_TYPES, target_of
from crossfuse.pytorch.tensors import (
    FLOATS,
    HIGHEST,
    LOWEST,
    TORCH_DTYPES,
    from_carrier,
    obstacle,
)

log = logging.getLogger("crossfuse")

# For each input, its extents, or its value if it is a scalar that decides a size. A string names a
# symbol, which is negative if the name starts with "-". A last row may hold the computed sizes.
Pattern = tuple[tuple[int | str, ...], ...]
Extents = tuple[tuple[int, ...], ...]
# It takes the inputs, the seed and the computed sizes.
Run = Callable[[Sequence[Any], torch.Tensor | None, tuple[int, ...]], list[torch.Tensor]]
_REMEMBERED_CALLS = 1024
_REMEMBERED_GRAPHS = 64


@dataclasses.dataclass
class Fusion:
    inputs: list[Input] = dataclasses.field(default_factory=list)
    steps: list[Step] = dataclasses.field(default_factory=list)
    sizing: set[int] = dataclasses.field(default_factory=set)  # The scalars that decide sizes.

    def extents(self, inputs: Sequence[Any]) -> Extents:
        """Checks a call's inputs, and returns their pattern without symbols."""
        if len(inputs) != len(self.inputs):
            raise InvalidArgumentError(
                f"the fusion takes {len(self.inputs)} inputs, not {len(inputs)}"
            )
        for position, (declared, x) in enumerate(zip(self.inputs, inputs, strict=True)):
            if problem := _mismatch(declared, x):
                raise InvalidArgumentError(f"input {position} {problem}")
        return tuple(
            tuple(x.shape) if isinstance(x, torch.Tensor) else (x,) if i in self.sizing else ()
            for i, x in enumerate(inputs)
        )


def _mismatch(declared: Input, x: Any) -> str | None:
    if declared.shape is None:
        if isinstance(x, int | float if declared.dtype in FLOATS else int):
            return None
        return f"must be a Python number of type {declared.dtype.name}, not {type(x).__name__}"
    if not isinstance(x, torch.Tensor):
        return f"must be a tensor, not {type(x).__name__}"
    if x.dtype != (dtype := declared.carried or TORCH_DTYPES[declared.dtype]):
        return f"must have the type {dtype}, not {x.dtype}"
    pairs = zip(declared.shape, x.shape, strict=False)
    if len(declared.shape) != x.dim() or any(want not in (-1, have) for want, have in pairs):
        return f"must have the shape {list(declared.shape)}, not {list(x.shape)}"
    reason = obstacle(as_graph_sees(x))
    return reason and f"cannot be read: {reason}"


class Built:
    """A fusion's graph for one pattern, and where that graph's arguments come from."""

    def __init__(
        self,
        fusion: Fusion,
        pattern: Pattern,
        by_value: frozenset[int] = frozenset(),
        computed: Sequence[int] = (),
        *,
        standalone: bool = False,
        products: Chooser | None = None,
    ) -> None:
        self._fusion, self._pattern, self._by_value = fusion, pattern, by_value
        self._symbols: dict[str, Expr] = {}
        self.tensors: dict[int, int] = {}  # From a tensor input's position to its node's id.
        self.wiring = _native.Wiring(len(fusion.inputs) + 1 + len(computed))
        self.builder = b = Builder(self._make_input, standalone=standalone, products=products)
        for i, term in enumerate(computed):
            b.given_sizes[term] = self._extent(b, pattern[-1][i], len(fusion.inputs) + 1 + i)
        for step in fusion.steps:
            b.play(step)
        b.finish()
        self.outputs = [_native.TensorRef(index) for index in range(len(b.outputs))]
        for position, node in self.tensors.items():
            self.wiring.add_input(self._slot(position), None, node in b.updated, False)
        for position in b.scalars:
            self.wiring.add_scalar(self._slot(position))
        for call in b.calls:
            call.add_to(self.wiring)

    def _slot(self, position: int) -> int:
        return len(self._fusion.inputs) if position == SEED else position

    def _extent(self, b: Builder, extent: int | str, slot: int, dim: int | None = None) -> Expr:
        if isinstance(extent, int):
            return Expr(int(extent))
        if extent not in self._symbols:
            self._symbols[extent] = b.symbol(LOWEST, -2) if extent[0] == "-" else b.symbol(2)
            extract = None if dim is None else operator.methodcaller("size", dim)
            self.wiring.add_symbol(slot, extract)
        return self._symbols[extent]

    def _make_input(self, b: Builder, position: int) -> Term:
        if position == SEED and b.standalone:
            return Term(b.scalar(DType.i64, SEED))
        if position == SEED:
            # In the device's memory, so that each replay of a captured CUDA graph gets a new one.
            seed = b.g.input(DType.i64, [], "seed")
            self.tensors[SEED] = seed.id
            return Term(seed)
        declared = self._fusion.inputs[position]
        extents = self._pattern[position]
        if position in self._fusion.sizing:
            size = self._extent(b, extents[0], position)
            return Term(b.g.cast(b.g.size(size), declared.dtype), is_tensor=False, size=size)
        if declared.carried and position in self._by_value:
            raise UnsupportedError(f"input {position} must be on the others' device")
        if declared.shape is None or position in self._by_value:
            return Term(b.scalar(declared.dtype, position), is_tensor=declared.shape is not None)
        shape = [self._extent(b, extent, position, dim) for dim, extent in enumerate(extents)]
        term = b.input(declared, shape, f"in{position}")
        self.tensors[position] = term.memory.id
        return term


def _carriers(inputs: Sequence[Any], updated: Sequence[int]) -> list[Any]:
    if any(inputs[i].is_conj() for i in updated):
        raise UnsupportedError("an input that is written to is lazily conjugated")
    return [*map(as_graph_sees, inputs)]


def draw_seed(device: torch.device) -> torch.Tensor:
    return torch.randint(LOWEST, HIGHEST, (), device=device)


def _home(inputs: Sequence[Any], device: str | None) -> torch.device:
    """Where the outputs live."""
    tensors = [x for x in inputs if isinstance(x, torch.Tensor)]
    # A CPU tensor of rank 0 goes with tensors on any device.
    homes = {x.device for x in tensors if x.dim() or not x.is_cpu}
    if len(homes) > 1:
        raise InvalidArgumentError(f"the inputs are on {' and '.join(sorted(map(str, homes)))}")
    if homes:
        home = homes.pop()
    elif (device.startswith("cuda") if device else not tensors) and torch.cuda.is_available():
        index = torch.device(device or "cuda").index
        home = torch.device("cuda", torch.cuda.current_device() if index is None else index)
    else:
        home = torch.device("cpu")
    if home.type not in DEVICE_TYPES:
        raise UnsupportedError(f"no plugin is registered for tensors on {home}")
    return home


class Programs:
    def __init__(self, fusion: Fusion) -> None:
        self._fusion = fusion
        self._first: Extents | None = None  # With the computed sizes.
        self._computed: tuple[int, ...] = ()  # The terms whose values are passed in.
        self._changed: set[tuple[int, int]] = set()
        self._compiled: dict[Any, Run] = {}  # The oldest first.
        self._by_call: dict[Any, tuple[Run, tuple[int, ...]]] = {}

    def run(
        self, inputs: Sequence[Any], device: str | None, seed: torch.Tensor | None
    ) -> list[torch.Tensor]:
        """Without a seed, random ops follow the generator of the outputs' device."""
        sizing, deterministic = self._fusion.sizing, torch.are_deterministic_algorithms_enabled()
        traits = [
            (x.shape, x.dtype, x.device, x.layout, x.is_neg())
            if isinstance(x, torch.Tensor)
            else (type(x), x if i in sizing and isinstance(x, int) else None)
            for i, x in enumerate(inputs)
        ]
        call = (device, deterministic, *traits)
        if known := self._by_call.get(call):
            return known[0](inputs, seed, known[1])

        extents = self._fusion.extents(inputs)
        run: Run | None = None
        try:
            run, sizes = self._compile_general(extents, inputs, device)
            outputs = run(inputs, seed, sizes)
        except (InvalidArgumentError, UnsupportedError):
            # A computed size may be 1 and broadcast, which only constants show. Sizes are checked
            # before anything is written, and a real mistake is told better with constants too.
            failed, run, sizes = run, self._compile(extents, (), inputs, device), ()
            if run is failed:
                raise
            outputs = run(inputs, seed, sizes)
        if len(self._by_call) >= _REMEMBERED_CALLS:
            self._by_call.clear()
        self._by_call[call] = run, sizes
        return outputs

    def _compile_general(
        self, extents: Extents, inputs: Sequence[Any], device: str | None
    ) -> tuple[Run, tuple[int, ...]]:
        """A graph that serves other calls too, and the computed sizes to give it in this one."""
        while True:
            sizes = self._compute_sizes(extents, self._computed)
            first = self._first or (*extents, sizes)
            pattern = self._generalize((*extents, sizes), first)
            if pattern[:-1] == extents:
                run = self._compile(extents, (), inputs, device)
                self._first = first
                return run, ()
            try:
                return self._compile(pattern, self._computed, inputs, device), sizes
            except InexpressibleSizeError as error:
                computed = (*self._computed, error.term)
                self._first = (*first[:-1], self._compute_sizes(first[:-1], computed))
                self._computed = computed

    def _compute_sizes(self, extents: Extents, terms: tuple[int, ...]) -> tuple[int, ...]:
        if not terms:
            return ()
        b = Built(self._fusion, extents).builder
        return tuple(b.size(b.terms[term]).lowest for term in terms)

    def _generalize(self, extents: Extents, first: Extents) -> Pattern:
        names: dict[int, str] = {}

        def general(position: int, dim: int, extent: int) -> int | str:
            if extent != first[position][dim]:
                self._changed.add((position, dim))
            if abs(extent) < 2 or (position, dim) not in self._changed:
                return extent
            return names.setdefault(extent, f"{'-' if extent < 0 else ''}s{len(names)}")

        return tuple(
            tuple(general(position, dim, extent) for dim, extent in enumerate(shape))
            for position, shape in enumerate(extents)
        )

    def _compile(
        self, pattern: Pattern, computed: tuple[int, ...], inputs: Sequence[Any], device: str | None
    ) -> Run:
        home = _home(inputs, device)
        by_value = frozenset(
            i for i, x in enumerate(inputs) if isinstance(x, torch.Tensor) and x.device != home
        )
        deterministic = torch.are_deterministic_algorithms_enabled()
        key = (pattern, home, device, by_value, deterministic)
        if key in self._compiled:
            return self._compiled[key]

        try:
            target = target_of(home, device)
        except Untranslatable as problem:
            raise UnsupportedError(str(problem)) from None
        built = Built(self._fusion, pattern, by_value, computed, products=target.products())
        b = built.builder
        log.debug("translated a fusion definition:\n%s", b.g)
        runner = target.runner(b.g, built.wiring, built.outputs, deterministic=deterministic)
        is_random = b.seed is not None
        updated = [position for position, node in built.tensors.items() if node in b.updated]
        takes_carriers = any(declared.carried for declared in self._fusion.inputs)
        carried_outputs = [(i, term.carried) for i, term in enumerate(b.outputs) if term.carried]

        def run(
            inputs: Sequence[Any], seed: torch.Tensor | None, sizes: tuple[int, ...]
        ) -> list[torch.Tensor]:
            if is_random:
                seed = draw_seed(home) if seed is None else seed.to(home)
            arguments = _carriers(inputs, updated) if takes_carriers else inputs
            outputs = list(runner.call(*arguments, seed, *sizes))
            for i, dtype in carried_outputs:
                outputs[i] = from_carrier(outputs[i], dtype)
            if updated:  # Autograd must learn that tensors which it may have saved have changed.
                torch.autograd.graph.increment_version([inputs[i] for i in updated])
            return outputs

        if len(self._compiled) >= _REMEMBERED_GRAPHS:
            del self._compiled[next(iter(self._compiled))]
            self._by_call.clear()
        self._compiled[key] = run
        return run
