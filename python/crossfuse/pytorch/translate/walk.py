"""Walks an ATen graph, translating each node or leaving it to PyTorch."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from crossfuse._calls import Call
from crossfuse._native import Graph, SlotRef, Value, Wiring
from crossfuse._products import Chooser
from crossfuse._profile import Fallback, Product
from crossfuse._torch_devices import Rounding
from crossfuse.errors import InvalidArgumentError
from crossfuse.pytorch import operators
from crossfuse.pytorch.graphs import (
    BetterInLibrary,
    Subprogram,
    Untranslatable,
    arguments_of,
    traced,
)
from crossfuse.pytorch.operators import CHECK, KEEP, overloads, packet_of
from crossfuse.pytorch.tensors import (
    DTYPES,
    carrier_like,
    is_carried,
    is_expanded,
    obstacle,
    storage_of,
    to_carrier,
)
from crossfuse.pytorch.torch_internals import OpOverload, disable_current_modes, formula, schema_of
from crossfuse.pytorch.translate import carried, labels, products, updates
from crossfuse.pytorch.translate.context import BY_NAME, TRANSLATIONS, Context, shares_memory
from crossfuse.pytorch.translate.graph_builder import GraphBuilder
from crossfuse.pytorch.translate.ops import numbers
from crossfuse.pytorch.translate.values import (
    Carried,
    Number,
    Opaque,
    Tensor,
    carrier_of,
    is_in_graph,
)

aten = torch.ops.aten

_NUMBER_KINDS = {torch.SymBool: bool, torch.SymInt: int, torch.SymFloat: float}
_NUMBER_KINDS |= {kind: kind for kind in (bool, int, float)}
_DROPPED = frozenset([*overloads("_assert_tensor_metadata"), KEEP])
_ASSERTIONS = frozenset(
    overloads("_assert_scalar _assert_async.msg sym_constrain_range sym_constrain_range_for_size")
)
_DIVISIONS = (operator.truediv, operator.floordiv, operator.mod)
_SIZE_QUERIES = frozenset(overloads("sym_size.int sym_stride.int sym_numel sym_storage_offset"))


@dataclass(frozen=True)
class Translated:
    graph: Graph
    wiring: Wiring
    outputs: Any  # The pattern of what a run returns.
    fallbacks: list[Fallback]
    products: list[Product]
    origins: labels.Origins
    # A run takes more arguments: the carrier of the one at each of these places, or else None.
    carriers: list[int | None]


def translate(
    module: GraphModule,
    device: torch.device,
    rounding: Rounding,
    donated: Sequence[int] = (),
    chooser: Chooser | None = None,
) -> Translated:
    """Raises Untranslatable if only running the whole module in PyTorch would be right.

    Without a `chooser`, PyTorch keeps every matrix product.
    """
    arguments = arguments_of(module.graph)
    freed = {x for i, x in enumerate(arguments) if i in donated}
    builder = GraphBuilder(arguments, device, rounding)
    return _walk(module, builder, freed, chooser or Chooser(preference="library"))


def translate_alone(module: GraphModule, chooser: Chooser, names: dict[Any, str]) -> GraphBuilder:
    """For a saved model. Every tensor argument is an input of the graph, even if it is unused.

    `names` are those of the symbols, which the graphs of an entry point share.
    """
    builder = GraphBuilder(arguments_of(module.graph), torch.device("cpu"), "cpu", exported=True)
    builder.sizes.names = names
    _walk(module, builder, set(), chooser)
    return builder


def _walk(
    module: GraphModule, builder: GraphBuilder, freed: set[Node], chooser: Chooser
) -> Translated:
    for node in module.graph.nodes:
        if isinstance(node.target, OpOverload) and str(node.target) in BY_NAME:
            TRANSLATIONS[node.target] = BY_NAME[str(node.target)]
    builder.python.mutated = _mutated_storages(module)
    builder.python.written_back = updates.written_back(module.graph)
    try:
        return _Walk(module, builder, freed, chooser).run()
    except InvalidArgumentError as problem:
        raise Untranslatable(str(problem)) from problem


def _mutated_storages(module: GraphModule) -> set[int | None]:
    """Also refuses the nodes whose effects a graph of Crossfuse's could not keep."""
    mutated = set()
    for node in module.graph.nodes:
        if node.op in ("call_method", "call_module"):
            raise Untranslatable(f"{node.target} is not an operator")
        if getattr(node.target, "namespace", "") == "streams":
            # Kernels are ordered by their data alone, so they could overtake a wait.
            raise Untranslatable(f"{node.target} orders work between streams")
        if node.target is aten.copy_.default and node.args[0].op == "placeholder":
            mutated.add(storage_of(node.args[0]))
        elif isinstance(node.target, OpOverload) and schema_of(node.target).is_mutable:
            raise Untranslatable(f"{node.target} changes a tensor in place")
    return mutated - {None}


def _is_product(node: Node) -> bool:
    return packet_of(node.target) in operators.PRODUCTS


class _Walk:
    """Each node becomes a Tensor or a list of them, a Number, an Opaque, a Call or None."""

    def __init__(
        self, module: GraphModule, builder: GraphBuilder, donated: set[Node], chooser: Chooser
    ) -> None:
        self._module, self._builder, self._donated = module, builder, donated
        self._g, self._sizes, self._python = builder.graph, builder.sizes, builder.python
        self._values = builder.python.values
        self._updates: dict[Tensor, Value] = {}
        self._late_updates: dict[Node, str | None] = {}  # Those that PyTorch makes, and why.
        self._products = products.choose_all(list(module.graph.nodes), chooser)

    def run(self) -> Translated:
        *nodes, output = self._module.graph.nodes
        origins = labels.Origins()
        for node in nodes:
            origins.attach(self._g, node)
            self._values[node] = self._node(node)
        origins.attach(self._g, output)
        outputs = self._output(output)
        for tensor, value in self._updates.items():
            self._g.update(tensor.value, value)
        self._builder.checks.add_outputs()
        self._python.finish(set(self._updates))
        fallbacks = [call.fallback for call in self._python.calls if call.fallback]
        python, read = self._python, set(self._python.inputs.values())
        carriers = [
            python.slots[x].index if x in read else None
            for x in python.carriers
            if x.op == "placeholder"
        ]
        chosen = [*self._products.values()]
        return Translated(self._g, python.wiring, outputs, fallbacks, chosen, origins, carriers)

    def _is_translated(self, node: Node) -> bool:
        if node in self._products:
            return self._products[node].generated
        special = (aten.copy_.default, aten._local_scalar_dense.default, CHECK)
        if carried.is_involved(node):
            return node.target in carried.OPS or node.target in special
        return node.target in TRANSLATIONS or node.target in special

    def _node(self, node: Node) -> Any:
        if node.op == "placeholder":
            return self._source(node, traced(node))
        if node.op == "get_attr":
            content = operator.attrgetter(node.target)(self._module)
            self._python.slots[node] = SlotRef(self._python.wiring.add_constant(content))
            if is_carried(content):
                with disable_current_modes():
                    carrier = to_carrier(content)
                self._python.carriers[node] = self._python.wiring.add_constant(carrier)
                return self._source(node, traced(node))
            return self._source(node, content)
        if node.target in _DROPPED:
            return None
        if node.target is CHECK and isinstance(holds := self._values[node.args[0]], Tensor):
            return self._builder.checks.require(node, holds.value, node.args[1])
        if self._builder.exported and node.target is aten._assert_scalar.default:
            number = self._values.get(node.args[0])
            if isinstance(number, Number) and number.value is not None:
                return self._builder.checks.require(node, number.value, node.args[1])
        if node.target in _ASSERTIONS or node.target is CHECK:
            return self._python.call_node(node)
        if node.target is operator.getitem:
            return self._item(node)
        if type(traced(node)) in _NUMBER_KINDS:
            return self._arithmetic(node)
        try:
            if node.target is aten.copy_.default:
                return self._update(node)
            if carried.is_involved(node):
                return carried.translate(self._builder, node)
            return self._op(node)
        except BetterInLibrary:
            return self._leave_op(node, "", by_choice=True)
        except (Untranslatable, InvalidArgumentError) as problem:
            return self._leave_op(node, str(problem))

    def _source(self, node: Node, meta: Any) -> Any:
        if type(meta) in _NUMBER_KINDS:
            return self._number(node, meta)
        # Where an input is mutated the core must see them all, so that it can refuse overlap. To
        # place a product, it must see the operands that it can free.
        is_freed = node in self._donated and any(map(_is_product, node.users))
        sees_all = self._python.mutated or self._builder.exported
        if not (sees_all or is_freed or any(map(self._is_translated, node.users))):
            return Opaque(obstacle(meta) or "")
        is_written = storage_of(meta) in self._python.mutated
        if is_carried(meta) and not (meta.is_conj() and is_written):
            if reason := self._builder.obstacle(like := carrier_like(meta)):
                return Opaque(reason)
            return carried.unpack(self._builder, meta, self._input(node, like), is_held=True)
        if reason := self._builder.obstacle(meta, by_value=True):
            return Opaque(reason)
        if meta.device != self._builder.device:
            return Tensor(self._builder.scalar(node, DTYPES[meta.dtype]), meta, by_value=True)
        return self._input(node, meta)

    def _input(self, node: Node, meta: torch.Tensor) -> Tensor:
        value = self._g.input(DTYPES[meta.dtype], self._sizes.many(meta.shape), node.name)
        tensor = Tensor(value, meta, buffer=value)
        self._python.inputs[tensor] = node
        return tensor

    def _output(self, node: Node) -> Any:
        for x in node.all_input_nodes:
            value = self._values[x]
            is_held = isinstance(value, Opaque) or getattr(value, "is_held", False)
            if is_held and getattr(x.target, "is_view", False):
                # AOTAutograd would make it again from its `_base`, and misread one of another type.
                self._python.keep(x, self._python.call(aten.detach.default, (x,)))
        operands: list[Value] = []
        outputs, *late = [
            self._python.pattern(nodes, operands, at_end=True)
            for nodes in (node.args[0], *(update.args for update in self._late_updates))
        ]
        for args, reason in zip(late, self._late_updates.values(), strict=True):
            self._python.add_call(Value(), aten.copy_.default, args, {}, reason)
        for value in operands:
            self._g.output(value)
        return outputs

    def _number(self, node: Node, meta: Any) -> Number:
        kind = _NUMBER_KINDS[type(meta)]
        return Number(node, kind, self._sizes.integer(meta) if kind is int else None)

    def _arithmetic(self, node: Node) -> Number:
        number = self._number(node, traced(node))
        args = map_arg(node.args, self._values.__getitem__)
        if node.target in _DIVISIONS and (divisor := getattr(args[1], "size", None)) is not None:
            self._sizes.assume(divisor.max(-divisor) - 1)
        if number.size is not None:
            return number
        number.value = numbers.translate(Context(self._builder, node), number, args)
        is_op = isinstance(node.target, OpOverload) and node.target not in _SIZE_QUERIES
        if number.value is None and is_op:
            self._python.call_node(node, "it has no translation")
        return number

    def _op(self, node: Node) -> Tensor | list[Tensor]:
        translation = TRANSLATIONS.get(node.target)
        if node in self._products and not self._products[node].generated:
            raise Untranslatable(self._products[node].reason)
        if translation is None or traced(node) is None:
            raise Untranslatable("it has no translation")
        for argument in map(self._values.__getitem__, node.all_input_nodes):
            if isinstance(argument, Opaque | Call):
                raise Untranslatable(getattr(argument, "reason", "an operand is a Python object"))
        context, device = Context(self._builder, node), self._builder.device
        several = isinstance(traced(node), list | tuple)
        # A result that is passed by value may be computed twice: here, and by PyTorch.
        repeatable = not several and torch.Tag.nondeterministic_seeded not in getattr(
            node.target, "tags", ()
        )
        for meta in context.results:
            if meta is not None and (reason := self._builder.obstacle(meta, by_value=repeatable)):
                raise Untranslatable(reason)

        args, kwargs = map_arg((node.args, node.kwargs), self._values.__getitem__)
        values = translation.function(context, *args, **kwargs)
        if isinstance(values, Tensor):
            return values
        results: list[Any] = []
        for value, meta in zip(values if several else [values], context.results, strict=True):
            if meta is None:  # A gradient that was not asked for.
                results.append(None)
                continue
            result = Tensor(self._builder.fit(value, meta), meta, by_value=meta.device != device)
            if translation.view and not result.by_value:
                result.base, result.awaits_update = args[0].root, args[0].awaits_update
                self._builder.buffers.offset_in_root(result)
            elif is_expanded(meta) and 0 not in map(formula, meta.shape):
                raise Untranslatable("elements of its result share memory")
            results.append(result)
        return results if several else results[0]

    # The ops that PyTorch runs, and their results.

    def _leave_op(self, node: Node, reason: str, by_choice: bool = False) -> Any:
        if product := self._products.get(node):
            self._products[node] = replace(product, generated=False, reason=reason)
        is_seed = (node.target, node.args) == operators.SEED_DRAW
        expected = packet_of(node.target) in operators.LIBRARY or is_seed or carried.is_view(node)
        expected = expected or by_choice or isinstance(node.target, Subprogram)
        call = self._python.call_node(
            node, None if expected or product else reason, self._is_pure(node)
        )
        return call if isinstance(traced(node), list | tuple) else self._result(node, node, call, 0)

    def _is_pure(self, node: Node) -> bool:
        """Whether the core may move its call. Other ops may raise, draw, wait or have effects.

        The core sees only tensors, so the call must not take an object from another or leave one.
        """
        if not _is_product(node):
            return False
        results = node.users if isinstance(traced(node), list | tuple) else [node]
        return not any(self._builder.obstacle(traced(x)) for x in results) and all(
            x.op != "call_function" or is_in_graph(self._values[x]) for x in node.all_input_nodes
        )

    def _item(self, node: Node) -> Any:
        container, index = self._values[node.args[0]], node.args[1]
        if isinstance(container, list):
            return container[index]
        if isinstance(container, Call) and isinstance(index, int) and index >= 0:
            return self._result(node, node.args[0], container, index)
        return self._left_in_python(node, "it is part of a Python object")

    def _left_in_python(self, node: Node, reason: str) -> Number | Opaque:
        meta = traced(node)
        return self._number(node, meta) if type(meta) in _NUMBER_KINDS else Opaque(reason)

    def _result(self, node: Node, producer: Node, call: Call, index: int) -> Any:
        meta = traced(node)
        if operators.is_pending_collective(producer.target):
            return self._left_in_python(node, "a collective is still writing the tensor")
        if reason := self._builder.obstacle(meta):
            return Opaque(reason, True) if is_carried(meta) else self._left_in_python(node, reason)
        private = index > 0 and packet_of(producer.target) in operators.PRIVATE_RESULTS
        if not node.users or (private and not any(map(self._is_translated, node.users))):
            return Opaque("")
        return self._tensor_from(call, index, meta)

    def _tensor_from(self, call: Call, index: int, meta: torch.Tensor) -> Tensor:
        value = call.result(self._g, index, DTYPES[meta.dtype], *self._sizes.layout(meta))
        return Tensor(value, meta, buffer=value)

    # Updates of inputs.

    def _update(self, node: Node) -> Tensor | Carried | Opaque:
        given, source = (self._values[arg] for arg in node.args[:2])
        target = carrier_of(given).root if isinstance(given, Tensor | Carried) else given
        if target not in self._python.inputs:
            return self._leave_update(node, target.reason if isinstance(target, Opaque) else None)
        argument = self._python.inputs[target]
        meta, context = traced(argument), Context(self._builder, node)
        if isinstance(source, Opaque):  # PyTorch converts it.
            reason = None if source.can_be_carried else source.reason
            call = self._python.call(aten.copy.default, (argument, node.args[1]), reason=reason)
            if isinstance(given, Carried):
                call.kept = SlotRef(self._python.wiring.add_slot())
                call = self._python.call(to_carrier, (call.kept,))
            value = self._tensor_from(call, 0, target.meta).value
        elif carried.is_involved(node):
            value = carrier_of(carried.converted(context, source, meta)).value
        else:
            value = context.operand(source, target.dtype)
        value = self._updates[target] = self._builder.fit(value, target.meta)
        updated = Tensor(value, target.meta, target, target.buffer, awaits_update=True)
        result: Tensor | Carried = updated
        if isinstance(given, Carried):
            self._python.slots[node] = self._python.slots[argument]
            result = carried.unpack(self._builder, meta, updated, is_held=True)
        self._values[node.args[0]] = result
        return result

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
        self._late_updates[node] = reason
        self._python.slots[node] = self._python.slot(node.args[0])
        return Opaque("PyTorch has mutated the tensor")
