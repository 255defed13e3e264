"""The entry point that `torch.compile(backend="crossfuse")` loads."""

from __future__ import annotations

import dataclasses
import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from crossfuse import _native
from crossfuse.pytorch import torch_internals as internals
from crossfuse.pytorch.chunks.rewrite import chunk_losses
from crossfuse.pytorch.compiler import compile_aten
from crossfuse.pytorch.freezing.frozen import Frozen, Weights, weights_of
from crossfuse.pytorch.graphs import BoxedFunction, Compiled, Untranslatable, arguments_of, traced
from crossfuse.pytorch.options import Options
from crossfuse.pytorch.run import backward, cuda_graphs, direct, overlap
from crossfuse.pytorch.run.entry import Entry, WholeGraph
from crossfuse.pytorch.run.target import products_of, runs_on_cpu
from crossfuse.pytorch.trace import anchor, dynamo_splits, flex_attention, gpu_attention, mutations
from crossfuse.pytorch.trace.decompositions.composites import overriding_composites
from crossfuse.pytorch.trace.decompositions.table import decompositions
from crossfuse.pytorch.trace.partition import partition
from crossfuse.pytorch.trace.watch import Watch

log = logging.getLogger("crossfuse")


def crossfuse(
    module: GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
    name: str | None = None,
) -> Callable[..., Any]:
    """Compiles a graph of Dynamo's. `name` labels it for PyTorch's own tools."""
    settings = Options.parse(options, mode)
    dynamo_splits.rejoin(module.graph)
    flex_attention.inline(module)
    gpu_attention.replace(module, settings)
    anchored = anchor.add(module.graph, example_inputs)
    module.recompile()
    whole = WholeGraph(module, settings.strict)
    entry = Entry(whole, anchored)
    try:
        _Compilation(entry, settings, example_inputs).trace(module, example_inputs)
    except Untranslatable as problem:
        entry.compiled = whole.always(str(problem))
    return entry.function()


def _reset() -> None:
    internals.reset_cuda_graphs()
    _native.release_spare_arenas()


vars(crossfuse)["reset"] = _reset  # torch.compiler.reset() calls it.


class _Compilation:
    """Compiles the graphs that AOTAutograd makes of one of Dynamo's, and fills in its entry.

    It lives as long as the compiled code, for the backward's sake, so it holds no examples.
    """

    def __init__(self, entry: Entry, options: Options, examples: Sequence[Any]) -> None:
        self._entry, self._options, self._argument_count = entry, options, len(examples)
        self._training = torch.is_grad_enabled() and any(
            getattr(x, "requires_grad", False) for x in examples
        )
        self._shortcuts = options.shortcuts and direct.is_possible(examples, self._training)
        self._recorder = cuda_graphs.Recorder() if options.cuda_graphs else None
        self._views_of_leaves = mutations.views_of_leaves(examples)
        self._watch = Watch()
        self._traced = False
        self._tangents: dict[int, torch.Tensor] | None = None  # Set if there is a backward.
        self._weights = Weights(set(), set())  # The arguments of Dynamo's that may be frozen.
        self._donated: list[int] = []  # The backward's arguments that are for it alone.
        # These are set when the forward, or the only graph, is compiled.
        self._forward: Compiled
        self._metadata: internals.Metadata

    def trace(self, module: GraphModule, examples: Sequence[Any]) -> None:
        """Raises Untranslatable if only eager would be right."""
        if self._options.freezing:
            self._weights = weights_of(module, examples)
        compiler = internals.aot_autograd(
            fw_compiler=functools.partial(self._compile_forward, "forward"),
            bw_compiler=self._compile_backward,
            inference_compiler=functools.partial(self._compile_forward, "inference"),
            decompositions=decompositions(self._training),
            partition_fn=self._partition,
            keep_inference_input_mutations=True,
        )
        try:
            with overriding_composites(), backward.separate_gradients(module), self._watch:
                wrapped = compiler(module, examples)
        except Exception as error:
            if self._traced or isinstance(error, internals.TorchDynamoException):
                raise
            # Dynamo took these ops, so either eager runs them, or it has an error of its own.
            first_line = str(error).strip().partition("\n")[0]
            cause = f"PyTorch cannot trace it: {first_line}"
            if not self._watch.objection:
                log.warning("running a graph in PyTorch, since %s", cause)
            raise Untranslatable(self._watch.objection or cause) from error
        # A subclass is taken apart on its way into the backward, which None would not survive.
        if self._tangents is not None and self._entry.anchor is not None and _is_plain(module):
            wrapped = backward.admitting_any_gradients(wrapped, self._tangents)
        if internals.has_merged_inputs(self._forward.module.graph):
            wrapped = overlap.placed_as(examples, wrapped)
        self._entry.compiled = wrapped
        if not self._training and self._tangents is None and (signature := self._signature()):
            self._entry.shortcut = direct.inference(self._forward.function, signature)

    def _signature(self) -> internals.PlainSignature | None:
        return self._metadata.plain_signature(self._argument_count) if self._shortcuts else None

    def _end_tracing(self) -> None:
        self._traced = True
        if self._watch.objection:
            raise Untranslatable(self._watch.objection)

    def _partition(
        self, joint: GraphModule, *args: Any, **settings: Any
    ) -> tuple[GraphModule, GraphModule]:
        self._end_tracing()
        flex_attention.expand_scatters(joint.graph)
        chunk_losses(joint, self._options)
        chooser = products_of(joint, self._options)
        modules = partition(joint, *args, anchor=self._entry.anchor, chooser=chooser, **settings)
        tangents = internals.tangents(*(module.graph for module in modules))
        self._tangents = {result: traced(node) for result, node in tangents.items()}
        # Without some results' gradients, an input's would have to be zeros or None, as in eager.
        if self._watch.has_zero_gradient and len(tangents) > 1 + (self._entry.anchor is not None):
            raise Untranslatable("one of several results has a derivative of zero, such as sgn's")
        return modules

    def _compile(
        self, role: cuda_graphs.Role, module: GraphModule, kept: Sequence[int] = ()
    ) -> Compiled:
        """`kept` has the positions of the arguments that freezing has added."""
        # A recording keeps its inputs.
        donated = self._donated if role == "backward" and not self._recorder else ()
        compiled = compile_aten(module, self._options, donated, inference=role == "inference")
        if self._recorder:
            function = self._recorder.wrap(compiled, role, [*self._metadata.static_inputs, *kept])
            compiled = dataclasses.replace(compiled, function=function)
        return dataclasses.replace(compiled, function=overlap.guarded(compiled))

    def _freeze(self, module: GraphModule) -> Compiled:
        options, count = self._options, len(arguments_of(module.graph))

        def compile_each_call(part: GraphModule) -> BoxedFunction:
            kept = range(count, len(arguments_of(part.graph)))
            return self._compile("inference", part, kept).function

        def compile_once(part: GraphModule) -> BoxedFunction:
            return compile_aten(part, options).function

        packs = runs_on_cpu(module, options.device)
        frozen = Frozen(module, self._weights, packs, compile_once, compile_each_call)
        return Compiled(module, frozen.simplest(), [])

    def _compile_forward(
        self, role: cuda_graphs.Role, module: GraphModule, _: Any
    ) -> BoxedFunction:
        self._end_tracing()
        self._metadata, training = internals.Metadata(module.graph), role == "forward"
        mutations.refuse_unsafe(module.graph, self._metadata, training, self._views_of_leaves)
        if not training:
            chunk_losses(module, self._options)
        is_frozen = self._options.freezing and not training
        self._forward = self._freeze(module) if is_frozen else self._compile(role, module)
        if training:
            self._donated = self._metadata.take_donations()
        return internals.mark_boxed(self._forward.function)

    def _compile_backward(self, module: GraphModule, _: Any) -> BoxedFunction:
        """PyTorch asks for it in the first backward, so the first step never has a shortcut."""
        build = functools.partial(self._compile, "backward")
        compiled = backward.for_any_gradients(module, build, self._options.strict)
        needs_wrappers = self._recorder or self._forward.fallbacks or compiled.fallbacks
        if self._training and not needs_wrappers and (signature := self._signature()):
            self._entry.shortcut = direct.training(self._forward, compiled, signature)
        return internals.mark_boxed(compiled.function)


def _is_plain(module: GraphModule) -> bool:
    examples = map(internals.example_value, module.graph.nodes)
    return not any(map(internals.is_traceable_wrapper_subclass, examples))
