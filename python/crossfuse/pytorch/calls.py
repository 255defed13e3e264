"""The operators that a graph leaves to PyTorch."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx.node import map_aggregate

from crossfuse._native import SlotRef, Value, Wiring
from crossfuse._profile import Fallback
from crossfuse.pytorch.sizes import HIGHEST, LOWEST

aten = torch.ops.aten

# The work of vendors' libraries, which is no fallback.
_LIBRARY = frozenset(
    "mm addmm bmm baddbmm addbmm mv addmv dot vdot _int_mm _scaled_mm _grouped_mm"
    " _scaled_grouped_mm _addmm_activation convolution _convolution convolution_backward".split()
)
_ATTENTION = ("_scaled_dot_product_", "_flash_attention_", "_efficient_attention_")
# Past their first, these ops' results are the library's own business, and need not look as traced.
_PRIVATE_RESULTS = (*_ATTENTION, "mkldnn_rnn", "_cudnn", "cudnn_", "miopen_", "_embedding_bag")
# The op that draws a seed from PyTorch's generator, and its arguments.
SEED_DRAW = aten.randint.low, (LOWEST, HIGHEST, ())
# These parse their arguments faster than the operators do.
_DIRECT = {
    aten.mm.default: torch.mm,
    aten.bmm.default: torch.bmm,
    aten.addmm.default: torch.addmm,
}


def _aten_name(target: Any) -> str:
    is_aten = isinstance(target, torch._ops.OpOverload) and target.namespace == "aten"
    return str(target.overloadpacket.__name__) if is_aten else ""


def is_library(target: Any) -> bool:
    name = _aten_name(target)
    return name in _LIBRARY or name.startswith(_ATTENTION)


def is_seed_draw(node: torch.fx.Node) -> bool:
    return (node.target, node.args) == SEED_DRAW


def has_private_results(target: Any) -> bool:
    return _aten_name(target).startswith(_PRIVATE_RESULTS)


def is_pending_collective(target: Any) -> bool:
    """Whether its results must be left alone until they are waited for."""
    namespace = getattr(target, "namespace", "")
    return "c10d" in namespace and "wait_tensor" not in str(target)


def name_of(target: Any) -> str:
    if isinstance(target, torch._ops.OpOverload):
        return str(target)
    return str(getattr(target, "__name__", target))


def _entry_point(target: Callable[..., Any]) -> Callable[..., Any]:
    if _aten_name(target):
        return _DIRECT.get(target) or getattr(target, "_op", target)
    return target


@dataclass(eq=False)
class Call:
    """The Python half of a graph's call. Its arguments hold references and Exprs."""

    value: Value  # No node's, if it is made after the graph has run.
    target: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    fallback: Fallback | None
    results: list[int] = field(default_factory=list)
    kept: SlotRef | None = None


def _slots_in(pattern: Any) -> set[int]:
    found: set[int] = set()
    map_aggregate(pattern, lambda x: found.add(x.index) if isinstance(x, SlotRef) else None)
    return found


def wire_calls(wiring: Wiring, calls: list[Call], outputs: Any) -> None:
    """Adds the calls, each of which lets go of the objects that it is the last to use."""
    live = _slots_in(outputs)
    releases = []
    for call in reversed(calls):
        used = _slots_in((call.args, call.kwargs))
        releases.append(sorted(used - live))
        live |= used
    for call, release in zip(calls, reversed(releases), strict=True):
        keep = call.kept.index if call.kept else None
        function = _entry_point(call.target)
        aliases = not is_library(call.target)
        wiring.add_call(
            function, call.args, call.kwargs, call.results, keep, release, call.fallback, aliases
        )
