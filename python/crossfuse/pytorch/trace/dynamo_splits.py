"""Putting back together the ops that Dynamo splits before any backend sees them.

The pieces round where eager's kernel does not, and in float16 they overflow: in Adam's second
moment, g * g is infinite where 0.001 * g * g is not.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node

from crossfuse.pytorch.operators import FMA
from crossfuse.pytorch.tensors import widen
from crossfuse.pytorch.torch_internals import example_value, foreach_addcmul_, foreach_sub


def rejoin(graph: Graph) -> None:
    for node in list(graph.nodes):
        if node.op == "call_method" and node.target == "copy_":
            _rejoin_update(node)
        elif node.target is torch.add:
            _rejoin_addcdiv(node)
        elif node.target is foreach_addcmul_:
            _rejoin_lerp(node)


def _piece(x: Any, *targets: Any) -> bool:
    return isinstance(x, Node) and x.target in targets and len(x.users) == 1 and not x.kwargs


def _replace(pieces: Sequence[Node], function: Callable[..., Any], *args: Any) -> None:
    """The last piece has the result."""
    graph, last = pieces[-1].graph, pieces[-1]
    with graph.inserting_after(last):
        whole = graph.call_function(function, args)
    whole.meta = last.meta
    last.replace_all_uses_with(whole)
    for piece in reversed(pieces):
        graph.erase_node(piece)


def _rejoin_update(copy: Node) -> None:
    """x.copy_(fma(term, value, x)) was addcmul_, addcdiv_, or add_ with a tensor for alpha."""
    if len(copy.args) != 2:
        return
    x, fma = copy.args
    if not _piece(fma, FMA) or fma.args[2] is not x:
        return
    term, value, _ = fma.args
    if _piece(term, torch.mul, torch.div) and "add_(" not in _source(fma):
        update = _addcmul_ if term.target is torch.mul else _addcdiv_
        _replace([term, fma, copy], update, x, *term.args, value)
    elif not example_value(x).is_floating_point():
        _replace([fma, copy], _add_integers_, x, term, value)


def _source(node: Node) -> str:
    """The user's line, which tells Dynamo's pieces from the same ops written out."""
    return str(node.stack_trace or "").rpartition('File "')[2]


def _rejoin_addcdiv(add: Node) -> None:
    """add(x, mul(div(a, b), value)) was addcdiv, if the line says so."""
    if len(add.args) != 2 or add.kwargs:
        return
    x, scaled = add.args
    if not _piece(scaled, torch.mul) or len(scaled.args) != 2:
        return
    quotient, value = scaled.args
    if _piece(quotient, torch.div) and "addcdiv" in _source(add):
        _replace([quotient, scaled, add], _addcdiv, x, *quotient.args, value)


def _rejoin_lerp(addcmul: Node) -> None:
    """_foreach_lerp_ with a tensor for its weight became a subtraction, a choice and an addcmul."""
    if len(addcmul.args) != 3 or not addcmul.args[0]:
        return
    base, difference = addcmul.args[0][0], addcmul.args[2][0]
    if base.target is not torch.where or difference.target is not operator.getitem:
        return
    subtraction, high = difference.args[0], base.args[0]
    if subtraction.target is not foreach_sub or high.target is not operator.ge:
        return
    pieces = [subtraction]
    while pieces[-1] is not addcmul:
        pieces.append(pieces[-1].next)
    ends, starts = subtraction.args
    pieces += [node for each in addcmul.args[0] for node in each.users if node is not addcmul]
    if all(piece.stack_trace == addcmul.stack_trace for piece in pieces) and all(
        user in pieces for piece in pieces for user in piece.users
    ):
        _replace(pieces, _foreach_lerp_, starts, ends, high.args[0].args[0])


# Eager would read a tensor's value on the host. Here it stays a tensor, and so stays in the graph.


def _addcmul_(x: torch.Tensor, a: torch.Tensor, b: torch.Tensor, value: Any) -> torch.Tensor:
    if isinstance(value, torch.Tensor):
        return x.addcmul_(widen(a) * value, b)
    return x.addcmul_(a, b, value=value)


def _addcdiv_(x: torch.Tensor, a: torch.Tensor, b: torch.Tensor, value: Any) -> torch.Tensor:
    if isinstance(value, torch.Tensor):
        return x.addcdiv_(widen(a) * value, b)
    return x.addcdiv_(a, b, value=value)


def _addcdiv(x: torch.Tensor, a: torch.Tensor, b: torch.Tensor, value: Any) -> torch.Tensor:
    if isinstance(value, torch.Tensor):
        dtype = torch.promote_types(torch.result_type(x, a), torch.result_type(x, b))
        return torch.addcdiv(x, widen(a) * value, b).to(dtype)
    return torch.addcdiv(x, a, b, value=value)


def _add_integers_(x: torch.Tensor, term: torch.Tensor, alpha: torch.Tensor) -> torch.Tensor:
    return x.add_(term * alpha)


def _foreach_lerp_(starts: list[torch.Tensor], ends: list[torch.Tensor], weight: Any) -> None:
    for start, end in zip(starts, ends, strict=True):
        wide = widen(start)
        start.copy_(wide.lerp(end.to(wide.dtype), weight.to(wide.dtype)))
