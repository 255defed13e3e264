"""Ties a graph's nodes to the user's op, module and line, which errors and reports then name."""

from __future__ import annotations

import bisect
import operator
import os
import re
import sys
from typing import NamedTuple

import torch
from torch.fx import Node

from crossfuse._native import Graph
from crossfuse.pytorch.operators import name_of, packet_of
from crossfuse.pytorch.torch_internals import module_of, original_op

_FRAME = re.compile(r'^\s*File "(.*)", line (\d+), in .*(?:\n {4}(.*))?', re.MULTILINE)
_ATTENTION = re.compile(r"scaled_dot_product_\w*attention(_for_cpu)?")
PYTORCH = os.path.dirname(torch.__file__) + os.sep


class Origin(NamedTuple):
    op: str = ""  # As the user called it. Empty if it only makes a view.
    module: str = ""  # Such as "self.layers.0.mlp", where `self` is that of the compiled frame.
    module_type: str = ""
    location: str = ""
    code: str = ""


class Origins:
    """Where each node of one graph came from."""

    def __init__(self) -> None:
        self._starts: list[tuple[int, Origin]] = []  # Each with the first node that it covers.

    def attach(self, graph: Graph, node: Node) -> None:
        self._starts.append((graph.node_count(), origin(node)))
        attach(graph, node)

    def of(self, position: int) -> Origin:
        after = bisect.bisect_right(self._starts, position, key=operator.itemgetter(0))
        return self._starts[after - 1][1] if after else Origin()

    def ops(self) -> list[tuple[int, str]]:
        """The extension names kernels after these."""
        return [(start, x.op) for start, x in self._starts]


def attach(graph: Graph, node: Node, message: str = "") -> None:
    """What is added to `graph` from now on comes of `node`.

    A `message` replaces "index V is out of range for size N" in the errors of those nodes.
    """
    op = original_op(node) or node.target  # As the user called it, before any decomposition.
    graph.set_label(name_of(packet_of(op) or op), _source(node)[0], message)


def origin(node: Node) -> Origin:
    op = original_op(node) or node.target
    name = getattr(packet_of(op) or op, "__name__", str(op)).strip("_")
    name = _ATTENTION.sub("attention", name.removeprefix("native_"))
    if not node.op.startswith("call") or getattr(op, "is_view", False) or name == "unsafe_view":
        name = ""
    return Origin(*(sys.intern(printable(x)) for x in (name, *module_of(node), *_source(node))))


def printable(text: str) -> str:
    """A file's name need not be valid UTF-8."""
    return text.encode(errors="replace").decode()


def place(path: str, line: int | str) -> str:
    return f"{os.fsencode(os.path.basename(path)).decode(errors='replace')}:{line}"


def _source(node: Node) -> tuple[str, str]:
    """The place and the code of the innermost frame outside PyTorch."""
    for path, line, code in reversed(_FRAME.findall(node.stack_trace or "")):
        if not path.startswith(PYTORCH):
            return place(path, line), code.strip()
    return "", ""
