"""Compiles the graphs that AOTAutograd makes of one of Dynamo's, whether traced or from a cache."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from crossfuse.pytorch import torch_internals as internals
from crossfuse.pytorch.cache.stored import Findings, StoredGraph
from crossfuse.pytorch.compiler import compile_aten
from crossfuse.pytorch.freezing.frozen import Frozen, Weights, weights_of
from crossfuse.pytorch.graphs import BoxedFunction, Compiled, arguments_of, traced
from crossfuse.pytorch.options import Options
from crossfuse.pytorch.run import backward, cuda_graphs, direct, overlap
from crossfuse.pytorch.run.entry import Entry
from crossfuse.pytorch.run.target import is_offloaded, runs_on_cpu


@dataclasses.dataclass(frozen=True)
class Request:
    """What matters of Dynamo's graph and of the call that it was made in. It holds no examples."""

    options: Options
    training: bool
    shortcuts: bool
    has_subclasses: bool
    weights: Weights  # The arguments that may be frozen.
    placement: overlap.Placement

    @staticmethod
    def of(module: GraphModule, examples: Sequence[Any], options: Options) -> Request:
        needs_gradients = any(getattr(x, "requires_grad", False) for x in examples)
        training = torch.is_grad_enabled() and needs_gradients
        values = map(internals.example_value, module.graph.nodes)
        return Request(
            options,
            training,
            options.shortcuts and direct.is_possible(examples, training),
            any(map(internals.is_traceable_wrapper_subclass, values)),
            weights_of(module, examples) if options.freezing else Weights(set(), set()),
            overlap.placement(examples),
        )


class Compilation:
    """Fills in an entry. It lives as long as the compiled code, for the backward's sake."""

    def __init__(self, entry: Entry, request: Request) -> None:
        self._entry, self._request, self._options = entry, request, request.options
        self._recorder = cuda_graphs.Recorder() if self._options.cuda_graphs else None
        self._forward: Compiled  # Or the only graph.
        self._findings: Findings
        self._backward: Callable[[], GraphModule]
        self._traced_tangents: dict[int, torch.Tensor] | None = None

    def add_tangents(self, nodes: Mapping[int, Node]) -> None:
        """From a trace, whose backward may be added only after its gradients have arrived."""
        self._traced_tangents = {result: traced(node) for result, node in nodes.items()}

    def add_forward(self, stored: StoredGraph, module: GraphModule) -> None:
        assert stored.findings
        self._findings = stored.findings
        if self._findings.has_backward:
            self._forward = self._compile("forward", module)
        elif self._options.freezing:
            self._forward = self._freeze(module)
        else:
            self._forward = self._compile("inference", module)
        stored.function = self._forward.function

    def add_backward(self, stored: StoredGraph, module: Callable[[], GraphModule]) -> None:
        """It is compiled when it first runs, so the first step never has a shortcut."""

        def first_call(arguments: list[Any]) -> Any:
            stored.function = self._compile_backward()
            return stored.function(arguments)

        self._backward, stored.function = functools.cache(module), first_call

    def add_loaded(self, graphs: Sequence[StoredGraph]) -> None:
        with torch.no_grad(), internals.DisableAutocast():  # As AOTAutograd calls a compiler.
            self.add_forward(graphs[0], graphs[0].module())
        for stored in graphs[1:]:
            self.add_backward(stored, stored.module)

    def finish(self, wrapped: Callable[..., Any]) -> None:
        """`wrapped` is the graphs in AOTAutograd's wrappers."""
        entry, request, findings = self._entry, self._request, self._findings
        # A subclass is taken apart on its way into the backward, which None would not survive.
        if findings.has_backward and entry.anchor is not None and not request.has_subclasses:
            wrapped = backward.admitting_any_gradients(wrapped, self._tangents)
        if internals.has_merged_inputs(self._forward.module.graph):
            wrapped = overlap.placed_as(request.placement, wrapped)
        entry.compiled = wrapped
        if findings.signature and not (request.training or findings.has_backward):
            entry.shortcut = direct.inference(self._forward.function, findings.signature)

    def _tangents(self) -> dict[int, torch.Tensor]:
        if self._traced_tangents is not None:
            return self._traced_tangents
        nodes = internals.tangents(self._forward.module.graph, self._backward().graph)
        return {result: traced(node) for result, node in nodes.items()}

    def _compile(
        self, role: cuda_graphs.Role, module: GraphModule, kept: Sequence[int] = ()
    ) -> Compiled:
        """`kept` has the positions of the arguments that freezing has added."""
        # A recording keeps its inputs.
        donated = self._findings.donated if role == "backward" and not self._recorder else ()
        compiled = compile_aten(module, self._options, donated, inference=role == "inference")
        if self._recorder:
            function = self._recorder.wrap(compiled, role, [*self._findings.static_inputs, *kept])
            compiled = dataclasses.replace(compiled, function=function)
        return dataclasses.replace(compiled, function=overlap.guarded(compiled))

    def _freeze(self, module: GraphModule) -> Compiled:
        options, count = self._options, len(arguments_of(module.graph))

        def compile_each_call(part: GraphModule) -> BoxedFunction:
            kept = range(count, len(arguments_of(part.graph)))
            return self._compile("inference", part, kept).function

        def compile_once(part: GraphModule) -> BoxedFunction:
            return compile_aten(part, options).function

        packs, offloaded = runs_on_cpu(module, options.device), is_offloaded(module, options.device)
        frozen = Frozen(
            module, self._request.weights, packs, offloaded, compile_once, compile_each_call
        )
        return Compiled(module, frozen.simplest(), [])

    def _compile_backward(self) -> BoxedFunction:
        build = functools.partial(self._compile, "backward")
        compiled = backward.for_any_gradients(self._backward(), build, self._options.strict)
        needs_wrappers = self._recorder or self._forward.fallbacks or compiled.fallbacks
        signature = self._findings.signature
        if self._request.training and signature and not needs_wrappers:
            self._entry.shortcut = direct.training(self._forward, compiled, signature)
        return compiled.function
