"""An FX graph as bytes, with the traced values that translation reads.

A fake tensor is kept as its type, its layout and which others share its storage. It comes back in
a mode of its own, so a snapshot needs nothing of the process that took it.
"""

from __future__ import annotations

import io
import operator
import pickle
import pkgutil
import sys
import types
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from crossfuse.pytorch import torch_internals as internals
from crossfuse.pytorch.cache import torch_internals as caches
from crossfuse.pytorch.tensors import hint, is_strided, storage_of

# Their arguments say all that they do. Others refer to tables of the process, as Triton's kernels
# do, or need a wrapper that a hit does not restore.
_SELF_CONTAINED = """cond while_loop while_loop_stack_output scan map_impl out_dtype invoke_subgraph
    auto_functionalized auto_functionalized_v2 run_and_save_rng_state run_with_rng_state
    flex_attention flex_attention_backward tag_activation_checkpoint autograd_function_apply
    """.split()


class Snapshot:
    """If the graph has something that cannot be kept, `problem` says what."""

    def __init__(self, module: GraphModule, *, traced: bool = True) -> None:
        self.problem: str | None = None
        stream = io.BytesIO()
        try:
            with caches.outside_modes():
                _Pickler(stream, traced).dump(module)
        except Exception as error:  # An argument may be any object, with its own way to refuse.
            self.problem = str(error)
        self._bytes = b"" if self.problem else stream.getvalue()

    def module(self) -> GraphModule:
        """A new one each time."""
        with caches.outside_modes():
            return pickle.loads(self._bytes)


class _Pickler(pickle.Pickler):
    def __init__(self, stream: io.BytesIO, traced: bool) -> None:
        super().__init__(stream, pickle.HIGHEST_PROTOCOL)
        self._traced, self._values = traced, _Later(_Values)
        self._graphs: dict[Graph, _Later] = {}
        self._storages: dict[int | None, _Later] = {}

    def reducer_override(self, x: Any) -> Any:
        if isinstance(x, Node):
            return self._node(x)
        if isinstance(x, torch.Tensor):
            return self._tensor(x)
        if isinstance(x, torch.SymInt | torch.SymFloat | torch.SymBool):
            number = caches.describe_number(x), caches.describe_symbols(x)
            return _Values.number, (self._values, *number)
        if isinstance(x, internals.OpOverload | caches.OpOverloadPacket):
            return _operator, (caches.operator_path(x),)
        if isinstance(x, caches.HigherOrderOperator):
            if x.name() not in _SELF_CONTAINED:
                raise pickle.PicklingError(f"it uses {x.name()}")
            return _operator, (caches.operator_path(x),)
        if isinstance(x, GraphModule):
            names = [n.target for n in x.graph.nodes if n.op in ("get_attr", "call_module")]
            return caches.module_of, ({n: operator.attrgetter(n)(x) for n in names}, x.graph)
        if isinstance(x, Graph):
            self._graphs[x] = _Later(Graph)
            return _first, (self._graphs[x], [*x.nodes])  # Each node adds itself, in this order.
        if isinstance(x, types.FunctionType) and _is_renamed(x):
            return pkgutil.resolve_name, (f"{x.__module__}:{x.__name__}",)
        return NotImplemented

    def _node(self, node: Node) -> Any:
        notes = internals.kept_notes(node) if self._traced else {}
        # Equal strings are then written once, and most stack traces repeat.
        notes |= {key: sys.intern(x) for key, x in notes.items() if type(x) is str}
        call = node.op, node.target, node.args, node.kwargs, node.name
        return _add_node, (self._graphs[node.graph], call, notes)

    def _tensor(self, x: torch.Tensor) -> Any:
        if type(x) in (torch.Tensor, torch.nn.Parameter):
            return NotImplemented  # A constant.
        if type(x) is not caches.FakeTensor or not is_strided(x) or x.is_quantized:
            raise pickle.PicklingError("it has a tensor that is of a subclass, or is not strided")
        if (key := storage_of(x)) not in self._storages:
            self._storages[key] = _Later(_Storage, hint(x.untyped_storage().nbytes()) or 0)
        layout = x.dtype, tuple(x.shape), x.stride(), x.storage_offset()
        flags = x.is_conj(), x.is_neg()
        return _Values.view, (self._values, self._storages[key], layout, x.device, *flags)


class _Later:
    """Stands for an object that is made once, when the snapshot is read."""

    def __init__(self, make: Callable[..., Any], *arguments: Any) -> None:
        self._recipe = make, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._recipe


class _Storage(dict[torch.dtype, torch.Tensor]):
    """For each type, a meta tensor on the same storage."""

    def __init__(self, size: int) -> None:
        self._size = size

    def __missing__(self, dtype: torch.dtype) -> torch.Tensor:
        count = 0 if self else -(-self._size // dtype.itemsize)
        whole = torch.empty(count, dtype=dtype, device="meta")
        self[dtype] = whole.set_(next(iter(self.values())).untyped_storage()) if self else whole
        return whole


class _Values(caches.Values):
    def view(self, storage: _Storage, layout: tuple[Any, ...], *rest: Any) -> Any:
        return self.tensor(storage[layout[0]].as_strided(*layout[1:]), *rest)


def _is_renamed(function: types.FunctionType) -> bool:
    """Some of torch.nn.functional is made by a factory, and only then given its name."""
    found = getattr(sys.modules.get(function.__module__), function.__name__, None)
    return found is function and "<locals>" in function.__qualname__


def _first(x: Any, _: Any) -> Any:
    return x


def _operator(path: str) -> Any:
    return operator.attrgetter(path)(torch.ops)


def _add_node(graph: Graph, call: tuple[Any, ...], notes: dict[str, Any]) -> Node:
    node = graph.create_node(*call)
    node.meta = notes
    return node
