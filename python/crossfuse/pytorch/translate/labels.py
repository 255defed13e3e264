"""Labels a graph's nodes with the user's op and line, which run-time errors then name."""

from __future__ import annotations

import os
import re

import torch
from torch.fx import Node

from crossfuse._native import Graph
from crossfuse.pytorch.operators import name_of, packet_of
from crossfuse.pytorch.torch_internals import original_op

_FRAME = re.compile(r'^\s*File "(.*)", line (\d+), in ', re.MULTILINE)
_PYTORCH = os.path.dirname(torch.__file__) + os.sep


def attach(graph: Graph, node: Node, message: str = "") -> None:
    """What is added to `graph` from now on comes of `node`.

    A `message` replaces "index V is out of range for size N" in the errors of those nodes.
    """
    op = original_op(node) or node.target  # As the user called it, before any decomposition.
    graph.set_label(name_of(packet_of(op) or op), location(node), message)


def location(node: Node) -> str:
    """The innermost frame outside PyTorch."""
    for path, line in reversed(_FRAME.findall(node.stack_trace or "")):
        if not path.startswith(_PYTORCH):
            # A file's name need not be valid UTF-8.
            name = os.fsencode(os.path.basename(path)).decode(errors="replace")
            return f"{name}:{line}"
    return ""
