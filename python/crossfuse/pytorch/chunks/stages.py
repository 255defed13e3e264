"""Compiling a body so that it holds one chunk of logits, and no copy of a weight's gradient.

A body runs as up to three graphs: the logits, the work on each row, and the products of the logits'
gradient. That gradient is then written over the logits, and is computed once for all its products.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch.fx import GraphModule, Node

from crossfuse._profile import Product, record
from crossfuse.pytorch.compiler import compile_aten
from crossfuse.pytorch.graphs import BoxedFunction, ancestors, descendants
from crossfuse.pytorch.operators import overloads
from crossfuse.pytorch.options import Options
from crossfuse.pytorch.run.target import find_target
from crossfuse.pytorch.translate import products, subgraphs

aten = torch.ops.aten
_PRODUCTS = frozenset(overloads("mm addmm"))
_PREPARATIONS = frozenset(overloads("t _to_copy"))
_LOGITS, _ROWS, _GRADIENTS, _LIBRARY = range(4)


def compile_body(module: GraphModule, options: Options) -> BoxedFunction:
    module.graph.eliminate_dead_code()
    nodes = [x for x in module.graph.nodes if x.op == "call_function"]
    every = [x for x in nodes if x.target in _PRODUCTS]
    later = descendants(user for x in every for user in x.users)
    gradients = [x for x in every if x in later]

    stage_of = dict.fromkeys(module.graph.nodes, -1) | dict.fromkeys(nodes, _ROWS)
    first = set(every) - later
    first |= {x for x in nodes if x.target is aten.gather.default and x.args[0] in first}
    logits = ancestors(first, lambda x: x.op == "call_function")
    stage_of |= dict.fromkeys(logits, _LOGITS) | dict.fromkeys(descendants(gradients), _GRADIENTS)
    in_place = _leave_sums_to_library(module, gradients, options)
    stage_of |= dict.fromkeys(in_place, _LIBRARY)
    for node in reversed(nodes):
        # A cast to a narrower type belongs with the rows, as it makes their result smaller.
        if node.target in _PREPARATIONS and node.users and not _narrows(node):
            stage_of[node] = max(stage_of[node], min(stage_of[user] for user in node.users))
    stage_of[module.graph.output_node()] = max(stage_of.values())

    parts = subgraphs.cut(module, stage_of)
    functions: list[BoxedFunction] = []
    for stage, part in enumerate(parts):
        donated = [i for i, x in enumerate(part.inputs) if x in logits and x in part.dropped]
        if stage == _LIBRARY:
            functions.append(functools.partial(_run, part.module, [*in_place.values()]))
        else:
            functions.append(compile_aten(part.module, options, donated).function)
    return subgraphs.chain(module, parts, functions)


def _narrows(node: Node) -> bool:
    return bool(node.meta["val"].element_size() < node.args[0].meta["val"].element_size())


def _leave_sums_to_library(
    module: GraphModule, gradients: list[Node], options: Options
) -> dict[Node, Product]:
    """Where the library adds a product to a sum, it does so in place, which no graph can say."""
    chooser, left = find_target(module, options.device).products(options.products), {}
    for node in (x for x in gradients if x.target is aten.addmm.default):
        if (choice := products.choose(node, chooser)) and not choice.generated:
            (update,) = node.users
            module.graph.erase_node(update)
            node.target, left[node] = aten.addmm_.default, choice
    return left


def _run(module: GraphModule, choices: list[Product], arguments: list[Any]) -> Any:
    record([], [], choices)
    results = module.forward(*arguments)
    arguments.clear()
    return results
