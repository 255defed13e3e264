"""Asking eager's own kernel, on small stand-ins, what tracing gets wrong about it.

Tracing runs meta kernels and decompositions. They check shapes and little else, so a negative
`beta`, a fill value that overflows or a type that has no kernel passes. And they often lay a result
out in another way than eager does.
"""

from __future__ import annotations

import functools
import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from crossfuse.pytorch.operators import (
    CPU_ATTENTION,
    PACKED_PRODUCTS,
    named_arguments,
    packet_of,
    packets,
)
from crossfuse.pytorch.tensors import hint, is_strided
from crossfuse.pytorch.torch_internals import (
    disable_current_modes,
    no_python_dispatcher,
    schema_of,
    traced_value,
    tree_leaves,
)

INDEX_NAMES = ("index", "indices", "target")
_ZEROS = (*INDEX_NAMES, "mask", "sorter")  # Other stand-ins are ones.
# These would read outside the stand-ins, or refuse their elements.
_UNPROBED = PACKED_PRODUCTS | CPU_ATTENTION | packets("_embedding_bag _embedding_bag_forward_only")
_SMALL = 4  # The longest side of a stand-in that is shrunk.
_MAX_ELEMENTS = 1 << 16
# Integer arguments that are valid whatever the sizes, and those that can shrink along with them.
_FREE = frozenset(
    """dim dims dim0 dim1 dim2 reduction ignore_index diagonal decimals shifts padding_idx p k
    dtype layout memory_format""".split()
)
_SIZES = {"size": _SMALL, "pad": 1}
# Where a wrong guess only leaves the question open, others may shrink too.
_SIZES_FOR_LAYOUT = _SIZES | {"output_size": _SMALL, "normalized_shape": _SMALL, "padding": 1}
_CPU, _META = torch.device("cpu"), torch.device("meta")


@dataclass(frozen=True)
class _StandIn:
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    fill: int
    on_cpu: bool


@dataclass(frozen=True)
class _Call:
    op: Any
    positional: int
    arguments: tuple[tuple[str, Any], ...]
    text: str  # As keys, 1, 1.0 and True are equal.


def _traced(x: Any) -> Any:
    if not isinstance(x, torch.SymInt | torch.SymFloat | torch.SymBool):
        return x
    if (value := hint(x) if isinstance(x, torch.SymInt) else traced_value(x)) is None:
        raise LookupError("it depends on data")
    return value


def _shrunk(x: torch.Tensor, longest: int, fill: int) -> _StandIn:
    """With the same order of dims, and the same gaps and repeats between them."""
    sizes, strides = [*map(_traced, x.shape)], [*map(_traced, x.stride())]
    shape, small = [min(size, longest) for size in sizes], [0] * len(sizes)
    reach, small_reach = 1, 1
    for dim in sorted(range(len(sizes)), key=lambda d: (strides[d], sizes[d] != 1, -d)):
        if strides[dim]:
            small[dim] = small_reach * (2 if strides[dim] > reach else 1)
            if sizes[dim] > 1:
                reach, small_reach = strides[dim] * sizes[dim], small[dim] * shape[dim]
    if math.prod(shape) > _MAX_ELEMENTS:
        raise LookupError("it is too large")
    return _StandIn(tuple(shape), tuple(small), x.dtype, fill, x.is_cpu)


def _describe(
    op: Any, args: Any, kwargs: dict[str, Any], longest: int, clamp: Callable[[str], float]
) -> _Call | None:
    """`clamp` gives the largest number that an argument of that name may hold."""
    if packet_of(op) in _UNPROBED:
        return None

    def stand_in(name: str, x: Any) -> Any:
        if isinstance(x, list | tuple):
            return tuple(stand_in(name, item) for item in x)
        if isinstance(x, torch.Generator):
            raise LookupError("it would advance")
        if isinstance(x, torch.Tensor):
            if not is_strided(x) or x.is_meta:
                raise LookupError("it has no elements to stand for")
            return _shrunk(x, longest, int(name not in _ZEROS))
        x = _traced(x)
        return min(x, clamp(name)) if type(x) is int else x

    given = named_arguments(op, args, kwargs)
    try:
        arguments = tuple((name, stand_in(name, x)) for name, x in given.items())
    except LookupError:
        return None
    return _Call(op, len(args), arguments, repr([x for _, x in arguments if not _has_tensor(x)]))


def _has_tensor(x: Any) -> bool:
    return isinstance(x, _StandIn) or (isinstance(x, tuple) and any(map(_has_tensor, x)))


@functools.lru_cache(maxsize=4096)
def _answer(call: _Call, device: torch.device) -> str | list[Any]:
    """The kernel's error, or else the sizes and strides of each of its results."""

    def make(x: Any) -> Any:
        if isinstance(x, _StandIn):
            place = _CPU if x.on_cpu and device != _META else device
            span = 1 + sum(max(n - 1, 0) * step for n, step in zip(x.shape, x.strides, strict=True))
            memory = torch.full((span,), x.fill, dtype=x.dtype, device=place)
            return memory.as_strided(x.shape, x.strides)
        if isinstance(x, tuple):
            return list(map(make, x))
        return device if isinstance(x, torch.device) else x

    drawing = torch.Tag.nondeterministic_seeded in call.op.tags
    with (
        disable_current_modes(),
        no_python_dispatcher(),
        torch.no_grad(),
        torch.random.fork_rng(devices=[], enabled=drawing),
        warnings.catch_warnings(action="ignore"),
    ):
        if drawing and device not in (_CPU, _META):
            return []  # It would advance the device's generator.
        try:
            values = [make(x) for _, x in call.arguments]
            names = [name for name, _ in call.arguments[call.positional :]]
            named = dict(zip(names, values[call.positional :], strict=True))
            results = tree_leaves(call.op(*values[: call.positional], **named))
        except Exception as error:
            return str(error).strip().partition("\n")[0]
    return [(x.shape, x.stride()) if isinstance(x, torch.Tensor) else None for x in results]


def _device(tensors: list[torch.Tensor]) -> torch.device:
    return next((x.device for x in tensors if not x.is_cpu), _CPU)


def refusal(op: Any, args: Any, kwargs: dict[str, Any], results: list[torch.Tensor]) -> str | None:
    """Eager's error for this traced call, if it would raise one whatever the elements are."""
    given = named_arguments(op, args, kwargs)
    integers = {p.name for p in schema_of(op).arguments if "int" in str(p.type) and p.name in given}
    operands = [x for x in tree_leaves(given) if isinstance(x, torch.Tensor)]
    if (operands or "size" in given) and integers <= _FREE | _SIZES.keys():
        call = _describe(op, args, kwargs, _SMALL, lambda name: _SIZES.get(name, math.inf))
    elif all(math.prod(hint(n) or 1 for n in x.shape) <= _MAX_ELEMENTS for x in results):
        call = _describe(op, args, kwargs, _MAX_ELEMENTS, lambda _: math.inf)
    else:
        return None
    if call is None or not isinstance(error := _answer(call, _CPU), str):
        return None
    # If the meta kernel refuses too, the stand-ins are to blame: it took the real shapes.
    if isinstance(_answer(call, _META), str) or _answer(call, _device(operands + results)) != error:
        return None
    return f"{op} raises an error: {error}"


def _order(shape: Any, strides: Any) -> list[int]:
    """The dims that have several elements, from the outermost."""
    return sorted((d for d, size in enumerate(shape) if size > 1), key=lambda d: -strides[d])


def _shrunk_shift(shift: Any, size: Any) -> Any:
    """Eager rolls by joining two parts, and the layout depends on which have 0 or 1 elements.

    Comparing symbolic numbers guards on the answers.
    """
    if hint(shift) is None or not hint(size):
        return shift
    part, small = shift % size, min(_traced(size), _SMALL)
    return 0 if part == 0 else 1 if part == 1 else small - 1 if part == size - 1 else 2


def other_layouts(
    op: Any, args: Any, kwargs: dict[str, Any], results: list[torch.Tensor]
) -> dict[int, list[int]]:
    """For each result that eager lays out otherwise than it was traced, eager's order of dims."""

    def clamp(name: str) -> float:
        return math.inf if name in _FREE else _SIZES_FOR_LAYOUT.get(name, 2)

    if op is torch.ops.aten.roll.default and len(args) == 3 and len(args[1]) == len(args[2]):
        x, shifts, dims = args
        args = x, [_shrunk_shift(n, x.shape[d]) for n, d in zip(shifts, dims, strict=True)], dims
    call = _describe(op, args, kwargs, _SMALL, clamp)
    # On a GPU, an argument that the kernel rejects could end in an assertion, which is for good.
    if call is None or isinstance(_answer(call, _CPU), str):
        return {}
    answer = _answer(call, _device(results))
    if isinstance(answer, str) or len(answer := [x for x in answer if x]) != len(results):
        return {}
    found = {}
    for i, (result, (shape, strides)) in enumerate(zip(results, answer, strict=True)):
        try:
            traced = _order([*map(_traced, result.shape)], [*map(_traced, result.stride())])
        except LookupError:
            continue
        eagers = _order(shape, strides)
        if 0 not in shape and eagers != traced and sorted(eagers) == sorted(traced):
            # Each dim of size 1 stays behind the dim that it follows.
            for dim in (d for d in range(result.dim()) if d not in traced):
                eagers.insert(eagers.index(dim - 1) + 1 if dim else 0, dim)
            found[i] = eagers
    return found
