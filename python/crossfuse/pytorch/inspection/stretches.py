"""Cuts stretches of consecutive ops out of a graph of Dynamo's, and finds one that diverges."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from crossfuse.pytorch.graphs import arguments_of
from crossfuse.pytorch.inspection.accuracy import copies, writable
from crossfuse.pytorch.torch_internals import example_value, tree_map


class Stretches:
    """Of one call of the graph. A stretch is a range of positions among `ops`."""

    def __init__(self, module: GraphModule, arguments: Sequence[Any]) -> None:
        self._module, self._arguments = module, list(arguments)
        # Every stretch has all the nodes that enter and leave blocks such as `autocast`.
        self._everywhere = set[Node]()
        for node in module.graph.nodes:
            is_valueless = node.op == "call_function" and example_value(node) is None
            if node.op == "get_attr" or (
                is_valueless and self._everywhere >= {*node.all_input_nodes}
            ):
                self._everywhere.add(node)
        calls = [node for node in module.graph.nodes if node.op.startswith("call")]
        self.ops = [node for node in calls if node not in self._everywhere]

    def cut(self, stretch: range) -> tuple[GraphModule, dict[Node, Any]]:
        """A module of those ops, and eager's values for its arguments."""
        ops = self.ops[stretch.start : stretch.stop]
        inside = {*ops, *self._everywhere}
        inputs = [*dict.fromkeys(x for op in ops for x in op.all_input_nodes if x not in inside)]
        outputs = [op for op in ops if not inside.issuperset(op.users)]
        earlier = self._extract(arguments_of(self._module.graph), self.ops[: stretch.start], inputs)
        with torch.set_grad_enabled(torch.is_grad_enabled()):
            values = earlier.forward(*self._fresh_arguments())
        return self._extract(inputs, ops, outputs), dict(zip(inputs, values, strict=True))

    def find_draws(self, random_state: Callable[[], bytes]) -> list[int]:
        """The positions of the ops that change the state."""
        drawing, start = set[Node](), random_state()

        class Watcher(torch.fx.Interpreter):  # type: ignore[misc]
            def run_node(self, node: Node) -> Any:
                before, value = random_state(), super().run_node(node)
                drawing.update([node] if random_state() != before else [])
                return value

        with torch.set_grad_enabled(torch.is_grad_enabled()):
            self._module.forward(*self._fresh_arguments())
        if random_state() != start:  # Asking a GPU at each op would be slow.
            with torch.set_grad_enabled(torch.is_grad_enabled()):
                Watcher(self._module).run(*self._fresh_arguments())
        return [i for i, op in enumerate(self.ops) if op in drawing]

    def _fresh_arguments(self) -> Any:
        return tree_map(writable, self._arguments, copies(self._arguments))

    def _extract(self, inputs: list[Node], ops: list[Node], outputs: list[Node]) -> GraphModule:
        graph, kept = Graph(), {*ops, *self._everywhere}
        made = {node: graph.placeholder(node.name) for node in inputs}
        for node in self._module.graph.nodes:
            if node in kept:
                made[node] = graph.node_copy(node, made.__getitem__)
        graph.output(tuple(made[node] for node in outputs))
        return GraphModule(self._module, graph)


def narrow(stretch: range, diverges: Callable[[range], bool]) -> range:
    """The earliest and shortest stretch found that still diverges, as this one must.

    A wrong kernel may exist only while several ops are fused, so halves overlap.
    """
    while len(stretch) > 1:
        half = (len(stretch) + 1) // 2
        starts = dict.fromkeys([0, (len(stretch) - half) // 2, len(stretch) - half])
        if not (found := next(filter(diverges, (stretch[i : i + half] for i in starts)), None)):
            break
        stretch = found
    step = len(stretch) // 2
    while step:
        shorter = [x for x in (stretch[:-step], stretch[step:]) if x]
        if found := next(filter(diverges, shorter), None):
            stretch = found
        else:
            step //= 2
    return stretch
