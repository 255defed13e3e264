"""Running a backward graph on whatever gradients autograd brings.

The graph was traced with a plain gradient for every result. Where a result was not used, eager
skips its whole branch. Zeros in its place would not do: they become NaN where they meet an infinite
derivative, and give an input a gradient of zeros, on which an optimizer steps, in place of None.
"""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from crossfuse.pytorch import torch_internals as internals
from crossfuse.pytorch.graphs import BoxedFunction, Compiled, arguments_of, traced, traced_tensors
from crossfuse.pytorch.operators import is_collective
from crossfuse.pytorch.run import batches
from crossfuse.pytorch.run.entry import WholeGraph, has_tangent
from crossfuse.pytorch.tensors import dim_order, overlaps_itself
from crossfuse.pytorch.torch_internals import formula, forward_ad_level, has_storage, is_tangent

aten = torch.ops.aten


@dataclass(frozen=True)
class _Variant:
    """The backward without some of its gradients."""

    compiled: Compiled
    dropped: list[int]  # The arguments that it does not take, from the last.
    zeros: list[torch.Tensor]  # After the others it takes zeros in the form of each of these.

    def select(self, given: list[Any]) -> list[Any]:
        for i in self.dropped:
            del given[i]
        return given


@dataclass(frozen=True)
class Backward(Compiled):
    """`usual` is for plain gradients of every result, and does not take those in `unused`."""

    usual: BoxedFunction
    unused: list[Node]


def for_any_gradients(
    module: GraphModule, build: Callable[[GraphModule], Compiled], strict: bool
) -> Backward:
    """`build` compiles a graph, and is called once for each set of results that gets gradients."""
    arguments = arguments_of(module.graph)
    tangents = [i for i, x in enumerate(arguments) if is_tangent(x)]
    used = [i for i in tangents if arguments[i].users]
    symbols = {
        formula(meta): i
        for i, node in enumerate(arguments)
        if isinstance(meta := traced(node), torch.SymInt) and formula(meta).is_Symbol
    }

    def make_variant(present: list[int]) -> _Variant:
        dropped = [i for i in reversed(tangents) if i not in present]
        graph, zeros = _without(module.graph, {arguments[i] for i in dropped}, set(symbols))
        return _Variant(build(GraphModule(module, graph)), dropped, zeros)

    def zeros_like(meta: torch.Tensor, given: list[Any]) -> torch.Tensor:
        def value(size: int | torch.SymInt) -> int:
            if isinstance(size, int):
                return size
            return int(formula(size).xreplace({s: given[i] for s, i in symbols.items()}))

        layout = [[*map(value, sizes)] for sizes in (meta.shape, meta.stride())]
        return torch.empty_strided(*layout, dtype=meta.dtype, device=meta.device).zero_()

    usual = make_variant(used)
    variants = {tuple(used): usual}

    def run(given: list[Any]) -> Any:
        for i in used:
            if type(given[i]) is not torch.Tensor or not _is_plain(given[i]):
                return run_unusual(given)
        return usual.compiled.function(usual.select(given))

    def run_unusual(given: list[Any]) -> Any:
        present = [i for i in used if given[i] is not None]
        plain = all(_is_plain(given[i]) for i in present)
        if not plain and (batch := batches.find([given[i] for i in present])):
            return batch.map(run, given)
        if (variant := variants.get(tuple(present))) is None:
            variant = variants[tuple(present)] = make_variant(present)
        given += [zeros_like(meta, given) for meta in variant.zeros]
        if plain:
            return variant.compiled.function(variant.select(given))
        whole = WholeGraph(variant.compiled.module, strict)
        return whole.run("a gradient is no plain tensor", variant.select(given))

    unused = [arguments[i] for i in usual.dropped]
    return Backward(module, run, usual.compiled.fallbacks, usual.compiled.function, unused)


def separate_gradients(module: GraphModule) -> Any:
    """While Dynamo's graph is traced, keeps the elements of each gradient apart.

    AOTAutograd gives a gradient its result's strides, even where those overlap, as after `unfold`.
    """
    results = map(internals.example_value, module.graph.output_node().all_input_nodes)
    overlapping = any(isinstance(x, torch.Tensor) and overlaps_itself(x) for x in results)
    return internals.dense_tangents() if overlapping else contextlib.nullcontext()


def admitting_any_gradients(
    wrapped: Callable[..., Any], find_tangents: Callable[[], dict[int, torch.Tensor]]
) -> Callable[..., Any]:
    """Makes AOTAutograd's wrappers pass on a missing or a batched gradient.

    The last result of `wrapped` is the anchor, which leads to their node.
    """

    def admit(gradients: tuple[Any, ...]) -> Any:
        # Compiled autograd traces the backward graph itself.
        return None if internals.in_compiled_autograd() else prepare(gradients)

    # Dynamo is on if a compiled function has called `backward()`.
    internals.skip_code(admit.__code__)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def prepare(gradients: tuple[Any, ...]) -> Any:
        internals.current_autograd_node().set_materialize_grads(False)
        if all(x is None or (has_storage(x) and not x.requires_grad) for x in gradients):
            return None
        # The wrappers would copy each into a plain leaf, which cannot hold a batch or a history.
        tangents = find_tangents()
        return tuple(
            x if x is None or i not in tangents else _laid_out_as(x, tangents[i])
            for i, x in enumerate(gradients)
        )

    def call(*arguments: Any) -> Any:
        results = wrapped(*arguments)
        if (node := results[-1].grad_fn) is not None:
            node.register_prehook(admit)
        return results

    return call


def _laid_out_as(x: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """A copy with the traced strides, of a gradient that may be batched."""
    if all(isinstance(n, int) for n in (*like.shape, *like.stride())):
        return x.new_empty_strided(like.shape, like.stride()).copy_(x)
    order = dim_order(like)
    return x.permute(order).contiguous().permute([order.index(d) for d in range(len(order))])


def _is_plain(x: Any) -> bool:
    if not isinstance(x, torch.Tensor):
        return True
    return has_storage(x) and not (forward_ad_level() >= 0 and has_tangent(x))


def _without(
    graph: Graph, absent: set[Node], symbols: set[Any]
) -> tuple[Graph, list[torch.Tensor]]:
    """The graph less those arguments and the branches that only they feed.

    Where such a branch is joined to the rest by anything but a sum, as by `cat`, the new graph has
    a further argument for its zeros.
    """
    skipped = _skipped(graph, absent, symbols)
    result, copies = Graph(), dict[Node, Node]()
    zeros: list[torch.Tensor] = []
    for node in arguments_of(graph):
        if node not in absent:
            copies[node] = result.node_copy(node)
    start = result.output(None)  # Marks the end of the arguments.

    def operand(node: Node) -> Node:
        if node not in copies:
            with result.inserting_before(start):
                copies[node] = result.placeholder(f"zeros_{node.name}")
            copies[node].meta["val"] = node.meta["val"]
            internals.mark_not_static(copies[node])
            zeros.append(node.meta["val"])
        return copies[node]

    for node in graph.nodes:
        if node in skipped or node in copies:
            continue
        if node.op == "output":
            gradients = [None if x in skipped else copies.get(x, x) for x in node.args[0]]
            result.output(tuple(gradients)).meta = node.meta
        elif node.target is aten.add.Tensor and (term := _only_term(node, skipped)):
            copies[node] = result.call_function(aten.clone.default, (copies[term],))
            copies[node].meta = node.meta
        else:
            copies[node] = result.node_copy(node, operand)
    result.erase_node(start)
    result.eliminate_dead_code()
    return result, zeros


def _layout(meta: torch.Tensor) -> list[Any]:
    return [meta.dtype, *map(formula, meta.shape), *map(formula, meta.stride())]


def _only_term(total: Node, skipped: set[Node]) -> Node | None:
    """What a sum of two gradients comes to, if one of them is skipped."""
    terms = [x for x in total.args if x not in skipped]
    if total.kwargs or len(terms) != 1 or not isinstance(term := terms[0], Node):
        return None
    meta = traced(term)
    same = isinstance(meta, torch.Tensor) and _layout(meta) == _layout(total.meta["val"])
    return term if same else None


def _skipped(graph: Graph, absent: set[Node], symbols: set[Any]) -> set[Node]:
    """The nodes that eager would not run without these gradients."""
    if not any(node.users for node in absent) or any(map(_has_effect, graph.nodes)):
        return absent
    live = set(filter(is_tangent, arguments_of(graph))) - absent
    for node in graph.nodes:
        if node.op == "call_function" and traced_tensors(node) and live & set(node.all_input_nodes):
            live.add(node)
    # An autograd node that has any gradient is run whole, on zeros for the others.
    running = set(map(internals.autograd_node_id, live)) - {None}

    skipped = set(absent)
    for node in graph.nodes:
        if node.op != "call_function" or node in live or not skipped & set(node.all_input_nodes):
            continue
        is_part = node.target is operator.getitem
        runs = internals.autograd_node_id(node) in running
        if is_part or (not runs and traced_tensors(node) and _can_be_zeros(node, symbols)):
            skipped.add(node)
    return skipped


def _has_effect(node: Node) -> bool:
    """Such as a collective, which every rank must run."""
    if node.op != "call_function":
        return False
    is_impure = traced_tensors(node) and node.is_impure(impure_random=False)
    return bool(is_impure or is_collective(node.target))


def _can_be_zeros(node: Node, symbols: set[Any]) -> bool:
    return all(
        x.layout == torch.strided
        and all(formula(n).free_symbols <= symbols for n in (*x.shape, *x.stride()))
        for x in traced_tensors(node)
    )
