"""Making sure that what a forward saves is what its backward needs.

The partitioner takes every value for one that stays as it is and can be computed again. An input
that the forward updates is not the first, and a random draw is not the second.
"""

from __future__ import annotations

import operator

import torch
from torch.fx import Graph, Node

from crossfuse.pytorch.graphs import Untranslatable, arguments_of, calls_of
from crossfuse.pytorch.operators import is_draw
from crossfuse.pytorch.tensors import is_dense, storage_of
from crossfuse.pytorch.torch_internals import formula, insert_saved, is_in_backward

aten = torch.ops.aten


def _is_view(node: Node) -> bool:
    producer = node.args[0] if node.target is operator.getitem else node
    is_view = getattr(producer.target, "is_view", False)
    return is_view and producer.target is not aten.detach.default


class Saved:
    """The values that pass between two graphs. The forward's first `count` results are not such."""

    def __init__(self, forward: Graph, backward: Graph, count: int) -> None:
        self._forward, self._backward, self._count = forward, backward, count
        self._output = forward.output_node()

    def add(self, node: Node) -> Node:
        """Saves one more of the forward's tensors, and returns the backward's argument for it."""
        insert_saved(self._forward, self._count, node)
        # The backward takes its numbers first, and then the tensors.
        numbers = torch.SymInt | torch.SymFloat | torch.SymBool
        first = next(x for x in self._backward.nodes if not isinstance(x.meta.get("val"), numbers))
        with self._backward.inserting_before(first):
            argument = self._backward.placeholder(f"saved_{node.name}")
        argument.meta["val"] = node.meta["val"]
        return argument

    def add_draws(self) -> None:
        """Saves the forward's random numbers that the backward would draw afresh."""
        drawn = {x.name: x for x in self._forward.nodes if is_draw(x) and not is_in_backward(x)}
        repeated = [x for x in self._backward.nodes if x.name in drawn and is_draw(x)]
        for node in reversed(repeated):
            original = drawn[node.name]
            if isinstance(node.meta["val"], torch.Tensor):
                if node.users:
                    node.replace_all_uses_with(self.add(original))
            else:
                for part in list(node.users):
                    if isinstance(part.meta.get("val"), torch.Tensor):
                        self._add_part(original, part)
            if not node.users:
                self._backward.erase_node(node)

    def _add_part(self, whole: Node, part: Node) -> None:
        with self._forward.inserting_after(whole):
            item = self._forward.node_copy(part, lambda _: whole)
        part.replace_all_uses_with(self.add(item))
        self._backward.erase_node(part)

    def copy_unprotected(self, updated: list[Node]) -> None:
        """Saves a copy of each tensor that could change without autograd's noticing.

        Those are the `updated` inputs, and the memory of a result that is a view of nothing else
        that is returned: AOTAutograd gives such a result a version counter of its own.
        """
        results = [x for x in self._output.args[0][: self._count] if isinstance(x, Node)]
        inputs = arguments_of(self._forward)
        bases = [*inputs, *(x for x in results if not _is_view(x))]
        unprotected = set(map(storage_of, results)) - set(map(storage_of, bases))
        unprotected = (unprotected | set(map(storage_of, updated))) - {None}

        saved = list(self._output.args[0])
        for i, node in enumerate(saved[self._count :], self._count):
            if storage_of(node) in unprotected:
                self._refuse_if_addressed(node)
                with self._forward.inserting_after(inputs[-1] if node in inputs else node):
                    saved[i] = self._forward.call_function(aten.clone.default, (node,))
                saved[i].meta["val"] = node.meta["val"].clone()
        self._output.args = (tuple(saved),)

    def _refuse_if_addressed(self, node: Node) -> None:
        """A copy starts its storage and has no gaps, and as_strided could tell."""
        meta, storage = node.meta["val"], storage_of(node)
        if formula(meta.storage_offset()) == 0 and is_dense(meta, range(meta.dim())):
            return
        views = calls_of(self._backward, aten.as_strided.default)
        if any(storage_of(view) == storage for view in views):
            raise Untranslatable("the backward reads, by as_strided, memory that may change")
