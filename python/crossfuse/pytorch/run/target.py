"""Where a graph's tensors live, and which device runs its kernels."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from crossfuse import _native
from crossfuse._devices import find_device
from crossfuse._products import Chooser, Preference
from crossfuse._torch_devices import REGISTERED, Rounding, TorchDevice
from crossfuse.errors import Error, InvalidArgumentError
from crossfuse.pytorch import torch_internals as internals
from crossfuse.pytorch.graphs import Untranslatable, traced_tensors
from crossfuse.pytorch.options import REFERENCE, Options
from crossfuse.pytorch.tensors import TORCH_DTYPES


@functools.cache
def _join_pytorch() -> None:
    _native.share_torch_threads()
    _native.follow_profiler(*internals.profiler_flag)


def _current_cuda_stream(index: int) -> Any:
    return torch.cuda.current_stream(index).cuda_stream


def _wait_for_xpu_stream(index: int) -> None:
    """It is a SYCL queue, which does not give away its command list."""
    torch.xpu.current_stream(index).synchronize()


def _has_private_npu_format(tensor: Any) -> bool:
    """Any but NCHW, NHWC, ND and NCDHW, which only label the dimensions."""
    return torch.ops.npu.get_npu_format(tensor) not in (0, 1, 2, 30)


_BUILT_IN = {
    "cpu": TorchDevice("cpu", rounding="cpu"),
    "cuda": TorchDevice("cuda", current_stream=internals.cuda_stream or _current_cuda_stream),
    "xpu": TorchDevice("level_zero", current_stream=_wait_for_xpu_stream),
    "npu": TorchDevice(
        "ascend", current_stream=internals.npu_stream, has_private_format=_has_private_npu_format
    ),
}
DEVICE_TYPES = collections.ChainMap(REGISTERED, _BUILT_IN)


@dataclass(frozen=True)
class Target:
    torch_device: torch.device
    rounding: Rounding
    tensors: _native.TorchTensors
    stream: Callable[[], int | None] | None
    device: _native.Device | None  # None for the reference interpreter.
    offload: bool
    uses_heap: bool  # Its tensors come from the CPU's default allocator.

    def products(self, preference: Preference = "auto") -> Chooser:
        lowered = self.torch_device.type == "cpu" and internals.lowers_float32_products()
        return Chooser(self.device, preference, lowered, self.offload)

    def allows_tf32(self) -> bool:
        return self.torch_device.type == "cuda" and internals.cuda_allows_tf32()

    def runner(
        self, graph: _native.Graph, wiring: _native.Wiring, outputs: Any, **options: Any
    ) -> _native.Runner:
        place = self.tensors, self.stream, self.device, self.offload
        return _native.Runner(graph, wiring, outputs, *place, **options)


def _allocator(registered: TorchDevice, device: torch.device) -> Any:
    if custom := registered.allocate:
        return lambda sizes, strides, dtype: custom(sizes, strides, dtype, device)
    return lambda sizes, strides, dtype: torch.empty_strided(
        sizes, strides, dtype=dtype, device=device
    )


def _view(x: torch.Tensor, sizes: Any, strides: Any, offset: int) -> torch.Tensor:
    """It shares x's version counter, but is no view to autograd, which would forbid writes."""
    return x.as_strided(sizes, strides, x.storage_offset() + offset).detach()


def _own_device(home: torch.device, plugin: str) -> str:
    """The device that runs kernels on these tensors where they lie."""
    on_rocm = home.type == plugin == "cuda" and torch.version.hip  # ROCm's tensors are "cuda" too.
    own = f"{'hip' if on_rocm else plugin}:{home.index or 0}"
    if not on_rocm and plugin != "level_zero":
        return own
    try:
        device = find_device(own)
    except Error as problem:  # These two plugins are in a build only if it found their headers.
        raise Untranslatable(str(problem)) from None
    if plugin == "level_zero":
        with internals.unset_fake_temporarily():
            sample = torch.empty(1, device=home)
        if device._query(f"reaches:{sample.data_ptr()}") != "1":
            raise Untranslatable(
                f"the driver does not let {own} use the memory of {home}; "
                f"keep the tensors on the CPU and offload with the option device={own!r}"
            )
    return own


def find_target(module: torch.fx.GraphModule, requested: str | None) -> Target:
    """That of the first accelerator among the graph's tensors, or else the CPU's."""
    devices = (x.device for x in traced_tensors(*module.graph.nodes))
    accelerators = (d for d in devices if d.type != "cpu" and d.type in DEVICE_TYPES)
    return target_of(next(accelerators, torch.device("cpu")), requested)


def is_offloaded(module: torch.fx.GraphModule, requested: str | None) -> bool:
    """Whether each call copies the graph's tensors to another device."""
    try:
        return requested is not None and find_target(module, requested).offload
    except Untranslatable:
        return False


def products_of(module: torch.fx.GraphModule, options: Options) -> Chooser:
    """Who will compute the graph's products."""
    try:
        return find_target(module, options.device).products(options.products)
    except Untranslatable:
        return Chooser(preference="library")


def runs_on_cpu(module: torch.fx.GraphModule, requested: str | None) -> bool:
    on_host = all(x.is_cpu for x in traced_tensors(*module.graph.nodes))
    return on_host and not is_offloaded(module, requested)


def target_of(home: torch.device, requested: str | None) -> Target:
    _join_pytorch()
    registered = DEVICE_TYPES[home.type]
    on_host = home.type == "cpu"
    own = _own_device(home, registered.plugin)
    if not on_host and requested not in (None, own, own.removesuffix(":0")):
        raise InvalidArgumentError(
            f"the option device={requested!r} offloads CPU tensors, but these are on {home}"
        )
    device = None if requested == REFERENCE else find_device(requested or own)

    tensors = _native.TorchTensors(
        None if on_host else device,
        _allocator(registered, home),
        _view,
        internals.reinterpret_tensor or _view,
        TORCH_DTYPES,
        getattr(torch.Tensor, "__dlpack_c_exchange_api__", None),
        registered.has_private_format,
        internals.is_sole_owner,
    )
    quick, current = internals.quick_allocator(home.type)
    if quick and not registered.allocate:
        # It allocates on the current device, which is surely this one only if that is alone.
        alone = torch.get_device_module(home).device_count() == 1
        if alone or current:
            tensors.use_quick_allocator(quick, None if alone else current, home.index or 0)
    if home.type in ("cpu", "cuda") and home.type not in REGISTERED and internals.observers:
        plain_types = torch.Tensor, torch.nn.Parameter
        tensors.use_stable_interface(str(home), plain_types, internals.observers)
    stream = registered.current_stream
    return Target(
        torch_device=home,
        rounding=registered.rounding,
        tensors=tensors,
        stream=functools.partial(stream, home.index or 0) if stream else None,
        device=device,
        offload=on_host and device is not None and not device._host_memory,
        uses_heap=on_host and not registered.allocate and not registered.current_stream,
    )
