"""Calling a forward and its backward without AOTAutograd's wrappers, where they have little to do.

On a GPU those cost several times as much as the launches, and a small step waits for them.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch._functorch._aot_autograd import descriptors as aot
from torch.fx import GraphModule, Node

from crossfuse.errors import Error, UnsupportedError
from crossfuse.pytorch.direct import plain_call_metadata
from crossfuse.pytorch.values import BoxedFunction

Layout = tuple[tuple[int, ...], tuple[int, ...]]  # Sizes and strides.


@dataclass(frozen=True)
class _Forward:
    function: BoxedFunction
    traced: Any  # AOTAutograd's description of the inputs and outputs.
    saved: int


class DirectTraining:
    """Watches both graphs being compiled. Until it has seen them, calls go through the wrappers."""

    def __init__(self, argument_count: int) -> None:
        self._argument_count = argument_count
        self._forward: _Forward | None = None
        self._apply: Callable[..., Any] | None = None

    def in_front_of(self, wrapped: Callable[..., Any]) -> Callable[..., Any]:
        if not self._forward:
            return wrapped
        return lambda *arguments: (self._apply or wrapped)(*arguments)

    def see_forward(self, function: BoxedFunction, module: GraphModule) -> None:
        traced = plain_call_metadata(module, self._argument_count)
        # Hooks on saved tensors may have been traced into the graphs.
        if not traced or torch._C._autograd._top_saved_tensors_default_hooks(True):
            return
        output = module.graph.output_node()
        saved = output.args[0][traced.num_outputs :]
        kinds = {type(description) for description in output.meta["desc"][traced.num_outputs :]}
        if (
            kinds <= {aot.SavedForBackwardsAOTOutput}
            and all(isinstance(node.meta.get("val"), torch.Tensor) for node in saved)
            and not traced.indices_of_inputs_that_requires_grad_with_mutations_in_bw
        ):
            self._forward = _Forward(function, traced, len(saved))

    def see_backward(self, function: BoxedFunction, module: GraphModule) -> None:
        if not self._forward:
            return
        tangents = _tangents(module.graph.find_nodes(op="placeholder")[self._forward.saved :])
        # PyTorch detaches an input that gets no gradient, lest autograd go on through it.
        computed = [node is not None for node in module.graph.output_node().args[0]]
        if tangents and computed == [x.requires_grad for x in self._forward.traced.input_info]:
            step = _autograd_function(self._forward, function, tangents)
            # Function's own `apply` only looks for functorch's transforms, which Dynamo guards.
            self._apply = vars(torch._C._FunctionBase)["apply"].__get__(None, step)


def _tangents(nodes: list[Node]) -> dict[int, Layout] | None:
    """For each of these arguments in turn, the output whose gradient it is, and how it must lie."""
    found = {}
    for node in nodes:
        description, meta = node.meta.get("desc"), node.meta["val"]
        if not isinstance(description, aot.TangentAOTInput):
            return None
        if type(description.output) is not aot.PlainAOTOutput or meta.layout != torch.strided:
            return None
        if not all(type(n) is int for n in (*meta.shape, *meta.stride())):
            return None
        found[description.output.idx] = tuple(meta.shape), meta.stride()
    return found


def _conform(tangent: torch.Tensor | None, layout: Layout) -> torch.Tensor | None:
    if tangent is None:
        return None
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
        return tuple(function(list(arguments)))

    @staticmethod
    def backward(ctx: Any, *tangents: Any) -> None:
        raise UnsupportedError("torch.compile does not support double backward")


def _autograd_function(
    forward: _Forward, backward: BoxedFunction, tangents: dict[int, Layout]
) -> Any:
    traced = forward.traced
    count, views = traced.num_outputs, traced.unsafe_view_out_indices
    mutated = traced.mutated_graph_handled_indices_seen_by_autograd
    constants = [
        i
        for i, output in enumerate(traced.output_info)
        if not output.requires_grad and issubclass(output.raw_type, torch.Tensor)
    ]
    deterministic = torch.are_deterministic_algorithms_enabled()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def run_backward(ctx: Any, *gradients: Any) -> Any:
        if not deterministic and torch.are_deterministic_algorithms_enabled():
            raise Error("this backward was compiled before use_deterministic_algorithms(True)")
        if torch._C._functorch.peek_interpreter_stack() is not None:
            raise UnsupportedError("a compiled backward cannot run inside vmap, grad or vjp")
        arguments = [*ctx.saved_tensors]
        arguments += [_conform(gradients[i], layout) for i, layout in tangents.items()]
        ctx.maybe_clear_saved_tensors()
        with torch._C._DisableAutocast():
            if torch.is_grad_enabled():
                return _OnlyOnce.apply(backward, *arguments)
            return tuple(backward(arguments))

    class Crossfuse(torch.autograd.Function):  # type: ignore[misc]
        @staticmethod
        def forward(ctx: Any, *arguments: Any) -> Any:
            if mutated:
                torch.autograd.graph.increment_version([arguments[i] for i in mutated])
            ctx.set_materialize_grads(False)
            with torch._C._DisableAutocast():
                results = forward.function(list(arguments))
            # A saved view of an output would keep that output, and so itself, alive.
            ctx.save_for_backward(*[x.detach() if x._is_view() else x for x in results[count:]])
            outputs = list(results[:count])
            for i in views:  # So that autograd lets the caller change it in place.
                outputs[i] = torch.ops.aten._unsafe_view(outputs[i], outputs[i].shape)
            if constants:
                ctx.mark_non_differentiable(*[outputs[i] for i in constants])
            return tuple(outputs)

        backward = staticmethod(run_backward)

    return Crossfuse
