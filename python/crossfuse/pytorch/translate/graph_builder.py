"""The graph that is being built, as the translations in ops/ may use it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from crossfuse._native import DType, Expr, Graph, Value, Wiring
from crossfuse._torch_devices import Rounding
from crossfuse.pytorch.graphs import Untranslatable, traced
from crossfuse.pytorch.operators import SEED_DRAW
from crossfuse.pytorch.tensors import (
    DTYPES,
    HIGHEST,
    LOWEST,
    NUMBER_DTYPES,
    TORCH_DTYPES,
    hint,
    is_carried,
    obstacle,
)
from crossfuse.pytorch.translate.checks import Checks
from crossfuse.pytorch.translate.sizes import Sizes
from crossfuse.pytorch.translate.values import Buffers, Number, Tensor
from crossfuse.pytorch.translate.wiring import WiringBuilder


class GraphBuilder:
    def __init__(
        self,
        arguments: list[Node],
        device: torch.device,
        rounding: Rounding,
        exported: bool = False,
    ) -> None:
        self.device, self.rounding, self.exported = device, rounding, exported
        carried = [node for node in arguments if is_carried(traced(node))]
        self.graph, wiring = Graph(), Wiring(len(arguments) + len(carried))
        self.sizes = Sizes(self.graph, wiring, [*map(traced, arguments)], exported)
        self.buffers = Buffers(self.graph, self.sizes)
        self.checks = Checks(self.graph)
        self.python = WiringBuilder(wiring, self.buffers, arguments, carried, exported)
        self._offsets: dict[Tensor, Expr] = {}
        self._seed: Value | None = None
        self._draws = 0

    def obstacle(self, meta: Any, *, by_value: bool = False) -> str | None:
        """Why this graph's kernels cannot read or write such a tensor."""
        if reason := obstacle(meta):
            return reason
        if meta.device != self.device and not (by_value and meta.is_cpu and not meta.shape):
            return f"the tensor is on {meta.device}, and the graph runs on {self.device}"
        try:
            self.sizes.layout(meta)
        except Untranslatable as problem:
            return str(problem)
        return None

    def storage_offset(self, root: Tensor) -> Expr:
        """Where it starts in its storage. For an input that is not guarded, so each call tells."""
        if root not in self.python.inputs:
            return self.sizes.one(root.meta.storage_offset())
        if root not in self._offsets:
            slot = self.python.input_slot(self.python.inputs[root])
            self._offsets[root] = self.sizes.new_symbol(slot, torch.Tensor.storage_offset)
        return self._offsets[root]

    def scalar(self, argument: Node, dtype: DType) -> Value:
        self.python.wiring.add_scalar(self.python.slots[argument].index)
        return self.graph.scalar(dtype, argument.name)

    def number_value(self, number: Number) -> Value:
        if number.value is None:
            dtype = NUMBER_DTYPES[number.kind]
            if number.size is not None:
                number.value = self.graph.size(number.size)
            elif number.node.op == "placeholder":
                number.value = self.scalar(number.node, dtype)
            elif number.kind is int and not LOWEST <= (hint(traced(number.node)) or 0) <= HIGHEST:
                raise Untranslatable("an integer does not fit in 64 bits")
            else:
                number.value = self._scalar_call(torch.scalar_tensor, (number.node,), dtype)
        return number.value

    def fit(self, value: Value, meta: torch.Tensor) -> Value:
        """In the traced type, and reshaped, or broadcast from rank 0, to the traced shape."""
        g = self.graph
        value = g.cast(value, DTYPES[meta.dtype])
        have, want = g.shape(value), self.sizes.many(meta.shape)
        if have == want:
            return value
        return g.reshape(value, want) if have else g.broadcast_to(value, want)

    def next_seed(self) -> Value:
        """A key for one random op. PyTorch's generator is drawn from once in each run."""
        if self._seed is None:
            self._seed = self._scalar_call(*SEED_DRAW, DType.i64)
        self._draws += 1
        return self.graph.apply("add", self._seed, self._draws)

    def _scalar_call(self, function: Callable[..., Any], args: Any, dtype: DType) -> Value:
        placement = {"dtype": TORCH_DTYPES[dtype], "device": self.device}
        return self.python.call(function, args, placement).result(self.graph, 0, dtype, [], [])
