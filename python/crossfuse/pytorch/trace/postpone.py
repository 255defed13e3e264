"""Putting off a backward's matmul that would set its peak of memory.

The gradient of a language model's last weights is large, and comes when every activation is still
alive. The core cannot move it, since it knows nothing of what a call does.
"""

from __future__ import annotations

import collections
import itertools
from typing import Any

import torch
from torch.fx import Graph, Node

from crossfuse.pytorch.operators import LIBRARY, packet_of
from crossfuse.pytorch.tensors import hint
from crossfuse.pytorch.torch_internals import OpOverload, schema_of

_MAX_MOVES = 8


def postpone_peaks(graph: Graph) -> None:
    if any(_operator(node) and schema_of(node.target).is_mutable for node in graph.nodes):
        return
    for _ in range(_MAX_MOVES):
        if not _postpone_peak(graph):
            break


def _operator(node: Node) -> bool:
    return isinstance(node.target, OpOverload)


def _is_view(node: Node) -> bool:
    return _operator(node) and bool(node.target.is_view)


def _owner(node: Node) -> Node:
    return _owner(node.args[0]) if _is_view(node) else node


def _bytes(node: Node) -> int:
    """What the graph frees after the last use of this node and of its views."""
    meta: Any = node.meta.get("val")
    held = node.name.startswith(("primals", "tangents"))
    if held or _is_view(node) or not isinstance(meta, torch.Tensor):
        return 0
    count = meta.numel()
    return int(hint(count) or 0) * int(meta.element_size())


def _postpone_peak(graph: Graph) -> bool:
    """Memory is judged only during the libraries' calls: what lies between them will be fused."""
    place = {node: i for i, node in enumerate(graph.nodes)}
    last_use = dict(place)
    for node in place:
        for operand in node.all_input_nodes:
            last_use[_owner(operand)] = place[node]
    changes = [0] * (len(place) + 1)
    for node in place:
        changes[place[node]] += _bytes(node)
        changes[last_use[node] + 1] -= _bytes(node)
    live = dict(zip(place, itertools.accumulate(changes), strict=False))
    calls = [node for node in place if packet_of(node.target) in LIBRARY]
    if not calls:
        return False
    peak = max(calls, key=live.__getitem__)

    # Of the results that only lie in memory at the peak, the largest is put off.
    views = collections.defaultdict(list)
    first_use = dict.fromkeys(place, len(place))
    for node in reversed(place):
        views[_owner(node)].append(node)
        if not _is_view(node):
            first_use.update(dict.fromkeys(map(_owner, node.all_input_nodes), place[node]))
    idle = [call for call in calls if place[call] <= place[peak] < first_use[call]]
    early = max(idle, key=_bytes, default=None)
    if early is None:
        return False

    operands = set(map(_owner, early.all_input_nodes))
    best, lowest, passed = None, live[peak], 0
    for call in calls[calls.index(early) + 1 :]:
        if place[call] > first_use[early]:
            break
        held = live[call] + sum(_bytes(x) for x in operands if last_use[x] < place[call])
        height = max(passed, held - _bytes(call))
        if place[call] > place[peak] and height < lowest:
            best, lowest = call, height
        passed = max(passed, held - _bytes(early))
    if best is None:
        return False
    for node in reversed(views[early]):
        if place[node] < place[best]:
            best.prepend(node)
    return True
