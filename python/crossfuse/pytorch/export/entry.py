"""Translates a traced program, or a part of one, into a graph that needs nothing of PyTorch's."""

from __future__ import annotations

import collections
import functools
import operator
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import free_symbols

from crossfuse._native import Expr, Graph
from crossfuse._products import Chooser
from crossfuse.pytorch import torch_internals as internals
from crossfuse.pytorch.graphs import Untranslatable, arguments_of, calls_of, traced, updated_within
from crossfuse.pytorch.operators import aten, overloads
from crossfuse.pytorch.tensors import is_carried, to_carrier
from crossfuse.pytorch.translate import byte_offsets
from crossfuse.pytorch.translate.sizes import Sizes
from crossfuse.pytorch.translate.walk import translate_alone

# The arguments of a module that are the model's own tensors, with their names.
Weights = dict[Node, tuple[str, torch.Tensor]]


@dataclass
class Weight:
    name: str
    value: torch.Tensor
    is_updated: bool

    def __post_init__(self) -> None:
        if is_carried(self.value):
            self.value = to_carrier(self.value)


@dataclass(frozen=True, eq=False)
class Entry:
    graph: Graph
    weights: list[Weight]  # The graph's last inputs.
    example: list[int]  # For each of its symbols.
    results: int  # Its first outputs, which the caller gets.
    symbol_slots: list[int]  # For each symbol, the argument of the module that holds it.


def _margin(sizes: Sizes, condition: sympy.Basic) -> Expr:
    """What is at least 0 exactly where the condition holds."""
    if condition in (sympy.true, sympy.false):
        return Expr(0 if condition else -1)
    if isinstance(condition, sympy.And | sympy.Or):
        margins = [_margin(sizes, part) for part in condition.args]
        return functools.reduce(Expr.min if isinstance(condition, sympy.And) else Expr.max, margins)
    if isinstance(condition, sympy.Not):
        return -_margin(sizes, condition.args[0]) - 1
    if not isinstance(condition, sympy.Rel):
        raise Untranslatable(f"it assumes {condition}, which is no comparison of sizes")
    gap = sizes.convert(condition.lhs) - sizes.convert(condition.rhs)
    margin: Expr = {
        "==": gap.min(-gap),
        "!=": gap.max(-gap) - 1,
        ">=": gap,
        ">": gap - 1,
        "<=": -gap,
        "<": -gap - 1,
    }[condition.rel_op]
    return margin


def _take_assertions(module: GraphModule) -> list[sympy.Basic]:
    """Those on sizes alone need no kernel, and no Python."""
    known = set(free_symbols([traced(x) for x in arguments_of(module.graph)]))
    conditions = []
    for node in calls_of(module.graph, aten._assert_scalar.default):
        holds = traced(node.args[0]) if isinstance(node.args[0], Node) else node.args[0]
        if holds is True:
            module.graph.erase_node(node)
        elif isinstance(holds, torch.SymBool) and internals.formula(holds).free_symbols <= known:
            conditions.append(internals.formula(holds))
            module.graph.erase_node(node)
    for op in overloads("sym_constrain_range sym_constrain_range_for_size"):
        for node in calls_of(module.graph, op):  # A symbol's range says the same.
            module.graph.erase_node(node)
    return conditions


class Translator:
    """Translates the graphs of one entry point, and gathers all that would need PyTorch."""

    def __init__(self, example: torch.Tensor) -> None:
        self.example = example  # Any of the traced tensors.
        self._calls: collections.Counter[str] = collections.Counter()
        self._names: dict[Any, str] = {}

    def refuse_calls(self) -> None:
        if self._calls:
            lines = [f"\n  {count} x {call}" for call, count in self._calls.items()]
            raise Untranslatable("these ops would need PyTorch:" + "".join(lines))

    def translate(self, module: GraphModule, own: Weights, conditions: list[sympy.Basic]) -> Entry:
        """The weights follow the module's other tensors among its arguments."""
        chooser, asserted = Chooser(preference="generated"), _take_assertions(module)
        byte_offsets.remove(module, chooser)
        module.graph.eliminate_dead_code()
        arguments = arguments_of(module.graph)
        for node in own:
            if not node.users:
                module.graph.erase_node(node)
        updated = set(updated_within(module.graph))
        if names := [node.name for node in updated if node not in own]:
            raise Untranslatable(
                f"it updates its input {names[0]}; make that a buffer of the module"
            )

        builder = translate_alone(module, chooser, self._names)
        self._calls.update(builder.python.describe_calls())
        weights = []
        for tensor, node in builder.python.inputs.items():
            if node in own:
                weights.append(Weight(*own[node], node in updated))
            elif node.op == "get_attr":
                weights.append(Weight(node.name, operator.attrgetter(node.target)(module), False))
            elif tensor.is_aliased and not self._calls:
                raise Untranslatable(f"it reads its input {node.name} by that input's strides")
        sizes = builder.sizes
        # Any other is about an input's strides, and the graph is right for all of those.
        for condition in [*filter(sizes.has_sizes_for, conditions), *asserted]:
            margin = _margin(sizes, condition)
            message = f"the model was exported for sizes with {sizes.describe(condition)}"
            builder.graph.require(margin, message)
        for assumed in sizes.assumed:
            builder.graph.require(assumed, "the model divides by a size that is 0")
        left = arguments_of(module.graph)
        slots = [arguments.index(left[slot]) for slot in sizes.slots]
        results = len(module.graph.output_node().args[0])
        return Entry(builder.graph, weights, sizes.examples, results, slots)
