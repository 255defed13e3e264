"""Walks an ATen graph, translating each node or leaving it to PyTorch."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_aggregate, map_arg
from torch.multiprocessing.reductions import StorageWeakRef

from crossfuse._native import DType, Expr, Graph, SlotRef, TensorRef, Value, Wiring
from crossfuse._profile import Fallback
from crossfuse._torch_devices import Rounding
from crossfuse.errors import InvalidArgumentError
from crossfuse.pytorch import calls, labels
from crossfuse.pytorch.calls import Call
from crossfuse.pytorch.checks import CHECK, KEEP, Checks
from crossfuse.pytorch.context import Context, overloads, shares_memory
from crossfuse.pytorch.ops import TRANSLATIONS, float8, numbers
from crossfuse.pytorch.sizes import HIGHEST, LOWEST, Sizes, formula, hint
from crossfuse.pytorch.values import DTYPES, Number, Opaque, Tensor, Untranslatable, obstacle

aten = torch.ops.aten

_NUMBER_KINDS = {torch.SymBool: bool, torch.SymInt: int, torch.SymFloat: float}
_NUMBER_KINDS |= {kind: kind for kind in (bool, int, float)}
_NUMBER_DTYPES = {bool: DType.bool, int: DType.i64, float: DType.f64}
_DROPPED = frozenset([*overloads("_assert_tensor_metadata"), KEEP])
_ASSERTIONS = frozenset(
    overloads("_assert_scalar _assert_async.msg sym_constrain_range sym_constrain_range_for_size")
)
_DIVISIONS = (operator.truediv, operator.floordiv, operator.mod)
_SIZE_QUERIES = frozenset(overloads("sym_size.int sym_stride.int sym_numel sym_storage_offset"))


def _traced(node: Node) -> Any:
    return node.meta.get("val")


def _storages(traced: Any) -> set[StorageWeakRef]:
    metas = traced if isinstance(traced, list | tuple) else [traced]
    strided = (m for m in metas if isinstance(m, torch.Tensor) and m.layout == torch.strided)
    return {StorageWeakRef(meta.untyped_storage()) for meta in strided}


def _is_translated(node: Node) -> bool:
    special = (aten.copy_.default, aten._local_scalar_dense.default, CHECK)
    return node.target in TRANSLATIONS or node.target in special


class Importer:
    """Builds `graph`, and the `wiring` and `outputs` that tie it to Python's objects.

    Raises Untranslatable if only running the whole module in PyTorch would be right.
    """

    def __init__(self, module: GraphModule, device: torch.device, rounding: Rounding) -> None:
        self._module = module
        self.device = device
        self.rounding = rounding
        arguments = [node for node in module.graph.nodes if node.op == "placeholder"]
        self.graph = Graph()
        self.wiring = Wiring(len(arguments))
        self.sizes = Sizes(self.graph, self.wiring)
        self.checks = Checks(self.graph)
        self.outputs: Any = None

        self._results: dict[Node, Any] = {}
        self._objects = {node: SlotRef(slot) for slot, node in enumerate(arguments)}
        self._calls: list[Call] = []
        self._call_of: dict[Node, Call] = {}
        self._inputs: dict[Tensor, Node] = {}
        self._viewed: set[Tensor] = set()
        self._updates: dict[Tensor, Value] = {}
        self._offsets: dict[Tensor, Expr] = {}
        self._late_updates: list[tuple[Node, Fallback | None]] = []  # Those that PyTorch makes.
        self._late_calls: list[Call] = []
        self._seed: Value | None = None
        self._draws = 0

        self._mutated = self._find_mutated_memory()
        self._offer_sizes(arguments)
        try:
            for node in module.graph.nodes:
                labels.attach(self.graph, node)
                self._results[node] = self._import(node)
            self._finish()
        except InvalidArgumentError as problem:
            raise Untranslatable(str(problem)) from problem

    @property
    def fallbacks(self) -> list[Fallback]:
        return [call.fallback for call in self._calls + self._late_calls if call.fallback]

    # What translations ask for.

    def buffer(self, x: Tensor) -> Value:
        """x in memory, with eager's strides, and sharing what it would share in eager."""
        if x.buffer is None:
            strides = self.sizes.many(x.meta.stride())
            if x.base is None:
                x.buffer = self.graph.materialize(x.value, strides)
            else:
                shape = self.sizes.many(x.meta.shape)
                x.buffer = self.alias(x.base, shape, strides, self.offset_in_root(x))
        return x.buffer

    def alias(self, root: Tensor, shape: list[Expr], strides: list[Expr], offset: Expr) -> Value:
        self._viewed.add(root)
        return self.graph.alias(self.buffer(root), shape, strides, offset)

    def offset_in_root(self, x: Tensor) -> Expr:
        start, root_start = (formula(t.meta.storage_offset()) for t in (x, x.root))
        return self.sizes.convert((start - root_start).expand())

    def storage_offset(self, root: Tensor) -> Expr:
        """Where it starts in its storage. For an input that is not guarded, so each call tells."""
        if root not in self._inputs:
            return self.sizes.one(root.meta.storage_offset())
        if root not in self._offsets:
            slot = self._objects[self._inputs[root]].index
            self._offsets[root] = self.sizes.new_symbol(slot, torch.Tensor.storage_offset)
        return self._offsets[root]

    def number_value(self, number: Number) -> Value:
        if number.value is None:
            dtype = _NUMBER_DTYPES[number.kind]
            if number.size is not None:
                number.value = self.graph.size(number.size)
            elif number.node.op == "placeholder":
                number.value = self._add_scalar(number.node, dtype)
            elif number.kind is int and not LOWEST <= (hint(_traced(number.node)) or 0) <= HIGHEST:
                raise Untranslatable("an integer does not fit in 64 bits")
            else:
                wanted = next(key for key, value in DTYPES.items() if value == dtype)
                kwargs = {"dtype": wanted, "device": self.device}
                number.value = self._scalar_call(torch.scalar_tensor, (number.node,), kwargs, dtype)
        return number.value

    def view_as_bytes(self, node: Node) -> Value:
        """The codes of a float8 tensor that PyTorch holds."""
        meta = _traced(node)
        shape, strides = self.sizes.many(meta.shape), self.sizes.many(meta.stride())
        call = self._emit(aten.view.dtype, (node, torch.uint8), {}, None)
        call.results.append(0)
        return self.graph.result(call.value, 0, DType.u8, shape, strides)

    def next_seed(self) -> Value:
        """A key for one random op. PyTorch's generator is drawn from once in each run."""
        if self._seed is None:
            args, kwargs = calls.SEED_DRAW[1], {"device": self.device}
            self._seed = self._scalar_call(torch.randint, args, kwargs, DType.i64)
        self._draws += 1
        return self.graph.apply("add", self._seed, self._draws)

    # The walk.

    def _find_mutated_memory(self) -> set[StorageWeakRef]:
        mutated: set[StorageWeakRef] = set()
        for node in self._module.graph.nodes:
            if node.op in ("call_method", "call_module"):
                raise Untranslatable(f"{node.target} is not an operator")
            if getattr(node.target, "namespace", "") == "streams":
                # Kernels are ordered by their data alone, so they could overtake a wait.
                raise Untranslatable(f"{node.target} orders work between streams")
            if node.target is aten.copy_.default and node.args[0].op == "placeholder":
                mutated |= _storages(_traced(node.args[0]))
            elif isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable:
                raise Untranslatable(f"{node.target} changes a tensor in place")
        return mutated

    def _offer_sizes(self, arguments: list[Node]) -> None:
        for slot, node in enumerate(arguments):
            self.sizes.offer(_traced(node), slot)
        for slot, node in enumerate(arguments):
            meta = _traced(node)
            if isinstance(meta, torch.Tensor) and meta.layout == torch.strided:
                for dim, (size, stride) in enumerate(zip(meta.shape, meta.stride(), strict=True)):
                    self.sizes.offer(size, slot, operator.methodcaller("size", dim))
                    self.sizes.offer(stride, slot, operator.methodcaller("stride", dim))

    def _import(self, node: Node) -> Any:
        if node.op == "placeholder":
            return self._import_source(node, _traced(node))
        if node.op == "get_attr":
            content = operator.attrgetter(node.target)(self._module)
            self._objects[node] = SlotRef(self.wiring.add_constant(content))
            return self._import_source(node, content)
        if node.op == "output":
            return self._import_output(node)
        if node.target in _DROPPED:
            return None
        if node.target is CHECK and isinstance(holds := self._results[node.args[0]], Tensor):
            return self.checks.require(node, holds.value, node.args[1])
        if node.target in _ASSERTIONS or node.target is CHECK:
            return self._call(node, None)
        if node.target is operator.getitem:
            return self._import_item(node)
        if type(_traced(node)) in _NUMBER_KINDS:
            return self._import_number(node)
        try:
            if node.target is aten.copy_.default:
                return self._import_update(node)
            if float8.is_cast(node):
                return float8.translate(Context(self, node), self._results[node.args[0]])
            return self._translate(node)
        except (Untranslatable, InvalidArgumentError) as problem:
            expected = (
                calls.is_library(node.target) or calls.is_seed_draw(node) or float8.is_view(node)
            )
            call = self._call(node, None if expected else str(problem))
            several = isinstance(_traced(node), list | tuple)
            return call if several else self._import_result(node, call, 0)

    def _import_output(self, node: Node) -> None:
        operands: list[Value] = []
        for result in node.all_input_nodes:
            if isinstance(self._results[result], Opaque) and getattr(
                result.target, "is_view", False
            ):
                # AOTAutograd would make it again from its `_base`, and misread one of another type.
                call = self._emit(aten.detach.default, (result,), {}, None)
                call.kept = self._objects[result] = SlotRef(self.wiring.add_slot())
        self.outputs = self._pattern(node.args[0], operands, at_end=True)
        for update, fallback in self._late_updates:
            args = self._pattern(update.args, operands, at_end=True)
            self._late_calls.append(Call(Value(), update.target, tuple(args), {}, fallback))
        for value in operands:
            self.graph.output(value)

    def obstacle(self, meta: Any, *, by_value: bool = False) -> str | None:
        """Why this graph's kernels cannot read or write such a tensor."""
        if reason := obstacle(meta):
            return reason
        if meta.device != self.device and not (by_value and meta.is_cpu and not meta.shape):
            return f"the tensor is on {meta.device}, and the graph runs on {self.device}"
        try:
            self.sizes.many(meta.shape)
            self.sizes.many(meta.stride())
        except Untranslatable as problem:
            return str(problem)
        return None

    def _import_source(self, node: Node, meta: Any) -> Any:
        if type(meta) in _NUMBER_KINDS:
            return self._number(node, meta)
        # Where an input is mutated the core must see them all, so that it can refuse overlap.
        if not self._mutated and not any(map(_is_translated, node.users)):
            return Opaque(obstacle(meta) or "")
        if reason := self.obstacle(meta, by_value=True):
            return Opaque(reason)
        if meta.device != self.device:
            return Tensor(self._add_scalar(node, DTYPES[meta.dtype]), meta, by_value=True)
        value = self.graph.input(DTYPES[meta.dtype], self.sizes.many(meta.shape), node.name)
        tensor = Tensor(value, meta, buffer=value)
        self._inputs[tensor] = node
        return tensor

    def _add_scalar(self, node: Node, dtype: DType) -> Value:
        self.wiring.add_scalar(self._objects[node].index)
        return self.graph.scalar(dtype, node.name)

    def _number(self, node: Node, traced: Any) -> Number:
        number = Number(node, _NUMBER_KINDS[type(traced)])
        if number.kind is int:
            number.size = self.sizes.integer(traced)
        return number

    def _import_number(self, node: Node) -> Number:
        number = self._number(node, _traced(node))
        args = map_arg(node.args, self._results.__getitem__)
        if node.target in _DIVISIONS and (divisor := getattr(args[1], "size", None)) is not None:
            self.sizes.assume(divisor.max(-divisor) - 1)
        if number.size is not None:
            return number
        number.value = numbers.translate(Context(self, node), number, args)
        is_op = isinstance(node.target, torch._ops.OpOverload) and node.target not in _SIZE_QUERIES
        if number.value is None and is_op:
            self._call(node, "it has no translation")
        return number

    def _import_item(self, node: Node) -> Any:
        container, index = self._results[node.args[0]], node.args[1]
        if isinstance(container, list):
            return container[index]
        if isinstance(container, Call) and isinstance(index, int) and index >= 0:
            return self._import_result(node, container, index)
        return self._left_in_python(node, "it is part of a Python object")

    def _left_in_python(self, node: Node, reason: str) -> Number | Opaque:
        traced = _traced(node)
        return self._number(node, traced) if type(traced) in _NUMBER_KINDS else Opaque(reason)

    def _import_result(self, node: Node, call: Call, index: int) -> Any:
        meta = _traced(node)
        if reason := self.obstacle(meta):
            return self._left_in_python(node, reason)
        if calls.is_pending_collective(call.target):
            return Opaque("a collective is still writing the tensor")
        private = index > 0 and calls.has_private_results(call.target)
        if not node.users or (private and not any(map(_is_translated, node.users))):
            return Opaque("")
        shape, strides = self.sizes.many(meta.shape), self.sizes.many(meta.stride())
        value = self.graph.result(call.value, index, DTYPES[meta.dtype], shape, strides)
        call.results.append(index)
        return Tensor(value, meta, buffer=value)

    def _import_update(self, node: Node) -> Tensor | Opaque:
        target, source = (self._results[arg] for arg in node.args[:2])
        if isinstance(target, Tensor):
            target = target.root
        if target not in self._inputs:
            return self._leave_update(node, target.reason if isinstance(target, Opaque) else None)
        if isinstance(source, Opaque):
            source = self._convert_in_pytorch(node.args[1], target)
        value = Context(self, node).operand(source, target.dtype)
        value = self._updates[target] = self._fit(value, target.meta)
        updated = Tensor(value, target.meta, target, target.buffer, awaits_update=True)
        self._results[node.args[0]] = updated
        return updated

    def _leave_update(self, node: Node, reason: str | None) -> Opaque:
        """PyTorch writes when the graph has ended, and so after every kernel that reads the input.

        A CPU scalar, such as an optimizer's step count, is like a Python number: no fallback.
        """
        later = list(node.users)
        for user in later:
            if user.op != "output":
                if not shares_memory(user.target):
                    raise Untranslatable(f"{user.target} reads an input after PyTorch writes it")
                later += user.users
        fallback = None if reason is None else Fallback(calls.name_of(node.target), reason)
        self._late_updates.append((node, fallback))
        self._objects[node] = self._object(node.args[0])
        return Opaque("PyTorch has mutated the tensor")

    def _convert_in_pytorch(self, source: Node, like: Tensor) -> Tensor:
        shape, strides = self.sizes.many(like.meta.shape), self.sizes.many(like.meta.stride())
        fallback = Fallback("aten.copy.default", self._results[source].reason)
        call = self._emit(aten.copy.default, (self._inputs[like], source), {}, fallback)
        call.results.append(0)
        return Tensor(self.graph.result(call.value, 0, like.dtype, shape, strides), like.meta)

    def _translate(self, node: Node) -> Tensor | list[Tensor]:
        translation = TRANSLATIONS.get(node.target)
        if translation is None or _traced(node) is None:
            raise Untranslatable("it has no translation")
        for argument in map(self._results.__getitem__, node.all_input_nodes):
            if isinstance(argument, Opaque | Call):
                raise Untranslatable(getattr(argument, "reason", "an operand is a Python object"))
        context = Context(self, node)
        several = isinstance(_traced(node), list | tuple)
        # A result that is passed by value may be computed twice: here, and by PyTorch.
        repeatable = not several and torch.Tag.nondeterministic_seeded not in node.target.tags
        for meta in context.results:
            if reason := self.obstacle(meta, by_value=repeatable):
                raise Untranslatable(reason)

        args, kwargs = map_arg((node.args, node.kwargs), self._results.__getitem__)
        values = translation.function(context, *args, **kwargs)
        if isinstance(values, Tensor):
            return values
        results = []
        for value, meta in zip(values if several else [values], context.results, strict=True):
            result = Tensor(self._fit(value, meta), meta, by_value=meta.device != self.device)
            if translation.view and not result.by_value:
                result.base, result.awaits_update = args[0].root, args[0].awaits_update
                self.offset_in_root(result)
            elif _repeats_elements(meta):
                raise Untranslatable("elements of its result share memory")
            results.append(result)
        return results if several else results[0]

    def _fit(self, value: Value, meta: torch.Tensor) -> Value:
        value = self.graph.cast(value, DTYPES[meta.dtype])
        have, want = self.graph.shape(value), self.sizes.many(meta.shape)
        if have == want:
            return value
        return self.graph.reshape(value, want) if have else self.graph.broadcast_to(value, want)

    def _finish(self) -> None:
        for tensor, value in self._updates.items():
            self.graph.update(tensor.value, value)
        self.checks.add_outputs()
        for tensor, node in self._inputs.items():
            strides = self.sizes.many(tensor.meta.stride()) if tensor in self._viewed else None
            slot, is_gradient = self._objects[node].index, node.name.startswith("tangents")
            self.wiring.add_input(slot, strides, tensor in self._updates, is_gradient)
        calls.wire_calls(self.wiring, self._calls + self._late_calls, self.outputs)

    # Calls into PyTorch. Pure Python arithmetic is called only if its object is needed.

    def _call(self, node: Node, reason: str | None) -> Call:
        if _storages(_traced(node)) & self._mutated:
            for source in node.all_input_nodes:
                held = self._results[source]
                if isinstance(held, Tensor) and held.root in self._inputs:
                    raise Untranslatable(f"{node.target} views an input that is mutated")
        fallback = None if reason is None else Fallback(calls.name_of(node.target), reason)
        self._call_of[node] = self._emit(node.target, node.args, node.kwargs, fallback)
        return self._call_of[node]

    def _emit(
        self, target: Callable[..., Any], args: Any, kwargs: Any, fallback: Fallback | None
    ) -> Call:
        operands: list[Value] = []
        args, kwargs = self._pattern((args, kwargs), operands)
        value = self.graph.call(calls.name_of(target), operands)
        self._calls.append(Call(value, target, tuple(args), dict(kwargs), fallback))
        return self._calls[-1]

    def _scalar_call(
        self, target: Callable[..., Any], args: Any, kwargs: Any, dtype: DType
    ) -> Value:
        call = self._emit(target, args, kwargs, None)
        call.results.append(0)
        return self.graph.result(call.value, 0, dtype, [], [])

    def _pattern(self, nodes: Any, operands: list[Value], *, at_end: bool = False) -> Any:
        """Replaces nodes by what the runner needs in order to make their Python objects."""

        @functools.cache
        def operand(x: Tensor) -> TensorRef:
            if x.awaits_update and not at_end:
                operands.append(self.buffer(Tensor(x.value, x.meta)))
            else:
                operands.append(self.buffer(x))
            return TensorRef(len(operands) - 1)

        def replace(node: Any) -> Any:
            if not isinstance(node, Node):
                return operand(node) if isinstance(node, Tensor) else node
            result = self._results[node]
            if isinstance(result, list):
                return [operand(x) for x in result]
            if isinstance(result, Tensor) and not result.by_value:
                return operand(result)
            if isinstance(result, Number) and result.size is not None:
                return result.size if result.size.constant is None else result.size.constant
            return None if result is None else self._object(node)

        return map_aggregate(nodes, replace)

    def _object(self, node: Node) -> SlotRef:
        if node not in self._objects:
            if codes := getattr(self._results[node], "bytes", None):
                call = self._emit(aten.view.dtype, (codes, codes.meta.dtype), {}, None)
            else:
                call = self._call_of.get(node) or self._call(node, None)
            call.kept = self._objects[node] = SlotRef(self.wiring.add_slot())
        return self._objects[node]


def _repeats_elements(meta: torch.Tensor) -> bool:
    sizes, strides = [formula(n) for n in meta.shape], [formula(n) for n in meta.stride()]
    pairs = zip(sizes, strides, strict=True)
    return 0 not in sizes and any(stride == 0 and size != 1 for size, stride in pairs)
