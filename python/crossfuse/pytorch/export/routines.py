"""Cuts a traced program into graphs where data decides a size, a branch or the end of a loop.

Routines then tie the graphs together, as `model_file.h` describes. Only tensors pass between them.
Numbers, and views of weights, are computed again in each graph that uses them.
"""

from __future__ import annotations

import enum
import operator
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import sympy
import torch
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import free_symbols

from crossfuse.pytorch import torch_internals as internals
from crossfuse.pytorch.control_flow import Flow, flow_of
from crossfuse.pytorch.export.entry import Entry, Translator, Weights
from crossfuse.pytorch.graphs import (
    Untranslatable,
    add_call,
    ancestors,
    arguments_of,
    traced,
    traced_tensors,
)
from crossfuse.pytorch.translate import counts, subgraphs
from crossfuse.pytorch.translate.context import shares_memory

aten = torch.ops.aten
_NUMBERS = torch.SymInt | torch.SymBool | torch.SymFloat | int | float


class Kind(enum.IntEnum):
    GRAPH, COND, WHILE, REPEAT = range(4)


class Step(NamedTuple):
    kind: Kind
    callees: list[Any]  # An Entry, or Routines.
    operands: list[int]
    symbols: Sequence[int] = ()
    carried: int = 0


@dataclass(eq=False)
class Routine:
    arguments: int
    steps: list[Step] = field(default_factory=list)
    results: list[int] = field(default_factory=list)


def _is_integer(node: Node) -> bool:
    return isinstance(traced(node), torch.SymInt)


def _symbols_of(nodes: Sequence[Node]) -> set[sympy.Symbol]:
    values = internals.tree_leaves([traced(node) for node in nodes])
    return {
        x for value in values if isinstance(value, torch.Tensor | _NUMBERS) for x in _free(value)
    }


def _free(value: Any) -> Any:
    return free_symbols([*value.shape] if isinstance(value, torch.Tensor) else value)


def _step_by_counter(flow: Flow, examples: list[torch.Tensor]) -> GraphModule:
    """A scan's step, which takes a counter first, and picks its slices from the whole tensors."""
    step = subgraphs.copy(flow.bodies[0])
    graph, arguments = step.graph, arguments_of(step.graph)
    with graph.inserting_before(arguments[0]), internals.tracing_like(examples[0]):
        counter = graph.placeholder("counter")
        counter.meta["val"] = examples[0].new_empty(1, dtype=torch.int64)
    with graph.inserting_before(arguments[-1].next):
        for node, whole in zip(arguments[len(flow.carried) :], examples, strict=False):
            users, node.meta["val"] = list(node.users), whole
            picked = add_call(graph, aten.index_select.default, node, 0, counter)
            picked = add_call(graph, aten.select.int, picked, 0, 0)
            for user in users:
                user.replace_input_with(node, picked)
        following = add_call(graph, aten.add.Tensor, counter, 1)
    output = graph.output_node()
    output.args = ([following, *internals.tree_leaves(output.args)],)
    return step


class _Cutter:
    """Makes one routine. Its graph's nodes wait until a step needs their results."""

    def __init__(self, translator: Translator, module: GraphModule, weights: Weights) -> None:
        self._translator, self._module, self._weights = translator, module, weights
        self._graph = module.graph
        counts.expose(self._graph)
        given = [node for node in arguments_of(self._graph) if node not in weights]
        self._routine = Routine(len(given))
        self._values: dict[Node, int] = {}  # Those that the routine holds.
        self._count = 0
        self._integers: dict[sympy.Expr, Node] = {}  # Held as a tensor of one element.
        self._dims: dict[sympy.Expr, Node] = {}  # A tensor that has a symbol in its shape.
        self._waiting: list[Node] = []
        self._repeatable = set(weights)
        self._hold(given)

    def _hold(self, nodes: Sequence[Node | None]) -> None:
        for node in nodes:
            if node is not None:
                self._note(node, self._count)
            self._count += 1

    def _note(self, node: Node, value: int) -> None:
        self._values[node] = value
        if _is_integer(node):
            self._integers.setdefault(internals.formula(traced(node)), node)
        elif isinstance(traced(node), torch.Tensor):
            for size in map(internals.formula, traced(node).shape):
                if len(size.free_symbols) == 1 and size.is_polynomial():
                    self._dims.setdefault(next(iter(size.free_symbols)), node)

    def run(self, conditions: list[sympy.Basic] | None) -> Routine:
        """An entry point has `conditions` on its inputs' sizes, and its first graph takes all."""
        self._conditions = conditions
        for node in list(self._graph.nodes):
            if flow := flow_of(self._module, node):
                self._add_flow(node, flow)
            elif node.op == "output":
                results = internals.tree_leaves(node.args)
                self._routine.results = self._flush(node, results, always=True)
            elif node.target is counts.ITEM and _is_integer(node) and _symbols_of([node]):
                self._note(node, *self._flush(node, [node.args[0]]))
            elif self._is_repeatable(node):
                self._repeatable.add(node)
            elif node.op != "placeholder" and node not in self._values:
                self._waiting.append(node)
        return self._routine

    def _is_repeatable(self, node: Node) -> bool:
        if node.op != "call_function" or node in self._values:
            return bool(node.op == "get_attr")
        if isinstance(traced(node), _NUMBERS):
            return True
        base = node.args[0] if shares_memory(node.target) else None
        return base in self._repeatable or base in self._values

    def _as_tensor(self, x: Any) -> Node:
        """Fresh and row-major, as every value of a routine is."""
        meta = traced(x) if isinstance(x, Node) else x
        if isinstance(meta, torch.Tensor):
            dense = torch.contiguous_format
            return add_call(self._graph, aten.clone.default, x, memory_format=dense)
        if not isinstance(meta, torch.SymInt | torch.SymBool | int):
            raise Untranslatable(f"a {type(meta).__name__} passes into or out of a branch or loop")
        dtype = torch.bool if isinstance(meta, torch.SymBool | bool) else torch.int64
        node = self._graph.call_function(aten.scalar_tensor.default, (x,), {"dtype": dtype})
        with internals.tracing_like(self._translator.example):
            node.meta["val"] = torch.empty((), dtype=dtype)
        return node

    def _flush(self, user: Node, wanted: Sequence[Any], always: bool = False) -> list[int]:
        """Runs the waiting nodes as a graph. Gives the values of what `user` needs of them."""
        own, self._waiting = self._waiting, []
        inside = {*own, user}
        sources = [x for x in own if x.users.keys() - inside and not always]
        held = {
            i: self._values[x]
            for i, x in enumerate(wanted)
            if isinstance(x, Node) and x in self._values and not always
        }
        sources += [
            x
            for i, x in enumerate(wanted)
            if i not in held and not (isinstance(x, Node) and x in sources)
        ]
        first = self._count
        if own or sources or not self._routine.steps:
            with self._graph.inserting_before(user):
                results = [self._as_tensor(x) for x in sources]
            self._add_graph(own, results)
            for copy in results:
                self._graph.erase_node(copy)
            self._hold([x if isinstance(x, Node) and x in inside else None for x in sources])
        if always:
            return list(range(first, self._count))
        places = {id(x): first + i for i, x in enumerate(sources)}
        return [held[i] if i in held else places[id(x)] for i, x in enumerate(wanted)]

    def _add_graph(self, own: list[Node], results: list[Node]) -> None:
        def is_computed(node: Node) -> bool:
            return node in mine or (node in self._repeatable and node not in self._weights)

        mine = {*own, *results}
        nodes = ancestors(mine, is_computed)
        taken = {x for node in nodes for x in node.all_input_nodes} - set(nodes)
        is_first = self._conditions is not None and not self._routine.steps
        if is_first:
            taken |= {x for x in arguments_of(self._graph) if x not in self._weights}
        for symbol in _symbols_of([*nodes, *taken]):
            if source := self._dims.get(symbol) or self._integers.get(symbol):
                taken.add(source)
        tensors = sorted(x for x in taken if x not in self._weights and not _is_integer(x))
        weights = sorted(x for x in taken if x in self._weights)
        integers = sorted(filter(_is_integer, taken))
        part = subgraphs.extract(self._module, [*tensors, *weights, *integers], nodes, results)
        copies = arguments_of(part.graph)[len(tensors) :]
        entry = self._translator.translate(
            part,
            {copy: self._weights[x] for copy, x in zip(copies, weights, strict=False)},
            (self._conditions or []) if is_first else [],
        )
        # The graph finds the rest of its symbols in its tensors' shapes.
        start = len(tensors) + len(weights)
        given = {
            symbol: integers[slot - start]
            for symbol, slot in enumerate(entry.symbol_slots)
            if slot >= start and internals.formula(traced(integers[slot - start])) not in self._dims
        }
        operands = [self._values[x] for x in [*tensors, *given.values()]]
        self._routine.steps.append(Step(Kind.GRAPH, [entry], operands, [*given]))

    def _add_flow(self, node: Node, flow: Flow) -> None:
        bodies, leading = flow.bodies, flow.predicate + flow.carried
        if flow.kind == "scan":
            with self._graph.inserting_before(node):
                length = add_call(self._graph, aten.sym_size.int, flow.sliced[0], 0)
                start = add_call(
                    self._graph, aten.new_zeros.default, flow.sliced[0], [1], dtype=torch.int64
                )
            self._repeatable.add(length)
            self._waiting.append(start)
            bodies = [_step_by_counter(flow, traced_tensors(*flow.sliced))]
            leading = [length, start, *leading]
        others = flow.sliced + flow.fixed
        is_weight = [isinstance(x, Node) and x in self._weights for x in others]
        passed = [x for x, stays in zip(others, is_weight, strict=True) if not stays]
        operands = self._flush(node, leading + passed)

        callees = []
        for body in map(subgraphs.copy, bodies):
            last = arguments_of(body.graph)[len(arguments_of(body.graph)) - len(others) :]
            pairs = zip(last, others, is_weight, strict=True)
            weights = {own: self._weights[x] for own, x, stays in pairs if stays}
            callees.append(_Cutter(self._translator, body, weights).run(None))
        kind = {"cond": Kind.COND, "while": Kind.WHILE, "scan": Kind.REPEAT}[flow.kind]
        counters = int(kind == Kind.REPEAT)
        self._routine.steps.append(Step(kind, callees, operands, (), len(flow.carried) + counters))
        results: list[Node | None] = [None] * len(callees[-1].results)
        for user in node.users:
            assert user.target is operator.getitem
            self._note(user, self._count + user.args[1] + counters)
        self._hold(results)


def is_needed(module: GraphModule) -> bool:
    """Whether one graph cannot do all."""
    return counts.has_any(module.graph) or any(
        flow_of(module, node) or (node.target is counts.ITEM and _is_integer(node))
        for node in module.graph.nodes
    )


def cut(
    translator: Translator, module: GraphModule, weights: Weights, conditions: list[sympy.Basic]
) -> tuple[Entry, Routine]:
    """An entry point's routine, and the graph of its first step."""
    routine = _Cutter(translator, module, weights).run(conditions)
    return routine.steps[0].callees[0], routine
