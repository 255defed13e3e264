"""The `_foreach_` ops, as one op for each tensor."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from crossfuse.pytorch.operators import overloads

aten = torch.ops.aten


def _for_each(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` on the i-th item of each list. Other arguments are the same for every item."""

    def decompose(*args: Any, **kwargs: Any) -> list[torch.Tensor]:
        count = next(len(arg) for arg in args if isinstance(arg, list | tuple))
        columns = [arg if isinstance(arg, list | tuple) else [arg] * count for arg in args]
        return [function(*row, **kwargs) for row in zip(*columns, strict=True)]

    return decompose


def table() -> dict[Any, Callable[..., Any]]:
    same = """abs acos add asin atan ceil clamp_max clamp_min cos cosh div erf erfc exp expm1 floor
        frac lerp lgamma log log10 log1p log2 mul neg pow reciprocal round rsqrt sigmoid sign sin
        sinh sqrt sub tan tanh trunc max""".split()
    functions: dict[str, Callable[..., Any]] = {name: getattr(torch, name) for name in same}
    functions |= {
        "maximum": torch.clamp_min,
        "minimum": torch.clamp_max,
        "addcmul": lambda x, a, b, value=1: torch.addcmul(x, a, b, value=value),
        "addcdiv": lambda x, a, b, value=1: torch.addcdiv(x, a, b, value=value),
        "norm": lambda x, order=2, dtype=None: torch.linalg.vector_norm(x, order, dtype=dtype),
        "copy": aten.copy.default,
        "zero": torch.zeros_like,
    }
    found: dict[Any, Callable[..., Any]] = {}
    for name, function in functions.items():
        forms = ["default", "List", "Scalar", "ScalarList", "ScalarAndTensor"]
        # The tensor of addcmul's and addcdiv's Tensor form holds a factor for each item.
        forms += [] if name.startswith("addc") else ["Tensor"]
        names = " ".join(f"_foreach_{name}.{form}" for form in forms)
        found |= dict.fromkeys(overloads(names), _for_each(function))
    return found
