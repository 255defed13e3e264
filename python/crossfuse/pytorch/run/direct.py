"""The shortcuts that call compiled graphs without AOTAutograd's wrappers.

On small tensors the wrappers cost as much as the rest of a call, and on a GPU several times as much
as the launches. A shortcut does what little they would do for a graph with a plain signature.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from crossfuse import _native
from crossfuse.errors import Error, UnsupportedError
from crossfuse.pytorch import torch_internals as internals
from crossfuse.pytorch.graphs import BoxedFunction, Compiled, arguments_of, traced
from crossfuse.pytorch.run.backward import Backward
from crossfuse.pytorch.torch_internals import PlainSignature

Layout = tuple[tuple[int, ...], tuple[int, ...]]  # Sizes and strides.


def is_possible(examples: Sequence[Any], training: bool) -> bool:
    """Whether the arguments and the surroundings of the call that is being compiled allow one."""
    # A wrapper might take apart or await a container, or a tensor of a subclass.
    kinds = {type(x) for x in examples if isinstance(x, torch.Tensor | list | tuple | dict)}
    return (
        kinds <= {torch.Tensor, torch.nn.Parameter}
        and internals.has_shortcuts()
        and not internals.are_functorch_transforms_active()
        # Hooks on saved tensors may be traced into the graphs.
        and not (training and internals.top_saved_tensors_default_hooks(True))
    )


def _call(function: BoxedFunction, arguments: list[Any]) -> Any:
    """A graph holds the casts that autocast asked for, so its matmuls must not be cast again."""
    if not internals.is_any_autocast_enabled():
        return function(arguments)
    with internals.DisableAutocast():
        return function(arguments)


def inference(function: BoxedFunction, signature: PlainSignature) -> Callable[..., Any]:
    """`function` as Dynamo would call it. Dynamo guards whether autocast is on."""
    mutated = signature.mutated
    if not isinstance(function, _native.Runner) or internals.is_any_autocast_enabled():
        run: Callable[..., Any] = functools.partial(_call_unboxed, function)
    else:
        run = function.call
    if not mutated:
        return run
    increment_version = internals.increment_version

    def call(*arguments: Any) -> Any:
        increment_version(map(arguments.__getitem__, mutated))
        return run(*arguments)

    return call


def _call_unboxed(function: BoxedFunction, *arguments: Any) -> Any:
    return _call(function, list(arguments))


def training(
    forward: Compiled, backward: Backward, signature: PlainSignature
) -> Callable[..., Any] | None:
    """An autograd function that runs the two, unless the backward needs more than it offers."""
    graph = backward.module.graph
    tangents = internals.tangents(forward.module.graph, graph)
    saved = len(forward.module.graph.output_node().args[0]) - signature.results
    # PyTorch detaches an input that gets no gradient, lest autograd go on through it.
    computed = [i for i, x in enumerate(graph.output_node().args[0]) if x is not None]
    if arguments_of(graph)[saved:] != [*tangents.values()] or computed != signature.differentiable:
        return None
    layouts = {}
    for i, x in zip(tangents, map(traced, tangents.values()), strict=True):
        if x.layout != torch.strided or any(type(n) is not int for n in (*x.shape, *x.stride())):
            return None
        layouts[i] = tuple(x.shape), x.stride()
    step = _autograd_function(forward.function, backward.function, signature, layouts)
    used = {i: layouts[i][1] for i, node in tangents.items() if node not in backward.unused}
    internals.replace_backward(step, _quick_backward(step, backward.usual, used))
    # In some releases Function's own `apply` looks for functorch's transforms, which Dynamo guards.
    apply: Callable[..., Any] = super(torch.autograd.Function, step).apply
    return apply


def _quick_backward(step: Any, usual: BoxedFunction, strides: dict[int, tuple[int, ...]]) -> Any:
    """What the engine calls. It leaves all but the usual case to `step.backward`."""
    surprises = [
        torch.is_grad_enabled,
        internals.is_any_autocast_enabled,
        internals.peek_interpreter_stack,
    ]
    if not torch.are_deterministic_algorithms_enabled():
        surprises.append(internals.get_deterministic_algorithms)
    has_storage, forward_ad_level = internals.has_storage, internals.forward_ad_level
    clear_saved, set_eval_frame = internals.maybe_clear_saved_tensors, internals.set_eval_frame
    tensor, call, expected = torch.Tensor, operator.call, [*strides.items()]

    def apply(ctx: Any, *gradients: Any) -> Any:
        tangents = []
        for i, layout in expected:
            if type(x := gradients[i]) is not tensor or not has_storage(x) or x.stride() != layout:
                return step.backward(ctx, *gradients)
            tangents.append(x)
        if any(map(call, surprises)) or forward_ad_level() >= 0:
            return step.backward(ctx, *gradients)
        dynamo = set_eval_frame(None)  # It is on if a compiled function has called `backward()`.
        try:
            arguments = [*ctx.saved_tensors, *tangents]
            clear_saved(ctx)
            return tuple(usual(arguments))
        finally:
            if dynamo is not None:
                set_eval_frame(dynamo)

    return apply


def _conform(tangent: torch.Tensor, layout: Layout) -> torch.Tensor:
    if type(tangent).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        coerce = getattr(tangent, "__coerce_same_metadata_as_tangent__", lambda *_: None)
        if (plain := coerce(None, torch.Tensor)) is None:
            raise UnsupportedError(f"a gradient is a {type(tangent).__name__}, not a plain tensor")
        tangent = plain
    if tangent.stride() == layout[1]:
        return tangent
    return tangent.new_empty_strided(*layout).copy_(tangent)


class _OnlyOnce(torch.autograd.Function):  # type: ignore[misc]
    """A backward under `create_graph`. The anchor among its arguments ties it to the inputs."""

    @staticmethod
    def forward(ctx: Any, function: BoxedFunction, *arguments: Any) -> Any:
        return tuple(_call(function, list(arguments)))

    @staticmethod
    def backward(ctx: Any, *tangents: Any) -> None:
        raise UnsupportedError("torch.compile does not support double backward")


def _autograd_function(
    run_forward: BoxedFunction,
    run_backward: BoxedFunction,
    signature: PlainSignature,
    layouts: dict[int, Layout],
) -> Any:
    """`layouts` tells, for each result that gets a gradient, how that must lie in memory."""
    count, views, constants, mutated, _ = signature
    deterministic, is_view = torch.are_deterministic_algorithms_enabled(), internals.is_view
    is_any_autocast_enabled = internals.is_any_autocast_enabled
    plainly = run_forward.call if isinstance(run_forward, _native.Runner) else None

    class Crossfuse(torch.autograd.Function):  # type: ignore[misc]
        @staticmethod
        def forward(ctx: Any, *arguments: Any) -> Any:
            if mutated:
                torch.autograd.graph.increment_version([arguments[i] for i in mutated])
            ctx.set_materialize_grads(False)
            if plainly and not is_any_autocast_enabled():
                results = plainly(*arguments)
            else:
                results = _call(run_forward, list(arguments))
            outputs, saved = results[:count], results[count:]
            if any(map(is_view, saved)):  # One of an output would keep that, and so itself, alive.
                saved = [x.detach() if is_view(x) else x for x in saved]
            ctx.save_for_backward(*saved)
            if views:
                outputs = list(outputs)
                for i in views:  # So that autograd lets the caller change it in place.
                    outputs[i] = torch.ops.aten._unsafe_view(outputs[i], outputs[i].shape)
            if constants:
                ctx.mark_non_differentiable(*[outputs[i] for i in constants])
            return tuple(outputs)

        @staticmethod
        @torch.compiler.disable  # type: ignore[untyped-decorator]
        def backward(ctx: Any, *gradients: Any) -> Any:
            if not deterministic and torch.are_deterministic_algorithms_enabled():
                raise Error("this backward was compiled before use_deterministic_algorithms(True)")
            if internals.peek_interpreter_stack() is not None:
                raise UnsupportedError("a compiled backward cannot run inside vmap, grad or vjp")
            arguments = [*ctx.saved_tensors]
            for i, layout in layouts.items():
                arguments.append(None if gradients[i] is None else _conform(gradients[i], layout))
            if isinstance(ctx, torch.autograd.function.FunctionCtx):  # Compiled autograd's is not.
                internals.maybe_clear_saved_tensors(ctx)
            if torch.is_grad_enabled():
                return _OnlyOnce.apply(run_backward, *arguments)
            return tuple(_call(run_backward, arguments))

    return Crossfuse
