"""Which plugin runs the kernels of which PyTorch device type."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, get_args

from crossfuse.errors import InvalidArgumentError

Rounding = Literal["cpu", "cuda"]


@dataclass(frozen=True)
class TorchDevice:
    plugin: str
    allocate: Callable[..., Any] | None = None
    current_stream: Callable[[int], int | None] | None = None
    rounding: Rounding = "cuda"
    has_private_format: Callable[[Any], bool] | None = None


REGISTERED: dict[str, TorchDevice] = {}


def register_torch_device(
    device_type: str,
    plugin: str,
    *,
    allocate: Callable[..., Any] | None = None,
    current_stream: Callable[[int], int | None] | None = None,
    rounding: Rounding = "cuda",
    has_private_format: Callable[[Any], bool] | None = None,
) -> None:
    """Makes a plugin run the graphs whose tensors are on a PyTorch device type, such as "xpu".

    Device N of that type must be the plugin's device N. Graphs compiled earlier do not change.

    Args:
        device_type: The `type` of those tensors' `torch.device`.
        plugin: The plugin's name.
        allocate: `allocate(sizes, strides, dtype, device)` returns an uninitialized tensor whose
            memory is aligned to 64 bytes. By default it is PyTorch's `empty_strided`.
        current_stream: Given a device's index, returns the vendor's handle of PyTorch's current
            stream. Without it kernels go to the default stream, and each call waits for them.
            It is called again after each op that PyTorch runs. If the plugin cannot use that
            stream, the function waits for it and returns None.
        rounding: Whose eager kernels the device's own resemble in how they round scalars.
        has_private_format: Whether a tensor's memory is laid out otherwise than its strides say.
            PyTorch runs a call with such an input, and copies such a result of its own ops.
    """
    if rounding not in get_args(Rounding):
        raise InvalidArgumentError(f'rounding is "cpu" or "cuda", not {rounding!r}')
    REGISTERED[device_type] = TorchDevice(
        plugin, allocate, current_stream, rounding, has_private_format
    )
