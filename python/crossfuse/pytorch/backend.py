"""The entry point that `torch.compile(backend="crossfuse")` loads."""

from __future__ import annotations

import functools
import logging
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.exc import TorchDynamoException
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from crossfuse import _native
from crossfuse._profile import Fallback
from crossfuse.errors import MismatchError
from crossfuse.pytorch import anchor, backward, cuda_graphs, dynamo_splits, eager, overlap, stages
from crossfuse.pytorch.decompositions import decompositions, overriding_composites
from crossfuse.pytorch.direct import are_plain_arguments, direct_call
from crossfuse.pytorch.direct_training import DirectTraining
from crossfuse.pytorch.importer import Importer
from crossfuse.pytorch.options import Options
from crossfuse.pytorch.partition import partition
from crossfuse.pytorch.target import Target, find_target
from crossfuse.pytorch.values import BoxedFunction, Untranslatable
from crossfuse.pytorch.watch import Watch

log = logging.getLogger("crossfuse")


def crossfuse(
    module: torch.fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
    name: str | None = None,
) -> Callable[..., Any]:
    """Compiles a graph of Dynamo's. `name` labels it for PyTorch's own tools."""
    settings = Options.parse(options, mode)
    dynamo_splits.rejoin(module.graph)
    anchored = anchor.add(module.graph, example_inputs)
    module.recompile()
    whole = eager.WholeGraph(module, settings.strict)
    try:
        compiled = _Compilation(settings, example_inputs, anchored).trace(module, example_inputs)
    except Untranslatable as problem:
        function = whole.always(str(problem))
    else:
        function = whole.behind(compiled)
    return function if anchored is None else lambda *arguments: function(*arguments)[:-1]


vars(crossfuse)["reset"] = cuda_graphs.reset  # torch.compiler.reset() calls it.


class _Compilation:
    """The graphs that AOTAutograd makes of one of Dynamo's.

    It lives as long as the compiled code, for the backward's sake, so it holds no examples.
    """

    def __init__(self, options: Options, examples: Sequence[Any], anchored: int | None) -> None:
        self._options, self._anchored = options, anchored
        self._training = torch.is_grad_enabled() and any(
            getattr(x, "requires_grad", False) for x in examples
        )
        self._argument_count, self._plain = len(examples), are_plain_arguments(examples)
        self._recorder = cuda_graphs.Recorder() if options.cuda_graphs else None
        self._views_of_leaves = overlap.views_of_leaves(examples)
        self._watch = Watch()
        self._traced = False
        self._merged_inputs = False
        self._tangents: dict[int, torch.Tensor] | None = None
        self._direct: Callable[..., Any] | None = None
        self._step = DirectTraining(len(examples))
        self._activations: list[int] = []  # The backward's arguments that are for it alone.

    def trace(self, module: torch.fx.GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
        """Raises Untranslatable if only eager would be right."""
        compiler = aot_autograd(
            fw_compiler=functools.partial(self._compile_forward, "forward"),
            bw_compiler=lambda graph, _: _boxed(self._compile_backward(graph)),
            inference_compiler=functools.partial(self._compile_forward, "inference"),
            decompositions=decompositions(self._training),
            partition_fn=self._partition,
            keep_inference_input_mutations=True,
        )
        try:
            with overriding_composites(), backward.separate_gradients(module), self._watch:
                wrapped = compiler(module, examples)
        except Exception as error:
            if self._traced or isinstance(error, TorchDynamoException):
                raise
            # Dynamo took these ops, so either eager runs them, or it has an error of its own.
            first_line = str(error).strip().partition("\n")[0]
            cause = f"PyTorch cannot trace it: {first_line}"
            if not self._watch.objection:
                log.warning("running a graph in PyTorch, since %s", cause)
            raise Untranslatable(self._watch.objection or cause) from error
        # A subclass is taken apart on its way into the backward, which None would not survive.
        if self._tangents is not None and self._anchored is not None and _is_plain(module):
            wrapped = backward.admitting_any_gradients(wrapped, self._tangents)
        function = self._direct or self._step.in_front_of(wrapped)
        return overlap.placed_as(examples, function) if self._merged_inputs else function

    def _end_tracing(self) -> None:
        self._traced = True
        if self._watch.objection:
            raise Untranslatable(self._watch.objection)

    def _partition(self, *args: Any, **settings: Any) -> Any:
        self._end_tracing()
        graphs = partition(*args, anchor=self._anchored, **settings)
        self._tangents = backward.traced_tangents(*graphs)
        # Without some results' gradients, an input's would have to be zeros or None, as in eager.
        if self._watch.has_zero_gradient and len(self._tangents) > 1 + (self._anchored is not None):
            raise Untranslatable("one of several results has a derivative of zero, such as sgn's")
        return graphs

    def _compile(
        self, role: cuda_graphs.Role, graph: torch.fx.GraphModule, donated: Sequence[int] = ()
    ) -> tuple[BoxedFunction, bool]:
        """The function, and whether it is for AOTAutograd's wrappers alone to call."""
        function, fallbacks = compile_aten(graph, self._options, donated)
        if self._recorder:
            function = self._recorder.wrap(function, graph, role, bool(fallbacks))
        wrapped = not self._plain or (role != "inference" and bool(self._recorder or fallbacks))
        return overlap.guarded(function, graph, bool(fallbacks)), wrapped

    def _compile_forward(
        self, role: cuda_graphs.Role, graph: torch.fx.GraphModule, _: Any
    ) -> BoxedFunction:
        self._end_tracing()
        self._merged_inputs = overlap.has_merged_inputs(graph)
        traced = torch._guards.TracingContext.get().fw_metadata
        overlap.refuse_misplaced_views(graph, traced, training=role == "forward")
        overlap.refuse_tracked_writes(traced, self._views_of_leaves)
        function, wrapped = self._compile(role, graph)
        if role == "forward":
            # Each call sees for itself what else holds them, so PyTorch need not refuse a later
            # retain_graph.
            self._activations, traced.bw_donated_idxs = traced.bw_donated_idxs or [], []
            if self._training and not wrapped:
                self._step.see_forward(function, graph)
        elif not self._training and not wrapped:
            self._direct = direct_call(function, graph, self._argument_count)
        return _boxed(function)

    def _compile_backward(self, graph: torch.fx.GraphModule) -> BoxedFunction:
        donated = [] if self._recorder else self._activations  # A recording keeps its inputs.
        wrapped = False

        def build(variant: torch.fx.GraphModule) -> BoxedFunction:
            nonlocal wrapped
            function, wrapped = self._compile("backward", variant, donated)
            return function

        function = backward.for_any_gradients(graph, build, self._options.strict)
        if not wrapped:
            self._step.see_backward(function, graph)
        return function


def _is_plain(module: torch.fx.GraphModule) -> bool:
    examples = (node.meta.get("example_value") for node in module.graph.nodes)
    return not any(map(is_traceable_wrapper_subclass, examples))


def _boxed(function: BoxedFunction) -> BoxedFunction:
    # On the instance, since AOTAutograd's wrappers copy that dictionary and not the class's.
    vars(function)["_boxed_call"] = True
    return function


def compile_aten(
    module: torch.fx.GraphModule, options: Options, donated: Sequence[int] = ()
) -> tuple[BoxedFunction, list[Fallback]]:
    """Compiles a graph of ATen ops whose nodes carry their traced values.

    Results may be written over the arguments at the places `donated`, if nothing else holds them.
    """
    parts = stages.split(module)
    compiled = [_compile_stage(part.module, options, ()) for part in parts]
    compiled = compiled or [_compile_stage(module, options, donated)]
    fallbacks = [fallback for _, own in compiled for fallback in own]
    if options.strict and fallbacks:
        raise eager.refuse(fallbacks)
    functions = [function for function, _ in compiled]
    return stages.chain(module, parts, functions) if parts else functions[0], fallbacks


def _compile_stage(
    module: torch.fx.GraphModule, options: Options, donated: Sequence[int]
) -> tuple[BoxedFunction, list[Fallback]]:
    whole = eager.WholeGraph(module, options.strict)
    try:
        target = find_target(module, options.device)
        imported = Importer(module, target.torch_device, target.rounding)
    except Untranslatable as problem:
        return _in_pytorch(whole, str(problem)), [Fallback("the whole graph", str(problem))]
    log.debug("imported a graph:\n%s", imported.graph)
    runner = _native.Runner(
        imported.graph,
        imported.wiring,
        imported.outputs,
        target.tensors,
        target.stream,
        target.device,
        offload=target.offload,
        fast=options.numerics == "fast",
        deterministic=torch.are_deterministic_algorithms_enabled(),
        autotune=options.autotune,
        on_mismatch=functools.partial(_report, options, target) if options.check else None,
        donated=donated,
        decline=whole.run,
    )
    return runner, imported.fallbacks


def _report(options: Options, target: Target, message: str, case: str) -> None:
    folder = None if isinstance(options.check, bool) else Path(options.check).absolute()
    if folder:
        folder.mkdir(parents=True, exist_ok=True)
    handle, path = tempfile.mkstemp(".xf", "mismatch_", folder)
    with open(handle, "w") as file:
        file.write(case)
    raise MismatchError(
        f"{target.device} differs from the reference: {message}\n"
        f"To repeat it: crossfuse run {path} --device {target.device}",
        Path(path),
    )


def _in_pytorch(whole: eager.WholeGraph, reason: str) -> BoxedFunction:
    def run(arguments: list[Any]) -> Any:
        held = arguments.copy()
        arguments.clear()
        return whole.run(reason, held)

    return run
