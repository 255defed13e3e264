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

from crossfuse import _native
from crossfuse._profile import Fallback, record
from crossfuse.errors import MismatchError, UnsupportedError
from crossfuse.pytorch import cuda_graphs, overlap, stages
from crossfuse.pytorch.decompositions import decompositions
from crossfuse.pytorch.direct import are_plain_arguments, direct_call
from crossfuse.pytorch.direct_training import DirectTraining
from crossfuse.pytorch.importer import Importer
from crossfuse.pytorch.options import Options
from crossfuse.pytorch.partition import partition
from crossfuse.pytorch.target import Target, find_target
from crossfuse.pytorch.values import BoxedFunction, Untranslatable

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
    training = torch.is_grad_enabled() and any(
        getattr(x, "requires_grad", False) for x in example_inputs
    )
    recorder = cuda_graphs.Recorder() if settings.cuda_graphs else None
    # The backward compiler lives as long as the compiled code, so it must not hold the examples.
    argument_count, plain = len(example_inputs), are_plain_arguments(example_inputs)
    direct: Callable[..., Any] | None = None
    step = DirectTraining(argument_count)
    activations: list[int] = []  # The backward's arguments that the forward made for it alone.

    def compiler(role: cuda_graphs.Role, graph: torch.fx.GraphModule, inputs: Any) -> BoxedFunction:
        nonlocal direct, activations
        # A recording keeps its inputs.
        donated = activations if role == "backward" and not recorder else []
        function, fallbacks = compile_aten(graph, settings, donated)
        if recorder:
            function = recorder.wrap(function, graph, role, bool(fallbacks))
        function = overlap.guarded(function, graph, bool(fallbacks))
        if role == "forward":
            # Each call sees for itself what else holds them, so PyTorch need not refuse a later
            # retain_graph.
            traced = torch._guards.TracingContext.get().fw_metadata
            activations, traced.bw_donated_idxs = traced.bw_donated_idxs or [], []
        if role == "inference" and plain and not training:
            direct = direct_call(function, graph, argument_count)
        elif role != "inference" and plain and training and not (recorder or fallbacks):
            (step.see_forward if role == "forward" else step.see_backward)(function, graph)
        # On the instance, since AOTAutograd's wrappers copy that dictionary and not the class's.
        vars(function)["_boxed_call"] = True
        return function

    wrapped: Callable[..., Any] = aot_autograd(
        fw_compiler=functools.partial(compiler, "forward"),
        bw_compiler=functools.partial(compiler, "backward"),
        inference_compiler=functools.partial(compiler, "inference"),
        decompositions=decompositions(training),
        partition_fn=partition,
        keep_inference_input_mutations=True,
    )(module, example_inputs)
    return direct or step.in_front_of(wrapped)


vars(crossfuse)["reset"] = cuda_graphs.reset  # torch.compiler.reset() calls it.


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
        causes = "".join(f"\n  {fallback}" for fallback in dict.fromkeys(fallbacks))
        raise UnsupportedError(f"strict is set, and these would run in PyTorch:{causes}")
    functions = [function for function, _ in compiled]
    return stages.chain(module, parts, functions) if parts else functions[0], fallbacks


def _compile_stage(
    module: torch.fx.GraphModule, options: Options, donated: Sequence[int]
) -> tuple[BoxedFunction, list[Fallback]]:
    function: BoxedFunction
    try:
        target = find_target(module, options.device)
        imported = Importer(module, target.torch_device, target.rounding)
    except Untranslatable as problem:
        fallbacks = [Fallback("the whole graph", str(problem))]
        function = _in_pytorch(module, fallbacks)
    else:
        log.debug("imported a graph:\n%s", imported.graph)
        fallbacks = imported.fallbacks
        function = _native.Runner(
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
        )
    return function, fallbacks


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


def _in_pytorch(module: torch.fx.GraphModule, fallbacks: list[Fallback]) -> BoxedFunction:
    def run(arguments: list[Any]) -> Any:
        record([], fallbacks)
        held = arguments.copy()
        arguments.clear()
        return module(*held)

    return run
