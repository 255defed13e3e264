"""Crossfuse fuses tensor programs into few, fast kernels on any device.

With PyTorch, use `torch.compile(fn, backend="crossfuse")`. Importing this package does not import
PyTorch.

What is public is named in `__all__` here and in `crossfuse.nvfuser`, along with `crossfuse.errors`.
Every other module may change.
"""

from crossfuse._devices import devices, load_plugin
from crossfuse._model import Model, ModelState, load, save
from crossfuse._native import Copy, Device, Launch, __version__
from crossfuse._profile import Fallback, Product, Profile, profile
from crossfuse._torch_devices import register_torch_device
from crossfuse.errors import Error
from crossfuse.pytorch.explain import compare, explain
from crossfuse.pytorch.inspection.comparison import Comparison
from crossfuse.pytorch.inspection.explanation import Explanation

__all__ = [
    "Comparison",
    "Copy",
    "Device",
    "Error",
    "Explanation",
    "Fallback",
    "Launch",
    "Model",
    "ModelState",
    "Product",
    "Profile",
    "__version__",
    "compare",
    "devices",
    "explain",
    "load",
    "load_plugin",
    "profile",
    "register_torch_device",
    "save",
]
