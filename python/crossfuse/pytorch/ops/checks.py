"""The errors that eager's kernels raise for their data, which must survive dead code's removal."""

from __future__ import annotations

import torch
from torch.fx.node import has_side_effect

_library = torch.library.Library("crossfuse", "FRAGMENT")
_library.define("check(Tensor holds, str message) -> ()")
_library.impl(
    "check",
    lambda holds, message: torch._assert_async(holds.all(), message),
    "CompositeExplicitAutograd",
)
_library.impl("check", lambda *_: None, "Meta")
_library.define("keep(Tensor result) -> ()")
_library.impl("keep", lambda _: None, "CompositeExplicitAutograd")

# Raises the message unless every element holds. Unlike PyTorch's assertions, it is fused.
CHECK = has_side_effect(torch.ops.crossfuse.check.default)
# Does nothing, but keeps the op that made the result in the graph, for the errors that it raises.
KEEP = has_side_effect(torch.ops.crossfuse.keep.default)
