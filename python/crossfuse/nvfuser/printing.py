"""A definition as a Python script, and the descriptions of tensors that such scripts hold."""

from __future__ import annotations

import cmath
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from crossfuse.nvfuser.dtypes import DataType


def source_of(x: Any) -> str:
    if isinstance(x, list | tuple | range):
        return f"[{', '.join(map(source_of, x))}]"
    if isinstance(x, float | complex) and not cmath.isfinite(x):
        return f'{type(x).__name__}("{x}")'
    return str(x) if isinstance(x, DataType) else repr(x)


def statement(results: Any, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> str:
    arguments = [*map(source_of, args), *(f"{key}={source_of(x)}" for key, x in kwargs.items())]
    targets = "" if results is None else f"{source_of(results)} = "
    return f"{targets}{name}({', '.join(arguments)})"


def function(statements: Sequence[str]) -> str:
    body = "".join(f"    {line}\n" for line in statements or ["pass"])
    return f"def nvfuser_fusion(fd: FusionDefinition) -> None:\n{body}"


def _maker(x: Any) -> str:
    """Integers are drawn from the example's range, since they may be indices."""
    if not isinstance(x, torch.Tensor):
        return source_of(x)
    reach = 1 + sum((n - 1) * step for n, step in zip(x.shape, x.stride(), strict=True))
    size = reach if x.numel() else 0
    if x.is_floating_point() or x.is_complex():
        draw = f"torch.randn({size}{', dtype=torch.cfloat' if x.is_complex() else ''})"
    else:
        low, high = map(int, x.long().aminmax()) if size else (0, 0)
        draw = f"torch.randint({low}, {min(high + 1, 2**63 - 1)}, ({size},))"
    return f'{draw}.to("{x.device}", {x.dtype}).as_strided({tuple(x.shape)}, {x.stride()})'


def script(statements: Sequence[str], inputs: Sequence[Any] | None) -> str:
    parts = [
        "import torch\nfrom crossfuse.nvfuser import DataType, FusionDefinition\n",
        function(statements),
        "with FusionDefinition() as fd:\n    nvfuser_fusion(fd)\n",
    ]
    if inputs is not None:
        lines = "".join(f"    {_maker(x)},\n" for x in inputs)
        parts.append(f"inputs = [\n{lines}]\noutputs = fd.execute(inputs)\n")
    return "\n".join(parts)


def compute_tensor_descriptor(
    sizes: Sequence[int], strides: Sequence[int]
) -> tuple[list[bool | None], list[int]]:
    """The `contiguity` and the `stride_order` that describe such a tensor."""
    rank = len(sizes)
    walked = iter(sorted((d for d in range(rank) if strides[d]), key=lambda d: -strides[d]))
    order = [next(walked) if strides[d] else d for d in range(rank)]  # From the outermost.
    contiguity: list[bool | None] = []
    dense = 1
    for d in reversed(order):
        repeats = sizes[d] == 1 or strides[d] == 0
        contiguity.insert(0, None if repeats else strides[d] == dense)
        dense = dense if repeats else strides[d] * sizes[d]
    return contiguity, [rank - 1 - order.index(d) for d in range(rank)]
