"""Translates one exported program into a graph that needs nothing of PyTorch's."""

from __future__ import annotations

import collections
import functools
import operator
from dataclasses import dataclass

import sympy
import torch
from torch.export import ExportedProgram

from crossfuse._native import Expr, Graph
from crossfuse._products import Chooser
from crossfuse.pytorch.export.tracing import Traced, trace
from crossfuse.pytorch.graphs import Untranslatable, arguments_of, updated_within
from crossfuse.pytorch.translate import byte_offsets
from crossfuse.pytorch.translate.graph_builder import GraphBuilder
from crossfuse.pytorch.translate.sizes import Sizes
from crossfuse.pytorch.translate.walk import translate_alone


@dataclass(frozen=True)
class Weight:
    name: str
    value: torch.Tensor
    is_updated: bool


@dataclass(frozen=True)
class Entry:
    graph: Graph
    weights: list[Weight]  # The graph's last inputs.
    example: list[int]  # For each of its symbols.
    results: int  # Its first outputs, which the caller gets.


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


def _refuse_calls(builder: GraphBuilder) -> None:
    calls = collections.Counter(builder.python.describe_calls())
    if calls:
        lines = [f"\n  {count} x {call}" for call, count in calls.items()]
        raise Untranslatable("these ops would need PyTorch:" + "".join(lines))


def _drop_unused(traced: Traced) -> None:
    graph = traced.module.graph
    graph.eliminate_dead_code()
    for node in traced.weights:
        if not node.users:
            graph.erase_node(node)


def translate_entry(program: ExportedProgram) -> Entry:
    """Raises Untranslatable with all that stands in the way."""
    traced = trace(program)
    module, chooser = traced.module, Chooser(preference="generated")
    byte_offsets.remove(module, chooser)
    _drop_unused(traced)
    updated = set(updated_within(module.graph))
    given = [node for node in arguments_of(module.graph) if node not in traced.weights]
    if names := [node.name for node in given if node in updated]:
        raise Untranslatable(f"it updates its input {names[0]}; make that a buffer of the module")

    builder = translate_alone(module, chooser)
    _refuse_calls(builder)
    weights = []
    for tensor, node in builder.python.inputs.items():
        if node in traced.weights:
            weights.append(Weight(*traced.weights[node], node in updated))
        elif node.op == "get_attr":
            weights.append(Weight(node.name, operator.attrgetter(node.target)(module), False))
        elif tensor.is_aliased:
            raise Untranslatable(f"it reads its input {node.name} by that input's strides")
    sizes = builder.sizes
    for condition in traced.conditions:
        # Any other is about an input's strides, and the graph is right for all of those.
        if sizes.has_sizes_for(condition):
            message = f"the model was exported for sizes with {sizes.describe(condition)}"
            builder.graph.require(_margin(sizes, condition), message)
    for assumed in sizes.assumed:
        builder.graph.require(assumed, "the model divides by a size that is 0")
    return Entry(builder.graph, weights, sizes.examples, len(module.graph.output_node().args[0]))
