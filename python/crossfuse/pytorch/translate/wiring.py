"""Ties a graph to Python's objects: its arguments, its results, and the calls that PyTorch runs.

A run keeps those objects in numbered slots. Nested arguments and results are described by patterns,
whose leaves are constants, sizes, and references to slots or to the graph's tensors.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_aggregate

from crossfuse._calls import Call
from crossfuse._native import SlotRef, TensorRef, Value, Wiring
from crossfuse._profile import Fallback
from crossfuse.pytorch.graphs import Untranslatable, traced_tensors
from crossfuse.pytorch.operators import LIBRARY, name_of, packet_of
from crossfuse.pytorch.tensors import from_carrier, storage_of
from crossfuse.pytorch.torch_internals import is_tangent, without_wrapper
from crossfuse.pytorch.translate import stable_calls
from crossfuse.pytorch.translate.values import Buffers, Carried, Number, Tensor, carrier_of

aten = torch.ops.aten
# These parse their arguments faster than the operators do.
_FUNCTIONS = {
    aten.mm.default: torch.mm,
    aten.bmm.default: torch.bmm,
    aten.addmm.default: torch.addmm,
    aten.randint.low: torch.randint,
}


def _function(target: Any) -> Any:
    is_aten = getattr(target, "namespace", None) == "aten"
    return _FUNCTIONS.get(target) or without_wrapper(target) if is_aten else target


class WiringBuilder:
    """Fills in `wiring`. Pure Python arithmetic is called only if its object is needed."""

    def __init__(
        self,
        wiring: Wiring,
        buffers: Buffers,
        arguments: list[Node],
        carried: list[Node],
        exported: bool,
    ) -> None:
        """A run takes the arguments, and then a carrier for each of those that are `carried`."""
        self.wiring, self._buffers, self._exported = wiring, buffers, exported
        self.carriers = {node: slot for slot, node in enumerate(carried, len(arguments))}
        self.values: dict[Node, Any] = {}  # What each node has become.
        self.inputs: dict[Tensor, Node] = {}  # The graph's.
        self.mutated: set[int | None] = set()  # The storages of the arguments that are updated.
        self.written_back: set[Node] = set()  # The scatters that make those updates.
        self._viewed: list[Value] = []  # Buffers that may live on in an object of PyTorch's.
        self.slots = {node: SlotRef(slot) for slot, node in enumerate(arguments)}
        self.calls: list[Call] = []  # The graph's, and then those that follow it.
        self._call_of: dict[Node, Call] = {}

    def call_node(self, node: Node, reason: str | None = None, pure: bool = False) -> Call:
        """Leaves the node to PyTorch. With a `reason`, that is a fallback."""
        if self.mutated & set(map(storage_of, traced_tensors(node))):
            for held in (carrier_of(self.values[x]) for x in node.all_input_nodes):
                if isinstance(held, Tensor) and held.root in self.inputs:
                    raise Untranslatable(f"{node.target} views an input that is mutated")
        self._call_of[node] = self.call(node.target, node.args, node.kwargs, reason, pure)
        if self.written_back:
            results = set(map(storage_of, traced_tensors(node)))
            for held in map(self.values.__getitem__, node.all_input_nodes):
                if isinstance(held, Tensor) and held.buffer and storage_of(held.meta) in results:
                    self._viewed.append(held.buffer)
        return self._call_of[node]

    def call(
        self,
        target: Callable[..., Any],
        args: Any,
        kwargs: Any = None,
        reason: str | None = None,
        pure: bool = False,
    ) -> Call:
        operands: list[Value] = []
        args, kwargs = self.pattern((args, kwargs or {}), operands)
        value = self._buffers.graph.call(name_of(target), operands, pure)
        return self.add_call(value, target, args, kwargs, reason)

    def add_call(
        self, value: Value, target: Any, args: Any, kwargs: Any, reason: str | None
    ) -> Call:
        fallback = None if reason is None else Fallback(name_of(target), reason)
        aliases = packet_of(target) not in LIBRARY
        schema = stable_calls.describe(target, args, kwargs)
        call = Call(value, _function(target), tuple(args), dict(kwargs), fallback, aliases, schema)
        self.calls.append(call)
        return call

    def describe_calls(self) -> list[str]:
        return [str(call.fallback or name_of(call.function)) for call in self.calls]

    def keep(self, node: Node, call: Call) -> None:
        """Makes what the call returns the node's object."""
        call.kept = self.slots[node] = SlotRef(self.wiring.add_slot())

    def slot(self, node: Node) -> SlotRef:
        """Where the node's object will be. If nothing makes that yet, a call is added to."""
        if node not in self.slots:
            self.keep(node, self._call_of.get(node) or self.call_node(node))
        return self.slots[node]

    def input_slot(self, node: Node) -> int:
        return self.carriers.get(node, self.slots[node].index)

    def _object_of(self, node: Node, x: Carried, at_end: bool) -> SlotRef:
        """The core cannot see who reads it, so what an update would change is copied for a call."""
        carrier = x.carrier
        may_change = not at_end and storage_of(x.meta) in self.mutated
        if not may_change and (x.is_held or node in self.slots):
            return self.slot(node)
        if at_end and carrier.awaits_update:
            raise Untranslatable(f"it returns a view of a {x.meta.dtype} input that it updates")
        carrier = Tensor(carrier.value, carrier.meta) if may_change else carrier
        call = self.call(from_carrier, (carrier, x.meta.dtype))
        call.kept = SlotRef(self.wiring.add_slot())
        if (at_end or self.written_back) and carrier.buffer:
            self._viewed.append(carrier.buffer)
        if not may_change:
            self.slots[node] = call.kept
        return call.kept

    def pattern(self, nodes: Any, operands: list[Value], *, at_end: bool = False) -> Any:
        """Replaces nodes by references, and adds the tensors that it refers to to `operands`."""

        @functools.cache
        def operand(x: Tensor) -> TensorRef:
            is_stale = x.awaits_update and not at_end
            operands.append(self._buffers.of(Tensor(x.value, x.meta) if is_stale else x))
            return TensorRef(len(operands) - 1)

        def replace(node: Any) -> Any:
            if not isinstance(node, Node):
                return operand(node) if isinstance(node, Tensor) else node
            value = self.values[node]
            if isinstance(value, Carried):
                is_result = at_end and self._exported
                return operand(value.carrier) if is_result else self._object_of(node, value, at_end)
            if isinstance(value, list):
                return [operand(x) for x in value]
            if isinstance(value, Tensor) and not value.by_value:
                return operand(value)
            if isinstance(value, Number) and value.size is not None:
                return value.size if value.size.constant is None else value.size.constant
            return None if value is None else self.slot(node)

        return map_aggregate(nodes, replace)

    def finish(self, updated: set[Tensor]) -> None:
        # As outputs they have memory of their own, which no later write to an input changes, and
        # which no equal value shares.
        for buffer in self._viewed:
            self._buffers.graph.output(buffer)
        for x, node in self.inputs.items():
            strides = self._buffers.sizes.many(x.meta.stride()) if x.is_aliased else None
            self.wiring.add_input(self.input_slot(node), strides, x in updated, is_tangent(node))
        for call in self.calls:
            call.add_to(self.wiring)
