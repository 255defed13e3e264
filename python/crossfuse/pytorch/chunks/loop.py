"""Running a body on one chunk of rows after another."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule
from torch.fx.node import map_arg

from crossfuse.pytorch.chunks.body import Operand, Role
from crossfuse.pytorch.chunks.stages import compile_body
from crossfuse.pytorch.graphs import BoxedFunction, Subprogram, arguments_of, traced
from crossfuse.pytorch.options import Options
from crossfuse.pytorch.run.entry import has_tangent
from crossfuse.pytorch.torch_internals import disable_current_modes, tracing_with_symbol


def _as_matrix(x: Tensor, operand: Operand) -> Tensor:
    if operand.role is Role.WHOLE:
        return x[0] if x.dim() == 3 else x
    if operand.role is Role.CLASSES:
        return x.reshape(1, -1)
    return x if operand.columns is None else x.movedim(operand.columns, -1).flatten(0, -2)


def _is_plain(x: Tensor) -> bool:
    return type(x) in (Tensor, torch.nn.Parameter) and not has_tangent(x)


class Loop(Subprogram):
    """Takes a body's inputs and then its sums, and returns its results and then the sums.

    The body is compiled at the first call, once for chunks of any length. So neither the graph that
    calls the loop nor the time to compile it grows with the number of rows.
    """

    __name__ = "in_chunks"

    def __init__(
        self,
        body: Graph,
        operands: list[Operand],
        sum_types: list[torch.dtype],
        chunk_length: Callable[[int], int],
        options: Options,
    ) -> None:
        self._body, self._operands, self._sum_types = body, operands, sum_types
        self._chunk_length, self._options = chunk_length, options
        self._by_rows = [x.role is Role.ROWS for x in operands]
        self._compiled: dict[Any, BoxedFunction] = {}
        torch.compiler.allow_in_graph(self)  # Compiled autograd gives Dynamo the backward graph.

    def __call__(self, inputs: Sequence[Tensor], sum_shapes: Sequence[Any]) -> list[Tensor]:
        matrices = [*itertools.starmap(_as_matrix, zip(inputs, self._operands, strict=True))]
        first = matrices[self._by_rows.index(True)]
        sums = [
            first.new_zeros(shape, dtype=dtype)
            for shape, dtype in zip(sum_shapes, self._sum_types, strict=True)
        ]
        rows = first.shape[0]
        if not all(map(_is_plain, inputs)) or rows < 2:
            # Compiled autograd traces it, or a gradient has a tangent. Kernels can take neither.
            whole = GraphModule(torch.nn.Module(), self._copy_of_body())
            return [*whole(*matrices, *sums), *sums]

        # The last chunk takes a single row that would be left, so that the body never sees one.
        bounds = [*range(0, rows - 1, self._chunk_length(rows)), rows]
        results: list[Tensor] = []
        for start, end in itertools.pairwise(bounds):
            pairs = zip(matrices, self._by_rows, strict=True)
            arguments = [x[start:end].contiguous() if by_rows else x for x, by_rows in pairs] + sums
            if start == 0:
                function = self._function_for(arguments)
            parts = function(arguments)
            if start == 0:
                results = [x.new_empty(rows, x.shape[1]) for x in parts]
            for result, part in zip(results, parts, strict=True):
                result[start:end] = part
        return results + sums

    def _copy_of_body(self) -> Graph:
        graph = Graph()
        graph.output(graph.graph_copy(self._body, {}))
        return graph

    def _function_for(self, arguments: list[Tensor]) -> BoxedFunction:
        pairs = list(itertools.zip_longest(arguments, self._by_rows))
        key = tuple(x.shape[1] if by_rows else (x.shape, x.stride()) for x, by_rows in pairs)
        if key not in self._compiled:
            graph = self._copy_of_body()
            with tracing_with_symbol(len(arguments[self._by_rows.index(True)])) as rows:
                for node, (x, by_rows) in zip(arguments_of(graph), pairs, strict=True):
                    layout = (
                        ((rows, x.shape[1]), (x.shape[1], 1)) if by_rows else (x.shape, x.stride())
                    )
                    node.meta["val"] = torch.empty_strided(*layout, dtype=x.dtype, device=x.device)
                for node in graph.nodes:
                    if node.op == "call_function":
                        args, kwargs = map_arg((node.args, node.kwargs), traced)
                        node.meta["val"] = node.target(*args, **kwargs)
            with disable_current_modes():  # The user's must not see the traced values.
                self._compiled[key] = compile_body(
                    GraphModule(torch.nn.Module(), graph), self._options
                )
        return self._compiled[key]
