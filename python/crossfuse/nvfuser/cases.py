"""A definition as a conformance case, which runs without Python."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from crossfuse.nvfuser.dtypes import as_graph_sees
from crossfuse.nvfuser.programs import Built, Fusion


def _settings(x: Any) -> list[str]:
    """A case holds no data, so it draws from the range that the example has."""
    if not isinstance(x, torch.Tensor):
        return [f"fill=values:{x if isinstance(x, float) else int(x)}"]
    settings = [f"strides={','.join(map(str, x.stride()))}"] if x.dim() else []
    if x.numel() == 0 or x.dtype == torch.bool:
        return settings
    low, high = (bound.item() for bound in torch.aminmax(x.detach()))
    if not x.is_floating_point():
        return [*settings, f"fill=integers:{low}:{high}"]
    return [*settings, f"fill=uniform:{low}:{high}" if x.isfinite().all() else "fill=special"]


def case_text(fusion: Fusion, inputs: Sequence[Any]) -> str:
    b = (built := Built(fusion, fusion.extents(inputs), standalone=True)).builder
    lines = [str(b.g).rstrip()]
    for position, x in enumerate(inputs):
        if (position in built.tensors or position in b.scalars) and (
            settings := _settings(as_graph_sees(x))
        ):
            lines.append(f"#! input in{position} {' '.join(settings)}")
    return "\n".join(lines) + "\n"
