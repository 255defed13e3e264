"""Giving a call to PyTorch where the compiled graph would not do what eager does.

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
from torch.fx._lazy_graph_module import _LazyGraphModule

from crossfuse._profile import Fallback, record
from crossfuse.errors import OverlapError, UnsupportedError

Function = Callable[..., Any]
_AUTOCASTING = "cpu", "cuda", "xpu", "privateuseone"


def refuse(fallbacks: Sequence[Fallback]) -> UnsupportedError:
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
    """Runs a module in PyTorch, as a fallback."""

    def __init__(self, module: torch.fx.GraphModule, strict: bool) -> None:
        self._module, self._strict = module, strict

    def run(self, reason: str, arguments: Sequence[Any]) -> Any:
        fallbacks = [Fallback("the whole graph", reason)]
        if self._strict:
            raise refuse(fallbacks)
        record([], fallbacks)
        _LazyGraphModule.force_recompile(self._module)
        with _leaving_blocks():
            return self._module.forward(*arguments)  # A call of the module would print each error.

    def always(self, reason: str) -> Function:
        if self._strict:
            raise refuse([Fallback("the whole graph", reason)])
        return lambda *arguments: self.run(reason, arguments)

    def behind(self, compiled: Function) -> Function:
        """`compiled`, but for the calls that differ from the traced one in what no guard checks."""

        def call(*arguments: Any) -> Any:
            if forward_ad._current_level >= 0 and any(map(has_tangent, arguments)):
                return self.run("an input carries a forward-mode tangent", arguments)
            try:
                return compiled(*arguments)
            except OverlapError as error:  # Nothing has been changed yet.
                reason = str(error)
            return self.run(reason, arguments)

        return call


def has_tangent(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and forward_ad.unpack_dual(x).tangent is not None
