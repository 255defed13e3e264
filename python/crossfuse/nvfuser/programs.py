"""The graphs of one definition, and which of them a call runs.

The first call's sizes are folded in. An extent that later changes becomes a symbol, which it shares
with the extents that equal it, so that a few graphs serve all sizes. 0 and 1 stay constants, since
they decide what broadcasts.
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
from crossfuse._torch_devices import REGISTERED
from crossfuse.errors import InvalidArgumentError, UnsupportedError
from crossfuse.nvfuser.builder import SEED, Builder, Input, Step, Term
from crossfuse.nvfuser.dtypes import TORCH_DTYPES
from crossfuse.pytorch.calls import wire_calls
from crossfuse.pytorch.sizes import HIGHEST, LOWEST
from crossfuse.pytorch.target import target_of
from crossfuse.pytorch.values import FLOATS, Untranslatable, obstacle

log = logging.getLogger("crossfuse")

# For each input, its extents, or its value if it is a scalar that decides a size. A string names a
# symbol.
Pattern = tuple[tuple[int | str, ...], ...]
Run = Callable[[Sequence[Any], torch.Tensor | None], list[torch.Tensor]]
_REMEMBERED_CALLS = 1024


@dataclasses.dataclass
class Fusion:
    inputs: list[Input] = dataclasses.field(default_factory=list)
    steps: list[Step] = dataclasses.field(default_factory=list)
    sizing: set[int] = dataclasses.field(default_factory=set)  # The scalars that decide sizes.

    def extents(self, inputs: Sequence[Any]) -> tuple[tuple[int, ...], ...]:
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
    if x.dtype != TORCH_DTYPES[declared.dtype]:
        return f"must have the type {TORCH_DTYPES[declared.dtype]}, not {x.dtype}"
    pairs = zip(declared.shape, x.shape, strict=False)
    if len(declared.shape) != x.dim() or any(want not in (-1, have) for want, have in pairs):
        return f"must have the shape {list(declared.shape)}, not {list(x.shape)}"
    reason = obstacle(x)
    return reason and f"cannot be read: {reason}"


class Built:
    """A fusion's graph for one pattern, and where that graph's arguments come from."""

    def __init__(
        self,
        fusion: Fusion,
        pattern: Pattern,
        by_value: frozenset[int] = frozenset(),
        *,
        standalone: bool = False,
    ) -> None:
        self._fusion, self._pattern, self._by_value = fusion, pattern, by_value
        self._symbols: dict[str, Expr] = {}
        self.tensors: dict[int, int] = {}  # From a tensor input's position to its node's id.
        self.wiring = _native.Wiring(len(fusion.inputs) + 1)
        self.builder = b = Builder(self._make_input, standalone=standalone)
        for step in fusion.steps:
            b.play(step)
        b.finish()
        self.outputs = [_native.TensorRef(index) for index in range(len(b.outputs))]
        for position, node in self.tensors.items():
            self.wiring.add_input(self._slot(position), None, node in b.updated, False)
        for position in b.scalars:
            self.wiring.add_scalar(self._slot(position))
        wire_calls(self.wiring, b.calls, self.outputs)

    def _slot(self, position: int) -> int:
        return len(self._fusion.inputs) if position == SEED else position

    def _extent(self, b: Builder, position: int, dim: int | None) -> Expr:
        extent = self._pattern[position][dim or 0]
        if isinstance(extent, int):
            return Expr(int(extent))
        if extent not in self._symbols:
            self._symbols[extent] = b.symbol(2)
            extract = None if dim is None else operator.methodcaller("size", dim)
            self.wiring.add_symbol(position, extract)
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
        if position in self._fusion.sizing:
            size = self._extent(b, position, None)
            return Term(b.g.cast(b.g.size(size), declared.dtype), is_tensor=False, size=size)
        if declared.shape is None or position in self._by_value:
            return Term(b.scalar(declared.dtype, position), is_tensor=declared.shape is not None)
        shape = [self._extent(b, position, dim) for dim in range(len(declared.shape))]
        value = b.g.input(declared.dtype, shape, f"in{position}")
        self.tensors[position] = value.id
        return Term(value, is_input=True)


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
    if home.type not in REGISTERED:
        raise UnsupportedError(f"no plugin is registered for tensors on {home}")
    return home


class Programs:
    def __init__(self, fusion: Fusion) -> None:
        self._fusion = fusion
        self._first: Pattern | None = None
        self._changed: set[tuple[int, int]] = set()
        self._compiled: dict[Any, Run] = {}
        self._by_call: dict[Any, Run] = {}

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
            return known(inputs, seed)

        extents = self._fusion.extents(inputs)
        pattern = self._generalize(extents)
        try:
            run = self._compile(pattern, inputs, device)
            outputs = run(inputs, seed)
        except (InvalidArgumentError, UnsupportedError):
            # A computed size may be 1 and broadcast, which only constants show. Sizes are checked
            # before anything is written, and a real mistake is told better with constants too.
            if pattern == extents:
                raise
            run = self._compile(extents, inputs, device)
            outputs = run(inputs, seed)
        if len(self._by_call) >= _REMEMBERED_CALLS:
            self._by_call.clear()
        self._by_call[call] = run
        return outputs

    def _generalize(self, extents: tuple[tuple[int, ...], ...]) -> Pattern:
        first = self._first = self._first or extents
        names: dict[int, str] = {}

        def general(position: int, dim: int, extent: int) -> int | str:
            if extent != first[position][dim]:
                self._changed.add((position, dim))
            if extent < 2 or (position, dim) not in self._changed:
                return extent
            return names.setdefault(extent, f"s{len(names)}")

        return tuple(
            tuple(general(position, dim, extent) for dim, extent in enumerate(shape))
            for position, shape in enumerate(extents)
        )

    def _compile(self, pattern: Pattern, inputs: Sequence[Any], device: str | None) -> Run:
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
        built = Built(self._fusion, pattern, by_value)
        b = built.builder
        log.debug("translated a fusion definition:\n%s", b.g)
        runner = _native.Runner(
            b.g,
            built.wiring,
            built.outputs,
            target.tensors,
            target.stream,
            target.device,
            offload=target.offload,
            deterministic=deterministic,
        )
        is_random = b.seed is not None
        updated = [position for position, node in built.tensors.items() if node in b.updated]

        def run(inputs: Sequence[Any], seed: torch.Tensor | None) -> list[torch.Tensor]:
            if is_random:
                seed = draw_seed(home) if seed is None else seed.to(home)
            outputs = list(runner.call(*inputs, seed))
            if updated:  # Autograd must learn that tensors which it may have saved have changed.
                torch.autograd.graph.increment_version([inputs[i] for i in updated])
            return outputs

        self._compiled[key] = run
        return run
