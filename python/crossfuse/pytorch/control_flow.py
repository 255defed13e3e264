"""`cond`, `while_loop`, `scan` and `map`, whose bodies are graphs of their own."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch.fx import GraphModule, Node

from crossfuse._profile import Fallback
from crossfuse.pytorch.graphs import BoxedFunction, Compiled, Subprogram, updated_within
from crossfuse.pytorch.torch_internals import tree_leaves


@dataclass(frozen=True)
class Flow:
    """Each body takes the carried values, a slice of each sliced one, and then the fixed ones."""

    kind: Literal["cond", "while", "scan"]
    bodies: list[GraphModule]  # Both branches; or the test and the body; or the one step.
    predicate: list[Any]  # Empty, but for a cond.
    carried: list[Any]
    sliced: list[Any]
    fixed: list[Any]

    @property
    def operands(self) -> list[Any]:
        return self.predicate + self.carried + self.sliced + self.fixed


def flow_of(module: GraphModule, node: Node) -> Flow | None:
    if getattr(node.target, "namespace", None) != "higher_order" or any(node.kwargs.values()):
        return None

    def bodies(*attributes: Node) -> list[GraphModule]:
        return [operator.attrgetter(x.target)(module) for x in attributes]

    match node.target.__name__, node.args:
        case "cond", (predicate, first, second, fixed):
            flow = Flow("cond", bodies(first, second), [predicate], [], [], [*fixed])
        case "while_loop", (test, body, carried, fixed):
            flow = Flow("while", bodies(test, body), [], [*carried], [], [*fixed])
        case "scan", (step, carried, sliced, fixed) if sliced:
            flow = Flow("scan", bodies(step), [], [*carried], [*sliced], [*fixed])
        case "map_impl", (step, sliced, fixed):
            flow = Flow("scan", bodies(step), [], [], [*sliced], [*fixed])
        case _:
            return None
    return None if any(updated_within(body.graph) for body in flow.bodies) else flow


class _Branch(Subprogram):
    __name__ = "cond"

    def __init__(self, functions: Sequence[BoxedFunction]) -> None:
        self._first, self._second = functions

    def __call__(self, predicate: Any, *fixed: Any) -> Any:
        return (self._first if predicate else self._second)([*fixed])


class _While(Subprogram):
    __name__ = "while_loop"

    def __init__(self, functions: Sequence[BoxedFunction], carried: int) -> None:
        (self._test, self._body), self._carried = functions, carried

    def __call__(self, *operands: Any) -> Any:
        first, fixed = operands[: self._carried], operands[self._carried :]
        carried = first
        while tree_leaves(self._test([*carried, *fixed]))[0]:
            carried = self._body([*carried, *fixed])
        return (
            [x.clone() if torch.is_tensor(x) else x for x in first] if carried is first else carried
        )


class _Scan(Subprogram):
    __name__ = "scan"

    def __init__(self, step: BoxedFunction, carried: int, sliced: int) -> None:
        self._step, self._carried, self._end = step, carried, carried + sliced

    def __call__(self, *operands: Any) -> Any:
        carried, rows = operands[: self._carried], []
        for slices in zip(*(x.unbind() for x in operands[self._carried : self._end]), strict=True):
            results = self._step([*carried, *slices, *operands[self._end :]])
            carried = results[: self._carried]
            rows.append(results[self._carried :])
        if not rows:
            raise RuntimeError("a scan needs at least one step")
        return [
            *carried,
            *(x[0] if x[0] is None else torch.stack(x) for x in zip(*rows, strict=True)),
        ]


def compile_bodies(
    module: GraphModule, compile_body: Callable[[GraphModule], Compiled]
) -> list[Fallback]:
    """Makes each of the module's flows a call that runs compiled bodies."""
    fallbacks = []
    for node in list(module.graph.nodes):
        if not (flow := flow_of(module, node)):
            continue
        each = [compile_body(body) for body in flow.bodies]
        fallbacks += [fallback for body in each for fallback in body.fallbacks]
        functions, attributes = [body.function for body in each], node.all_input_nodes
        if flow.kind == "cond":
            node.target = _Branch(functions)
        elif flow.kind == "while":
            node.target = _While(functions, len(flow.carried))
        else:
            node.target = _Scan(functions[0], len(flow.carried), len(flow.sliced))
        node.args, node.kwargs = tuple(flow.operands), {}
        for attribute in attributes:
            if attribute.op == "get_attr" and not attribute.users:
                module.graph.erase_node(attribute)
    module.recompile()
    return fallbacks
