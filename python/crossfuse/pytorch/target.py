"""Where a graph's tensors live, and which device runs its kernels."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.utils._pytree import tree_leaves

from crossfuse import _native
from crossfuse._devices import find_device
from crossfuse._torch_devices import REGISTERED, Rounding, TorchDevice
from crossfuse.errors import Error, InvalidArgumentError
from crossfuse.pytorch.options import REFERENCE
from crossfuse.pytorch.values import DTYPES, Untranslatable

_share_threads = functools.cache(_native.share_torch_threads)
# PyTorch's own generated code calls these. They skip the dispatcher, which halves their cost.
_shortcuts = torch._C._dynamo.guards


@dataclass(frozen=True)
class Target:
    torch_device: torch.device
    rounding: Rounding
    tensors: _native.TorchTensors
    stream: Callable[[], int | None] | None
    device: _native.Device | None  # None for the reference interpreter.
    offload: bool


def _main_device(module: torch.fx.GraphModule) -> torch.device:
    """The first accelerator among the graph's tensors, or else the CPU."""
    traced = tree_leaves([node.meta.get("val") for node in module.graph.nodes])
    devices = [meta.device for meta in traced if isinstance(meta, torch.Tensor)]
    accelerators = (d for d in devices if d.type != "cpu" and d.type in REGISTERED)
    return next(accelerators, torch.device("cpu"))


def _allocator(registered: TorchDevice, device: torch.device) -> Callable[..., Any]:
    if custom := registered.allocate:
        return lambda sizes, strides, dtype: custom(sizes, strides, dtype, device)
    shortcut: Callable[..., Any] | None = getattr(_shortcuts, f"_empty_strided_{device.type}", None)
    # A shortcut allocates on the current device, which is surely this one only if it is alone.
    if shortcut and torch.get_device_module(device).device_count() == 1:
        return shortcut
    current, index = getattr(torch._C, f"_{device.type}_getDevice", None), device.index

    def allocate(sizes: Any, strides: Any, dtype: torch.dtype) -> Any:
        if shortcut and current and current() == index:
            return shortcut(sizes, strides, dtype)
        return torch.empty_strided(sizes, strides, dtype=dtype, device=device)

    return allocate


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
        with unset_fake_temporarily():
            sample = torch.empty(1, device=home)
        if device._query(f"reaches:{sample.data_ptr()}") != "1":
            raise Untranslatable(
                f"the driver does not let {own} use the memory of {home}; "
                f"keep the tensors on the CPU and offload with the option device={own!r}"
            )
    return own


def find_target(module: torch.fx.GraphModule, requested: str | None) -> Target:
    return target_of(_main_device(module), requested)


def target_of(home: torch.device, requested: str | None) -> Target:
    _share_threads()
    registered = REGISTERED[home.type]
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
        getattr(_shortcuts, "_reinterpret_tensor", _view),
        {ours: theirs for theirs, ours in DTYPES.items()},
        getattr(torch.Tensor, "__dlpack_c_exchange_api__", None),
        registered.has_private_format,
    )
    stream = registered.current_stream
    return Target(
        torch_device=home,
        rounding=registered.rounding,
        tensors=tensors,
        stream=functools.partial(stream, home.index or 0) if stream else None,
        device=device,
        offload=on_host and device is not None and not device._host_memory,
    )
