"""What tracing depends on, beyond what PyTorch's own key holds.

That key has Dynamo's graph, each argument's type, sizes and strides, PyTorch's release, autocast,
grad mode and AOTAutograd's settings. It knows nothing of the backend, nor of the code behind an
operator or a subclass, so a graph with one of those is not cached.
"""

from __future__ import annotations

import functools
import hashlib
import logging
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.fx import GraphModule, Node

from crossfuse import _native
from crossfuse.errors import Error
from crossfuse.pytorch import torch_internals as internals
from crossfuse.pytorch.cache import torch_internals as caches
from crossfuse.pytorch.graphs import Untranslatable
from crossfuse.pytorch.options import Options
from crossfuse.pytorch.run.target import DEVICE_TYPES, target_of
from crossfuse.pytorch.tensors import hint, is_strided, storage_of
from crossfuse.pytorch.translate.labels import origin

log = logging.getLogger("crossfuse")
_NAMESPACES = "aten", "prims", "crossfuse"
_PACKAGES = "torch", "crossfuse", "builtins", "_operator", "math"
_NUMBERS = torch.SymInt | torch.SymFloat | torch.SymBool


def _identify_build() -> str:
    """By contents, so that it is the same wherever this build is installed."""
    digest = hashlib.sha256(_native.__version__.encode())
    sources = sorted(Path(__file__).resolve().parents[2].rglob("*.py"))
    for path in [*sources, Path(_native.__file__)]:
        digest.update(hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()


BUILD = _identify_build()  # At once, since the files may be edited while the process runs.


@functools.cache
def _identify_device(device: _native.Device) -> tuple[str, ...]:
    return device.id, device.name, device.target, _native.identify_plugin(device)


def tag(module: GraphModule, examples: Sequence[Any], options: Options) -> str | None:
    """For Dynamo's graph. None if it must not be cached."""
    if not caches.is_enabled() or os.environ.get("CROSSFUSE_CACHE_DIR") == "":
        return None
    nodes = [*_nodes(module)]
    if reason := _obstacle(module, nodes, examples):
        log.debug("a graph is not cached, since %s", reason)
        return None
    try:
        devices = _devices(nodes, options)
    except (Error, Untranslatable):  # Compiling will report it.
        return None
    parts = [
        BUILD,
        options,
        devices,
        caches.tracing_flags(),
        caches.symbol_ranges(),
        _arguments(examples),
        [origin(node)[1:] for node in nodes],  # Errors and reports name these modules and lines.
    ]
    return f"crossfuse {hashlib.sha256(repr(parts).encode()).hexdigest()}"


def _nodes(module: GraphModule) -> Iterator[Node]:
    for part in module.modules():
        yield from part.graph.nodes if isinstance(part, GraphModule) else ()


def _obstacle(module: GraphModule, nodes: list[Node], examples: Sequence[Any]) -> str | None:
    if caches.has_unkeyed_context():
        return "it is traced under a transform, hooks or compiled autograd"
    for x in examples:
        is_tensor = type(x) in (torch.Tensor, torch.nn.Parameter) and is_strided(x)
        if not (is_tensor or isinstance(x, _NUMBERS | int | float)):
            return f"an argument is a {type(x).__name__}"
    if not all(isinstance(part, GraphModule) for part in module.modules()):
        return "it calls a module"
    for node in nodes:
        if node.op == "get_attr":  # PyTorch's key leaves out a constant's elements.
            if not isinstance(getattr(node.graph.owning_module, node.target, None), GraphModule):
                return f"it holds the constant {node.target}"
        elif node.op == "call_function" and not _is_known(node.target):
            return f"it calls {node.target}"
        if internals.is_traceable_wrapper_subclass(internals.example_value(node)):
            return "it makes a tensor of a subclass"
    return None


def _is_known(function: Any) -> bool:
    """Whether its code is PyTorch's, Python's or ours."""
    if namespace := caches.namespace_of(function):
        return namespace in _NAMESPACES
    owner = getattr(function, "__objclass__", function)
    return (getattr(owner, "__module__", None) or "").partition(".")[0] in _PACKAGES


def _devices(nodes: list[Node], options: Options) -> list[Any]:
    """The plugins' advice decides what is computed again in the backward, and what in chunks."""
    values = internals.tree_leaves([*map(internals.example_value, nodes)])
    homes = {x.device for x in values if isinstance(x, torch.Tensor)}
    accelerators = sorted((d for d in homes if d.type != "cpu" and d.type in DEVICE_TYPES), key=str)
    targets = [target_of(home, options.device) for home in accelerators or [torch.device("cpu")]]
    return [
        (str(x.torch_device), x.rounding, x.device and _identify_device(x.device)) for x in targets
    ]


def _arguments(examples: Sequence[Any]) -> list[Any]:
    """How they lie in memory and in autograd's graph, by which tracing decides what is safe.

    Dynamic sizes count too. They choose who computes a product, and so how its sum is rounded.
    """
    storages: dict[int | None, int] = {}

    def describe(x: Any) -> Any:
        if not isinstance(x, torch.Tensor):
            return hint(x) if isinstance(x, torch.SymInt) else type(x).__name__
        storage = storages.setdefault(storage_of(x), len(storages))
        layout = (x.shape, x.stride(), x.storage_offset()) if is_strided(x) else None
        history = x.requires_grad, x.is_leaf, x.is_inference(), describe(internals.base_of(x))
        return type(x).__name__, storage, layout, history

    return [*map(describe, examples)]
