"""Labels a graph's nodes with the user's op and line, which run-time errors then name."""

from __future__ import annotations

import os
import re

import torch
from torch.fx import Node

from crossfuse._native import Graph

_FRAME = re.compile(r'^\s*File "(.*)", line (\d+), in ', re.MULTILINE)
_PYTORCH = os.path.dirname(torch.__file__) + os.sep


def attach(graph: Graph, node: Node, message: str = "") -> None:
    """What is added to `graph` from now on comes of `node`.

    A `message` replaces "index V is out of range for size N" in the errors of those nodes.
    """
    graph.set_label(_op(node), _location(node), message)


def _op(node: Node) -> str:
    """The op as the user called it, before any decomposition."""
    target = node.meta.get("original_aten") or node.target
    return str(getattr(getattr(target, "overloadpacket", target), "__name__", target))


def _location(node: Node) -> str:
    """The innermost frame outside PyTorch."""
    for path, line in reversed(_FRAME.findall(node.meta.get("stack_trace") or "")):
        if not path.startswith(_PYTORCH):
            # A file's name need not be valid UTF-8.
            name = os.fsencode(os.path.basename(path)).decode(errors="replace")
            return f"{name}:{line}"
    return ""
