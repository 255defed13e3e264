"""Running a body on one chunk of rows after another."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule
from torch.fx.node import map_arg

from crossfuse.pytorch.chunks.body import Body, Operand, Role
from crossfuse.pytorch.chunks.stages import compile_body
from crossfuse.pytorch.graphs import BoxedFunction, Subprogram, arguments_of, traced
from crossfuse.pytorch.options import Options
from crossfuse.pytorch.run.entry import has_tangent
from crossfuse.pytorch.torch_internals import disable_current_modes, tracing_with_symbol

aten = torch.ops.aten


def _as_matrix(x: Tensor, operand: Operand) -> Tensor:
    if operand.role is Role.WHOLE:
        return x[0] if x.dim() == 3 else x
    if operand.role is Role.CLASSES:
        return x.reshape(1, -1)
    return x if operand.columns is None else x.movedim(operand.columns, -1).flatten(0, -2)


def _is_plain(x: Tensor) -> bool:
    return type(x) in (Tensor, torch.nn.Parameter) and not has_tangent(x)


class Loop(Subprogram):
    """Takes a body's inputs, and returns its results and its sums over all the rows.

    The first chunk starts the sums, and has whatever rows do not fill a chunk. The others have
    `length` rows and add to the sums. Each of these two is compiled when it first runs, so neither
    the calling graph nor the time to compile grows with the number of chunks.
    """

    __name__ = "in_chunks"

    def __init__(self, body: Body, length: int, rows_vary: bool, options: Options) -> None:
        self._graph, self._result_count = body.graph, len(body.results)
        self._operands = [operand for _, operand in body.inputs]
        self._by_rows = [x.role is Role.ROWS for x in self._operands]
        self._length, self._rows_vary, self._options = length, rows_vary, options
        self._compiled: dict[Any, BoxedFunction] = {}
        torch.compiler.allow_in_graph(self)  # Compiled autograd gives Dynamo the backward graph.

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        torch.compiler.allow_in_graph(self)

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        matrices = [*itertools.starmap(_as_matrix, zip(inputs, self._operands, strict=True))]
        rows, count = matrices[self._by_rows.index(True)].shape[0], self._result_count
        if not all(map(_is_plain, inputs)) or rows < 2:
            # Compiled autograd traces it, or a gradient has a tangent. Kernels can take neither.
            return list(GraphModule(torch.nn.Module(), self._variant(adding=False))(*matrices))

        first = (rows - 2) % self._length + 2  # A symbolic size cannot be 1.
        results: list[Tensor] = []
        sums: list[Tensor] = []
        for start, end in itertools.pairwise([0, *range(first, rows + 1, self._length)]):
            pairs = zip(matrices, self._by_rows, strict=True)
            arguments = [x[start:end].contiguous() if by_rows else x for x, by_rows in pairs]
            parts = self._function_for(arguments, sums, is_first=start == 0)(arguments + sums)
            if start == 0:
                results = [x.new_empty(rows, x.shape[1]) for x in parts[:count]]
                sums = list(parts[count:])
            for result, part in zip(results, parts, strict=False):
                result[start:end] = part
        return results + sums

    def _variant(self, adding: bool) -> Graph:
        """A copy of the body, or one that takes the sums too, and adds to them in place."""
        graph = Graph()
        outputs = list(graph.graph_copy(self._graph, {}))
        for term in outputs[self._result_count :] if adding else ():
            with graph.inserting_after(arguments_of(graph)[-1]):
                total = graph.placeholder(f"sum_of_{term.name}")
            if term.target is aten.mm.default:
                term.target, term.args = aten.addmm.default, (total, *term.args)
            else:
                term = graph.call_function(aten.add.Tensor, (total, term))
            graph.call_function(aten.copy_.default, (total, term))
        graph.output(outputs[: self._result_count] if adding else outputs)
        return graph

    def _function_for(
        self, inputs: Sequence[Tensor], sums: Sequence[Tensor], is_first: bool
    ) -> BoxedFunction:
        # Kernels for a fixed number of rows are the faster.
        varying = self._by_rows if is_first and self._rows_vary else []
        pairs = list(itertools.zip_longest([*inputs, *sums], varying))
        key = tuple(x.shape[1] if varies else (x.shape, x.stride()) for x, varies in pairs)
        if key not in self._compiled:
            graph = self._variant(adding=not is_first)
            with tracing_with_symbol(self._length) as rows:
                for node, (x, varies) in zip(arguments_of(graph), pairs, strict=True):
                    layout = (
                        ((rows, x.shape[1]), (x.shape[1], 1)) if varies else (x.shape, x.stride())
                    )
                    node.meta["val"] = torch.empty_strided(*layout, dtype=x.dtype, device=x.device)
                for node in graph.nodes:
                    if node.op == "call_function":
                        args, kwargs = map_arg((node.args, node.kwargs), traced)
                        node.meta["val"] = node.target(*args, **kwargs)
            with disable_current_modes():  # The user's must not see the traced values.
                module = GraphModule(torch.nn.Module(), graph)
                self._compiled[key] = compile_body(module, self._options)
        return self._compiled[key]
