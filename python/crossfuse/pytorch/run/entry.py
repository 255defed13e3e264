"""Where each call enters, and goes to PyTorch if the compiled graph would not do what eager does.

AOTAutograd's graph is functional, and holds for the inputs that it was traced with. Dynamo's graph
is the user's own ops, so running it is eager in all but the Python around them.
"""

from __future__ import annotations

import contextlib
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from crossfuse import _native
from crossfuse._profile import Fallback, record
from crossfuse.errors import OverlapError, UnsupportedError
from crossfuse.pytorch.torch_internals import force_recompile, forward_ad_level

WHOLE_GRAPH = "the whole graph"  # What a profile shows in place of an op.
_AUTOCASTING = "cpu", "cuda", "xpu", "privateuseone"


def refusal(fallbacks: Sequence[Fallback]) -> UnsupportedError:
    causes = "".join(f"\n  {fallback}" for fallback in dict.fromkeys(fallbacks))
    return UnsupportedError(f"strict is set, and these would run in PyTorch:{causes}")


@contextlib.contextmanager
def _leaving_blocks() -> Iterator[None]:
    """In a graph, `no_grad` and `autocast` are two plain calls, and an error skips the second."""
    casts = {x: (torch.is_autocast_enabled(x), torch.get_autocast_dtype(x)) for x in _AUTOCASTING}
    grad_enabled, depth = torch.is_grad_enabled(), torch.autocast_increment_nesting()
    torch.autocast_decrement_nesting()
    try:
        yield
    except BaseException as error:
        traceback.clear_frames(error.__traceback__)  # Their locals hold `inference_mode` on.
        torch.set_grad_enabled(grad_enabled)
        for device, (enabled, dtype) in casts.items():
            torch.set_autocast_enabled(device, enabled)
            torch.set_autocast_dtype(device, dtype)
        torch.autocast_increment_nesting()
        while torch.autocast_decrement_nesting() >= depth:
            torch.clear_autocast_cache()
        raise


class WholeGraph:
    """Runs a module in PyTorch, as a fallback. A function from a file may have come without one."""

    def __init__(self, module: torch.fx.GraphModule | None, strict: bool) -> None:
        self._module, self._strict = module, strict

    def run(self, reason: str, arguments: Sequence[Any]) -> Any:
        fallbacks = [Fallback(WHOLE_GRAPH, reason)]
        if self._strict:
            raise refusal(fallbacks)
        if self._module is None:
            raise UnsupportedError(f"{reason}, and PyTorch's own graph could not be saved")
        record([], fallbacks)
        force_recompile(self._module)
        with _leaving_blocks():
            return self._module.forward(*arguments)  # A call of the module would print each error.

    def always(self, reason: str) -> Callable[..., Any]:
        if self._strict:
            raise refusal([Fallback(WHOLE_GRAPH, reason)])
        return lambda *arguments: self.run(reason, arguments)

    def run_boxed(self, reason: str, arguments: list[Any]) -> Any:
        held = arguments.copy()
        arguments.clear()
        return self.run(reason, held)


class Entry:
    """What Dynamo calls. From the position `anchor` on, the graph's results are not Dynamo's."""

    compiled: Callable[..., Any]  # The graph in AOTAutograd's wrappers.
    shortcut: Callable[..., Any] | None = None  # The same without them.

    def __init__(self, whole: WholeGraph, anchor: int | None) -> None:
        self._whole, self.anchor = whole, anchor

    def function(self) -> Callable[..., Any]:
        """`call`, or the same without its frame if the shortcut is known by now."""
        if self.shortcut is None or self.anchor is not None:
            return self.call
        return _native.make_gate(self.shortcut, forward_ad_level, OverlapError, self.call)

    def call(self, *arguments: Any) -> Any:
        """PyTorch gets the calls that differ from the traced one in what no guard checks."""
        if forward_ad_level() >= 0 and any(map(has_tangent, arguments)):
            reason = "an input carries a forward-mode tangent"
        else:
            try:
                results = (self.shortcut or self.compiled)(*arguments)
                return results if self.anchor is None else results[: self.anchor]
            except OverlapError as error:  # Nothing has been changed yet.
                reason = str(error)
        return self._whole.run(reason, arguments)[: self.anchor]


def has_tangent(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and forward_ad.unpack_dual(x).tangent is not None
