"""Watching the ops that eager would run, while AOTAutograd traces them into others.

Some of what eager does is lost before there is a graph to look at: an op whose result is unused is
dropped with its errors, a result may get other strides, and a write through a view becomes an
expression that is right only for some views.
"""

from __future__ import annotations

import functools
from collections.abc import Hashable, Iterable
from typing import Any, cast

import torch
from torch.utils.weak import WeakIdKeyDictionary

from crossfuse.pytorch.operators import KEEP, UNCHECKED, named_arguments, packet_of
from crossfuse.pytorch.tensors import hint, is_expanded, is_row_major, is_strided
from crossfuse.pytorch.torch_internals import (
    FunctionalTensor,
    OpOverload,
    TorchDispatchMode,
    base_of,
    current_graph_task_id,
    is_foreach,
    is_traceable_wrapper_subclass,
    schema_of,
    storage_id,
    tree_leaves,
    tree_map,
)
from crossfuse.pytorch.trace import probe
from crossfuse.pytorch.trace.decompositions.table import decompositions
from crossfuse.pytorch.translate.ops import TRANSLATIONS

aten = torch.ops.aten
_DIVISIONS = frozenset("div floor_divide remainder fmod".split())
_PLAIN = int | float | str | None | torch.dtype | torch.device | torch.layout | torch.memory_format


def _tensors(values: Iterable[Any]) -> list[torch.Tensor]:
    """Among an op's arguments or results. It is much quicker than walking them as a pytree."""
    found = []
    for x in values:
        if isinstance(x, list | tuple):
            found += _tensors(x)
        elif isinstance(x, torch.Tensor):
            found.append(x)
    return found


@functools.cache
def _family(op: Any) -> str:
    """One name for all of an op's overloads, in place or not."""
    return str(op.overloadpacket.__name__.removesuffix("_")) if op.namespace == "aten" else ""


@functools.cache
def _translated_families() -> frozenset[str]:
    return frozenset(map(_family, TRANSLATIONS)) - {""}


@functools.cache
def _compiled_families() -> frozenset[str]:
    """The others run eager's kernels, which raise their own errors."""
    return _translated_families() | frozenset(map(_family, decompositions(training=True)))


def _signature(x: Any) -> Hashable:
    """Equal for values that differ only in tensors' elements. None if a number is symbolic."""
    if isinstance(x, torch.Tensor):
        sizes = (*x.shape, *x.stride()) if is_strided(x) else (None,)
        return (x.dtype, x.device, sizes) if all(type(n) is int for n in sizes) else None
    if isinstance(x, list | tuple):
        parts = tuple(map(_signature, x))
        return None if None in parts else parts
    if isinstance(x, OpOverload):
        return cast(Hashable, x)
    return repr(x) if isinstance(x, _PLAIN) else None  # As keys, 1, 1.0 and True are equal.


def _dense_span(x: torch.Tensor) -> tuple[int, int] | None:
    """The bytes of its storage that it filled when traced, unless it leaves gaps."""
    numbers = [hint(n) for n in (x.storage_offset(), *x.shape, *x.stride())]
    known = [n for n in numbers if n is not None]
    if len(known) < len(numbers):
        return None
    start, sizes, strides, count = known[0], known[1 : 1 + x.dim()], known[1 + x.dim() :], 1
    for stride, size in sorted(zip(strides, sizes, strict=True)):
        if size == 0 or (size > 1 and stride != count):
            return None
        count *= size
    return start * x.element_size(), (start + count) * x.element_size()


def _root(x: torch.Tensor) -> torch.Tensor:
    return x if base_of(x) is None else base_of(x)


def _lies_within(view: torch.Tensor, root: torch.Tensor) -> bool:
    """Whether `root` starts its storage, has no gaps, and holds all of the view's elements."""
    span = _dense_span(root)
    steps = zip(view.shape, view.stride(), strict=True)
    last = hint(view.storage_offset() + sum((size - 1) * stride for size, stride in steps))
    return bool(span and span[0] == 0 and last is not None and last * view.element_size() < span[1])


def _steps(x: torch.Tensor) -> list[int | None]:
    return [hint(stride) for stride in x.stride()]


class Watch(TorchDispatchMode):  # type: ignore[misc]
    """After tracing, `objection` says why only eager would be right, if that is so."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.objection: str | None = None
        self._irregular = WeakIdKeyDictionary()  # For each such view, the op that made it so.
        # As sets, of tensors that are no views. A write replaces one by a copy of its own elements,
        # and as_strided may address more than those.
        self._written = WeakIdKeyDictionary()
        self._overreached = WeakIdKeyDictionary()
        self._layouts: dict[Hashable, dict[int, list[int]]] = {}  # By the signature of a call.
        self.has_zero_gradient = False  # Tracing loses it, and whose gradient it was.

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not isinstance(op, OpOverload):
            return op(*args, **kwargs)
        tensors = _tensors((*args, *kwargs.values()))
        if any(map(is_traceable_wrapper_subclass, tensors)):
            return NotImplemented  # Its own ops on its parts come back here.
        writes = schema_of(op).is_mutable
        if writes and torch.Tag.inplace_view not in op.tags:
            self.objection = self.objection or self._bad_write(op, args, kwargs, tensors)
        result = _run(op, args, kwargs, tensors)
        if writes and is_foreach(op):
            # Eager's kernels count the write themselves. Unless it is counted, autograd misses it.
            torch.autograd.graph.increment_version(args[0])
        if op is aten._efficientzerotensor.default:
            self.has_zero_gradient = True
        made = [x for x in _tensors([result]) if isinstance(x, FunctionalTensor)]
        if not made:  # AOTAutograd's own work, and none of the user's.
            return result
        if op.is_view:
            if op is aten.as_strided.default and not _lies_within(made[0], _root(args[0])):
                self._overreached[_root(args[0])] = True
                self.objection = self.objection or self._lost_memory(args[0])
            if maker := self._irregular.get(args[0]) or self._is_irregular(op, args[0]):
                self._irregular.update(dict.fromkeys(made, maker))
        elif current_graph_task_id() == -1:  # A backward's ops pass the forward's checks.
            if _checks_data(op, args, made[0]):
                KEEP(made[0])
            if _family(op) in _compiled_families() and not self.objection:
                return _laid_out(result, made, self._probe(op, args, kwargs, made))
        elif op is aten.sub.Tensor and any(x.dtype == torch.bool for x in tensors):
            # Some derivatives subtract their op's operands, which the op itself had promoted.
            self.objection = self.objection or probe.refusal(op, args, kwargs, made)
        return result

    def _probe(self, op: Any, args: Any, kwargs: Any, made: list[Any]) -> dict[int, list[int]]:
        """Notes eager's error, and returns its layouts. Each layer of a model asks the same."""
        key = _signature((op, args, tuple(kwargs.items()), made))
        if key in self._layouts:
            return self._layouts[key]
        self.objection = probe.refusal(op, args, kwargs, made)
        tensors, layouts = _tensors((*args, *kwargs.values())), {}
        if not schema_of(op).is_mutable and not all(map(is_row_major, tensors)):
            layouts = probe.other_layouts(op, args, kwargs, made)
        if key is not None:
            self._layouts[key] = layouts
        return layouts

    def _lost_memory(self, x: torch.Tensor) -> str | None:
        if _root(x) in self._written and _root(x) in self._overreached:
            return "as_strided reads the memory around a tensor that is written"
        return None

    @staticmethod
    def _is_irregular(op: Any, x: torch.Tensor) -> str | None:
        """AOTAutograd cannot write through these views without changing other elements."""
        if op in (aten.unfold.default, aten.expand.default):
            return _family(op)
        is_nested = op is aten.as_strided.default and base_of(x) is not None
        return _family(op) if is_nested else None

    def _bad_write(self, op: Any, args: Any, kwargs: Any, tensors: list[Any]) -> str | None:
        given = named_arguments(op, args, kwargs)
        outputs = [p for p in schema_of(op).arguments if p.alias_info and p.alias_info.is_write]
        for target in tree_leaves([given.get(p.name) for p in outputs]):
            if not isinstance(target, FunctionalTensor) or target.layout != torch.strided:
                continue
            self._written[_root(target)] = True
            if maker := self._irregular.get(target):
                return f"{op} writes through a view that {maker} made"
            if lost := self._lost_memory(target):
                return lost
            if is_expanded(target):
                return f"{op} writes to a tensor whose elements share memory"
            others = [] if is_foreach(op) else [x for x in tensors if x is not target]
            if any(_collide(op, target, other) for other in others):
                return f"{op} reads memory that it also writes"
        return None


def _run(op: Any, args: Any, kwargs: Any, tensors: list[torch.Tensor]) -> Any:
    """An op in place is traced as one out of place, and its target takes that result's strides."""
    schema = schema_of(op)
    in_place = schema.is_mutable and schema.returns and schema.name.endswith("_")
    if not in_place or not _may_change_strides(op, args[0], tensors):
        return op(*args, **kwargs)
    return aten.copy_.default(args[0], op(aten.clone.default(args[0]), *args[1:], **kwargs))


def _may_change_strides(op: Any, target: Any, tensors: list[torch.Tensor]) -> bool:
    if not isinstance(target, FunctionalTensor) or all(map(is_row_major, tensors)):
        return False
    if op is aten.copy_.default or torch.Tag.inplace_view in op.tags or not _dense_span(target):
        return False
    # An elementwise result follows its first operand, which in a decomposition may be another.
    alike = all(_steps(x) == _steps(target) for x in tensors if x.dim())
    return torch.Tag.pointwise not in op.tags or not (
        alike or _family(op) in _translated_families()
    )


def _laid_out(result: Any, parts: list[torch.Tensor], orders: dict[int, list[int]]) -> Any:
    """`result`, with those of its `parts` that `orders` names copied into that order of dims."""
    copies = {}
    for i, order in orders.items():
        x = parts[i]
        empty = aten.empty_permuted.default(x.shape, order, dtype=x.dtype, device=x.device)
        copies[id(x)] = aten.copy.default(empty, x)
    return tree_map(lambda x: copies.get(id(x), x), result) if copies else result


def _collide(op: Any, target: FunctionalTensor, other: torch.Tensor) -> bool:
    """Whether they overlap in a way that eager notices, and refuses for most ops."""
    if not isinstance(other, FunctionalTensor) or other.layout != torch.strided:
        return False
    if storage_id(target) != storage_id(other):
        return False
    ours, theirs = _dense_span(target), _dense_span(other)
    if not ours or not theirs or ours[0] >= theirs[1] or theirs[0] >= ours[1]:
        return False
    elementwise = torch.Tag.pointwise in op.tags or op is aten.copy_.default
    return not (elementwise and ours == theirs and _steps(target) == _steps(other))


def _checks_data(op: Any, args: Any, result: torch.Tensor) -> bool:
    """Whether eager's kernel raises for a bad index, or for an integer divisor of zero."""
    if _family(op) in _DIVISIONS:
        exact = not (result.is_floating_point() or result.is_complex())
        return exact and result.is_cpu and isinstance(args[1], torch.Tensor)
    indices = tree_leaves([*map(named_arguments(op, args, {}).get, probe.INDEX_NAMES)])
    integers = (torch.int32, torch.int64)
    checked = op.namespace == "aten" and packet_of(op) not in UNCHECKED
    return checked and any(getattr(x, "dtype", None) in integers for x in indices)
