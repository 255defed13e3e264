"""Makes one compiled call, and gathers an Explanation of it."""

from __future__ import annotations

import collections
import dataclasses
import functools
import linecache
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from crossfuse import _native
from crossfuse._devices import find_device
from crossfuse._profile import Fallback, profile
from crossfuse.errors import OutOfMemoryError, UnsupportedError
from crossfuse.pytorch import backend
from crossfuse.pytorch import torch_internals as internals
from crossfuse.pytorch.inspection import torch_internals as dynamo
from crossfuse.pytorch.inspection.explanation import (
    Call,
    Explanation,
    GraphBreak,
    Kernel,
    Place,
    Uncompiled,
)
from crossfuse.pytorch.inspection.places import Modules, place_of
from crossfuse.pytorch.options import Options
from crossfuse.pytorch.translate import labels
from crossfuse.pytorch.translate.labels import Origin, Origins

_OURS = os.path.dirname(os.path.dirname(backend.__file__)) + os.sep
_one_at_a_time = threading.RLock()


def measure(
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    options: Mapping[str, Any] | None,
) -> Explanation:
    # A launch that is being recorded cannot be timed.
    settings = {**vars(Options.parse(options)), "cuda_graphs": False}
    modules = Modules(fn, measure)
    times, eager = _Times(modules), _EagerOps(modules)

    def compile_graph(module: torch.fx.GraphModule, examples: Sequence[Any]) -> Any:
        function = backend.crossfuse(module, examples, options=settings)
        return lambda *arguments: function(*arguments)  # This frame marks its ops as compiled.

    with (
        _one_at_a_time,
        dynamo.compiled_apart(fn, compile_graph) as compiled,
        dynamo.graph_breaks() as breaks,
        profile() as seen,
    ):
        _native.set_timer(times.add)
        try:
            with eager:
                compiled(*args, **kwargs)
        finally:
            _native.set_timer(None)
    kernels = [_with_roofline(kernel, timed) for kernel, timed in times.kernels]
    # Dynamo meets a break again in each caller that had inlined it, and may word it anew.
    distinct = {(at, x.partition(":")[0]): GraphBreak(labels.place(*at), x) for at, x in breaks}
    return Explanation(
        **vars(seen),
        title=getattr(fn, "__qualname__", type(fn).__name__),
        kernels=sorted(kernels, key=lambda x: -x.lost_seconds),
        calls=sorted(times.calls, key=lambda x: -x.seconds),
        graph_breaks=[*distinct.values()],
        uncompiled=[Uncompiled(place, dict(ops)) for place, ops in eager.ops.items()],
        devices=[*map(_describe, dict.fromkeys(x.device for x in seen.launches))],
    )


class _Times:
    def __init__(self, modules: Modules) -> None:
        self._modules = modules
        self.kernels: list[tuple[Kernel, _native.TimedLaunch]] = []
        self.calls: list[Call] = []

    def add(
        self,
        origins: Origins | None,
        launches: list[tuple[_native.TimedLaunch, str, list[tuple[int, int]]]],
        calls: list[tuple[int, str, Fallback | None, float]],
    ) -> None:
        """Each launch comes with its name, and with its nodes and their weights."""
        origins, running = origins or Origins(), self._modules.running()
        backward = internals.current_graph_task_id() >= 0
        for timed, name, nodes in launches:
            ranked = [(origins.of(node), weight, node) for node, weight in nodes]
            heaviest = max(ranked, key=lambda x: (x[1] * bool(x[0].op), x[1:]), default=[Origin()])
            place = place_of(heaviest[0], running)
            self.kernels.append(
                (Kernel(name, timed.launch, place, backward, timed.boundary), timed)
            )
        for node, op, fallback, seconds in calls:
            place = place_of(origins.of(node), running)
            self.calls.append(Call(op, place, seconds, fallback.reason if fallback else None))


class _EagerOps(internals.TorchDispatchMode):  # type: ignore[misc]
    """Counts the ops that run outside compiled graphs, whatever has kept Dynamo from them."""

    supports_higher_order_operators = True

    def __init__(self, modules: Modules) -> None:
        super().__init__()
        self._modules = modules
        self.ops = collections.defaultdict[Place, collections.Counter[str]](collections.Counter)

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = op.__name__.partition(".")[0].strip("_")
        is_work = not getattr(op, "is_view", False) and getattr(op, "namespace", "") != "profiler"
        if is_work and "empty" not in name and name != "unsafe_view":
            self._count(name)
        return op(*args, **(kwargs or {}))

    def _count(self, name: str) -> None:
        frames = self._modules.stack()[2:]  # Without this mode's own two.
        if any(x.f_code.co_filename.startswith((_OURS, *dynamo.WRAPPERS)) for x in frames):
            return
        place = self._modules.running()
        users = [x for x in frames if not x.f_code.co_filename.startswith(labels.PYTORCH)]
        for frame in users[:1]:
            at = frame.f_code.co_filename, frame.f_lineno or frame.f_code.co_firstlineno
            code = linecache.getline(*at).strip()
            place = dataclasses.replace(place, source=labels.place(*at), code=code)
        self.ops[place][name] += 1


@functools.cache
def _peak_rates(device: str, threads: int) -> _native.PeakRates:
    return _native.PeakRates(find_device(device))


def _with_roofline(kernel: Kernel, timed: _native.TimedLaunch) -> Kernel:
    if timed.seconds is None:
        return kernel
    kernel = dataclasses.replace(kernel, seconds=timed.seconds)
    try:
        bound = _peak_rates(kernel.launch.device, torch.get_num_threads()).bound(timed)
    except (OutOfMemoryError, UnsupportedError):  # The device cannot run a probe.
        return kernel
    return dataclasses.replace(kernel, roofline_seconds=bound.seconds, limit=bound.limit)


def _describe(name: str) -> str:
    device, peaks = find_device(name), _peak_rates(name, torch.get_num_threads())
    if device.simulated:
        return f"{name}, {device.name}: simulated, so nothing is timed"
    rates = [f"{x / 1e9:.0f} G/s in {t.name}" for t, x in peaks.operations_per_second.items()]
    copies = f"copies {peaks.bytes_per_second / 1e9:.1f} GB/s"
    return f"{name}, {device.name}: {copies}, and computes {', '.join(rates)}" if rates else name
