"""The products between which a library would have attention's scores stored.

Scores are the result of a shallow product that reaches another product through elementwise ops,
views and reductions. The compiler runs such a chain as one kernel, if it is given all of it.
"""

from __future__ import annotations

import operator

import torch
from torch.fx import Node

from crossfuse.pytorch import torch_internals as internals
from crossfuse.pytorch.graphs import traced, traced_tensors
from crossfuse.pytorch.operators import overloads
from crossfuse.pytorch.softmax_contract import SOFTMAX_CONTRACT
from crossfuse.pytorch.tensors import hint
from crossfuse.pytorch.translate.ops import TRANSLATIONS

_BATCHED = overloads("bmm bmm.dtype baddbmm baddbmm.dtype")
ADDING = overloads("addmm addmm.dtype baddbmm baddbmm.dtype")
FIRST_PRODUCTS = frozenset([*_BATCHED, *ADDING, *overloads("mm mm.dtype")])
_SOFTMAXES = torch.ops.aten._softmax.default, SOFTMAX_CONTRACT
_DEEPEST = 256  # The widest heads whose scores are worth computing again.


def is_translated(node: Node) -> bool:
    return (node.args[0] if node.target is operator.getitem else node).target in TRANSLATIONS


def elements(node: Node) -> int:
    return sum(hint(x.numel()) or 0 for x in traced_tensors(node))


def chain_of(product: Node, fusible: set[Node]) -> set[Node]:
    """The product, and what is made from it and is of about its size."""
    found, pending, least = {product}, [product], elements(product) // 2
    while pending:
        users = pending.pop().users
        new = [x for x in users if x in fusible and x not in found and elements(x) > least]
        found.update(new)
        pending += new
    return found


def pays(product: Node, chain: set[Node]) -> bool:
    """Whether the product is attention's, and is or may become larger than its operands."""
    lengths = traced(product).shape[-2:]
    depth = hint(traced(product.args[product.target in ADDING]).shape[-1])
    if depth is None or depth > _DEEPEST or not elements(product):
        return False
    is_large = all((hint(n) or 0) > depth for n in lengths)
    if any(x.target in _SOFTMAXES for x in chain):
        return is_large or all(internals.formula(n).free_symbols for n in lengths)
    return is_large and product.target in _BATCHED


def find_chained(products: list[Node], fusible: set[Node]) -> set[Node]:
    """Those of the products that start or end a chain."""
    found: set[Node] = set()
    for node in products:
        if node.target in FIRST_PRODUCTS and isinstance(traced(node), torch.Tensor):
            chain = chain_of(node, fusible)
            ends = {user for x in chain for user in x.users}.intersection(products)
            if ends and pays(node, chain | ends):
                found |= ends | {node}
    return found
