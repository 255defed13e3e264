"""Taking out the offset that a model adds to its int8 activations to suit PyTorch's library.

VNNI multiplies unsigned bytes by signed ones, so torchao shifts the activations and corrects the
result afterwards, which reads each weight twice. A generated kernel takes signed bytes, and the two
forms are equal even where int32 wraps:

    _int_mm((a.int() + 128).byte(), b) - b.sum(0, keepdim=True, dtype=int32) * 128
      =>   _int_mm(a, b)
"""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import GraphModule, Node

from crossfuse._products import Chooser
from crossfuse.pytorch.graphs import calls_of, traced
from crossfuse.pytorch.operators import overloads
from crossfuse.pytorch.translate import products

aten = torch.ops.aten
_OFFSET = 128
(_CAST,) = overloads("_to_copy")


def _operand(node: Any, op: Any, *rest: Any, **named: Any) -> Any:
    """The node's first argument, if it calls `op` with exactly these others. Otherwise None."""
    if not isinstance(node, Node) or node.target is not op or node.kwargs != named:
        return None
    given = node.args[1:]
    return node.args[0] if given == rest and [*map(type, given)] == [*map(type, rest)] else None


def _signed_operand(product: Node, difference: Node) -> Node | None:
    shifted, weight = product.args
    wide = _operand(_operand(shifted, _CAST, dtype=torch.uint8), aten.add.Tensor, _OFFSET)
    signed: Node | None = _operand(wide, _CAST, dtype=torch.int32)
    if signed is None or traced(signed).dtype != torch.int8:
        return None
    if difference.target is not aten.sub.Tensor or difference.kwargs:
        return None
    sums = _operand(difference.args[1], aten.mul.Tensor, _OFFSET)
    is_sum = getattr(sums, "target", None) is aten.sum.dim_IntList
    if is_sum and sums.args == (weight, [0], True) and sums.kwargs == {"dtype": torch.int32}:
        return signed
    return None


def remove(module: GraphModule, chooser: Chooser) -> None:
    """From the products that will be generated. The core drops the ops that are left unused."""
    changed = False
    for product in calls_of(module.graph, *overloads("_int_mm")):
        if len(product.users) != 1 or not (choice := products.choose(product, chooser)):
            continue
        (difference,) = product.users
        if choice.generated and (signed := _signed_operand(product, difference)):
            product.update_arg(0, signed)
            difference.replace_all_uses_with(product)
            module.graph.erase_node(difference)
            changed = True
    if changed:
        module.recompile()
