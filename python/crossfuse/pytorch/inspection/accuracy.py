"""Judges a compiled function by how far it and eager each are from a run in float64."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from crossfuse.pytorch import torch_internals as internals
from crossfuse.pytorch.inspection.comparison import Result
from crossfuse.pytorch.tensors import is_strided, storage_of

Function = Callable[..., Any]
Values = dict[str, torch.Tensor]

GRADIENT, _UPDATE = "the gradient of ", "the update of "
_WIDER = dict.fromkeys([torch.float16, torch.bfloat16, torch.float32], torch.float64)
_WIDER[torch.complex64] = torch.complex128
_NUDGED_RUNS = 3


def judge(
    eager: Function, compiled: Function, arguments: dict[str, Any], gradients: bool = True
) -> list[Result]:
    """Each function gets copies of the arguments, which come with their names."""
    theirs = _run(eager, arguments, gradients, tolerant=True)
    gradients = any(name.startswith(GRADIENT) for name in theirs)
    ours = _run(compiled, arguments, gradients)

    exact: Values | None = None
    with contextlib.suppress(RuntimeError, TypeError):  # Some op lacks float64.
        exact = _run(eager, arguments, gradients, wide=True)
    for name, x in arguments.items():  # A small step may change it in one run and not in another.
        if _UPDATE + name in theirs | ours:
            for values in theirs, ours, exact or {}:
                values.setdefault(_UPDATE + name, x.detach())
    spreads = dict.fromkeys(theirs, 0.0) | _vanishing_gradients(theirs)

    def results() -> list[Result]:
        return [
            _result(name, ours.get(name), theirs.get(name), (exact or {}).get(name), spreads)
            for name in theirs | ours
        ]

    # Eager's error is one draw, and may be small by luck. So before a result is said to diverge,
    # eager draws again, on inputs whose last bits are changed.
    generator = torch.Generator().manual_seed(0)
    for _ in range(_NUDGED_RUNS):
        found = results()
        if all(result.agrees for result in found):
            return found
        nudged = _run(eager, arguments, gradients, nudge=generator)
        for name, x in (exact or theirs).items():
            if name in spreads and name in nudged and nudged[name].shape == x.shape:
                spreads[name] = max(spreads[name], _largest_finite(_distance(nudged[name], x)))
    return results()


def copies(arguments: Any, wide: bool = False, nudge: torch.Generator | None = None) -> Any:
    """They share memory with each other, and lie in it, as the originals do."""
    storages: dict[Any, torch.Tensor] = {}

    def copy(x: torch.Tensor) -> torch.Tensor:
        if type(x) not in (torch.Tensor, torch.nn.Parameter) or not is_strided(x):
            return x.detach().clone().requires_grad_(x.requires_grad)
        key = storage_of(x), x.dtype
        if key not in storages:
            whole = torch.empty(0, dtype=x.dtype, device=x.device).set_(x.untyped_storage())
            storages[key] = whole.to(_WIDER.get(x.dtype, x.dtype) if wide else x.dtype, copy=True)
            if nudge and x.is_floating_point() and x.element_size() > 1:
                _nudge(storages[key], nudge)
        layout = x.storage_offset(), x.shape, x.stride()
        own = storages[key].new_empty(0).set_(storages[key].untyped_storage(), *layout)
        own = own.conj() if x.is_conj() else own
        return (x.resolve_neg().detach() if x.is_neg() else own).requires_grad_(x.requires_grad)

    return internals.tree_map_only(torch.Tensor, copy, arguments)


def writable(original: Any, copy: Any) -> Any:
    """Autograd forbids a write to a leaf, so the copy of a tensor that is none must be none."""
    if not isinstance(original, torch.Tensor) or original.is_leaf:
        return copy
    with torch.enable_grad():
        return torch.ops.aten._unsafe_view(copy, copy.shape) if is_strided(copy) else copy.clone()


def _nudge(x: torch.Tensor, generator: torch.Generator) -> None:
    """Whole numbers stay, since they are often masks or counts."""
    noise = torch.rand(x.shape, generator=generator, device="cpu").to(x.device) * 2 - 1
    x.copy_(torch.where(x == x.round(), x, x + x * (torch.finfo(x.dtype).eps * noise)))


def _run(
    function: Function,
    arguments: dict[str, Any],
    gradients: bool,
    *,
    wide: bool = False,
    nudge: torch.Generator | None = None,
    tolerant: bool = False,
) -> Values:
    """If it is `tolerant`, a backward that fails only leaves out the gradients."""
    own = copies(arguments, wide, nudge)
    given = {name: internals.tree_map(writable, x, own[name]) for name, x in arguments.items()}
    tensors = {name: x for name, x in given.items() if isinstance(x, torch.Tensor)}
    versions = {name: _version(x) for name, x in tensors.items()}
    precision = _in_float64 if wide else contextlib.nullcontext
    with precision(), torch.set_grad_enabled(torch.is_grad_enabled()):  # A graph may change it.
        outputs = internals.tree_leaves(function(*given.values()))
    values = {
        f"result {i}": x if isinstance(x, torch.Tensor) else torch.tensor(x, dtype=torch.float64)
        for i, x in enumerate(outputs)
        if isinstance(x, torch.Tensor | int | float)
    }
    written = [x for name, x in tensors.items() if _version(x) != versions[name]]
    ends = [x for x in (*values.values(), *written) if x.requires_grad and not x.is_leaf]
    # Some writes are not counted, as those to a batch norm's statistics.
    values |= {_UPDATE + name: x for name, x in tensors.items() if not _same(x, arguments[name])}
    leaves = {name: own[name] for name in tensors if own[name].requires_grad}
    if gradients and ends and leaves:
        with (
            contextlib.suppress(*[RuntimeError] * tolerant),
            internals.DisableAutocast(),
            precision(),
        ):
            found = torch.autograd.grad(ends, [*leaves.values()], _seeds(ends), allow_unused=True)
            values |= {GRADIENT + n: x for n, x in zip(leaves, found, strict=True) if x is not None}
    return {name: x.detach() if is_strided(x) else x.to_dense() for name, x in values.items()}


def _version(x: torch.Tensor) -> int:
    return 0 if x.is_inference() else internals.version_of(x)


def _same(x: torch.Tensor, original: torch.Tensor) -> bool:
    return type(x) is not torch.Tensor or not is_strided(x) or torch.equal(x, original.to(x.dtype))


def _seeds(outputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Random gradients, which every float type holds exactly."""
    generator = torch.Generator().manual_seed(0)
    draws = [torch.randint(-64, 64, x.shape, generator=generator, device="cpu") for x in outputs]
    return [
        (draw * 2 + 1).to(x.device, x.dtype) / 64 for draw, x in zip(draws, outputs, strict=True)
    ]


class _Widening(internals.TorchDispatchMode):  # type: ignore[misc]
    """Gives float64 to each op that asks for a narrower type, or is given a constant of one."""

    supports_higher_order_operators = True

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is torch.ops.aten.view.dtype:
            raise TypeError("the graph depends on a number's bits")

        def widen(x: Any) -> Any:
            if type(x) is torch.Tensor and x.dtype in _WIDER:
                return x.to(_WIDER[x.dtype])
            return _WIDER.get(x, x) if isinstance(x, torch.dtype) else x

        args, kwargs = internals.tree_map(widen, (args, kwargs or {}))
        return op(*args, **kwargs)


@contextlib.contextmanager
def _in_float64() -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        with _Widening():
            yield
    finally:
        torch.set_default_dtype(before)


def _real(x: torch.Tensor) -> torch.Tensor:
    return (torch.view_as_real(x.resolve_conj()) if x.is_complex() else x).double()


def _distance(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """It is 0 between NaNs, and infinite between a NaN and a number."""
    a, b = _real(a), _real(b)
    same = (a == b) | (a.isnan() & b.isnan())
    return (a - b).abs().nan_to_num(math.inf, math.inf).masked_fill(same, 0)


def _largest(x: torch.Tensor) -> float:
    return float(x.max()) if x.numel() else 0.0


def _largest_finite(x: torch.Tensor) -> float:
    return _largest(x.nan_to_num(posinf=0))


def _vanishing_gradients(values: Values) -> dict[str, float]:
    """The rounding of the largest gradient, for each that is no larger.

    Such a one is zero but for its roundings, as is that of a bias before a batch norm.
    """
    sizes = {
        n: _largest_finite(_real(x).abs()) for n, x in values.items() if n.startswith(GRADIENT)
    }
    roundings = {n: torch.finfo(values[n].dtype).eps * max(sizes.values()) for n in sizes}
    return {name: rounding for name, rounding in roundings.items() if sizes[name] <= rounding}


def _result(
    name: str,
    ours: torch.Tensor | None,
    theirs: torch.Tensor | None,
    exact: torch.Tensor | None,
    spreads: dict[str, float],
) -> Result:
    if ours is None or theirs is None or (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
        return Result(name, False, math.inf, None)
    if exact is not None and exact.shape != theirs.shape:
        exact = None
    truth = theirs if exact is None else exact
    if not (theirs.is_floating_point() or theirs.is_complex()):
        agrees = bool(((ours == theirs) | (ours == truth)).all())
        errors = [float((x != truth).sum()) for x in (ours, theirs)]
    else:
        off, eager_off = _distance(ours, truth), _distance(theirs, truth)
        limits = torch.finfo(theirs.dtype)
        # In a narrow type the roundings are eager's own. In a wide one, sums and math functions
        # decide the error, and those may differ.
        times, ulps = (3, 2) if limits.bits <= 16 else (8, 16)
        allowed = (
            _real(truth).abs().nan_to_num(0, 0) * (ulps * limits.eps) + limits.tiny * limits.eps
        )
        allowed += max(times * _largest_finite(eager_off), times / 2 * spreads[name])
        agrees = bool((torch.minimum(off, _distance(ours, theirs)) <= allowed).all())
        errors = [_largest(off), _largest(eager_off)]
    return Result(name, agrees, errors[0], None if exact is None else errors[1])
