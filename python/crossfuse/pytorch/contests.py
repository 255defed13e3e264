"""Under `autotune`, times each product as a generated kernel and in PyTorch's library.

A product is timed with the ops that would fuse with it, since those are much of the difference:

    norm(x) @ dequantize(w) + residual    as one kernel, against two kernels, a call and a third

The operands are made up, so nothing of the user's is read or changed. Weights take turns with
copies of themselves, so that they are as far out of the cache as in the whole graph.
"""

from __future__ import annotations

import dataclasses
import functools
import logging
import math
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from crossfuse import _native
from crossfuse._products import Chooser, Preference, Verdict
from crossfuse.errors import Error
from crossfuse.pytorch import torch_internals as internals
from crossfuse.pytorch.graphs import BoxedFunction, arguments_of, traced, traced_tensors
from crossfuse.pytorch.operators import PRODUCTS, is_draw, packet_of
from crossfuse.pytorch.run.target import Target
from crossfuse.pytorch.tensors import hint, obstacle
from crossfuse.pytorch.trace import flex_attention
from crossfuse.pytorch.translate import chains, products, subgraphs

log = logging.getLogger("crossfuse")

Compiler = Callable[[GraphModule, Preference], BoxedFunction]
_WAYS: tuple[Preference, Preference] = "library", "generated"
_MOST_NEIGHBOURS = 40
_PATTERN = 4099  # The elements after which made-up operands repeat.


def decide(module: GraphModule, target: Target, chooser: Chooser, build: Compiler) -> Chooser:
    """The same chooser, with a verdict for each product that could be timed."""
    if target.device is None or torch.are_deterministic_algorithms_enabled():
        return chooser
    nodes = [*module.graph.nodes]
    by_rule = products.choose_all(nodes, chooser)
    fusible = {x for x in nodes if x not in by_rule and _is_fusible(x)}
    # Attention's products go the same way, and the backward was planned for that way.
    chained = chains.find_chained([*by_rule], fusible)
    willing = dataclasses.replace(chooser, verdict=(True, ""))
    arguments = arguments_of(module.graph)
    verdicts = {}
    for node, product in by_rule.items():
        is_free = packet_of(node.target) in PRODUCTS and node not in chained
        if not is_free or flex_attention.is_part(node):
            continue
        if (choice := products.choose(node, willing)) and choice.generated:
            contest = _Contest(module, _neighbourhood(node, fusible), target, target.device)
            if verdict := contest.verdict(product.generated, _bytes(arguments), build):
                verdicts[node] = verdict
    return dataclasses.replace(chooser, verdicts=verdicts)


def _is_fusible(node: Node) -> bool:
    return node.op == "call_function" and chains.is_translated(node) and not is_draw(node)


def _neighbourhood(product: Node, fusible: set[Node]) -> list[Node]:
    """The product, what only it needs, and what only it feeds, up to the first fork."""
    group, last = {product}, product
    while len(last.users) == 1 and (last := next(iter(last.users))) in fusible:
        if len(group) < _MOST_NEIGHBOURS // 2:
            group.add(last)
    before, pending = {product}, [product]
    while pending and len(before) < _MOST_NEIGHBOURS // 2:
        sources = pending.pop(0).all_input_nodes
        new = [x for x in sources if x in fusible and x not in before and before >= x.users.keys()]
        before.update(new)
        pending += new
    return sorted(group | before)


def _bytes(nodes: list[Node]) -> int:
    return sum((hint(x.numel()) or 0) * x.element_size() for x in traced_tensors(*nodes))


def _example(meta: Any) -> Any:
    """A number, or a tensor's type, device, sizes and strides. None if it cannot be made up."""
    if isinstance(meta, int | torch.SymInt):
        return hint(meta)
    if obstacle(meta):
        return None
    sizes, strides = ([*map(hint, numbers)] for numbers in (meta.shape, meta.stride()))
    return None if None in sizes + strides else (meta.dtype, meta.device, sizes, strides)


def _make_up(example: Any) -> Any:
    if isinstance(example, int):
        return example
    dtype, device, sizes, strides = example
    span = 1 + sum(max(n - 1, 0) * step for n, step in zip(sizes, strides, strict=True))
    draws = torch.rand(_PATTERN, generator=torch.Generator().manual_seed(0), device="cpu")
    # A wide integer may be an index, and only zero is surely in range.
    values = draws + 0.5 if dtype.is_floating_point else draws * 100 * (dtype.itemsize == 1)
    pattern = values.to(dtype).to(device)
    return pattern.repeat(math.ceil(span / _PATTERN)).as_strided(sizes, strides)


class _Contest:
    def __init__(
        self, module: GraphModule, own: list[Node], target: Target, device: _native.Device
    ) -> None:
        self._module, self._own, self._target, self._device = module, own, target, device
        taken = {source for node in own for source in node.all_input_nodes}.difference(own)
        sizes = [x for x in arguments_of(module.graph) if isinstance(traced(x), torch.SymInt)]
        self._inputs = sorted(taken.union(sizes))
        self._examples = [_example(traced(x)) for x in self._inputs]
        self._weights = [x for x in self._inputs if x.op == "placeholder"]

    def verdict(self, generated: bool, run_bytes: int, build: Compiler) -> Verdict | None:
        """`generated` is the rule's choice, which a tie leaves as it is."""
        stream = (self._target.stream and self._target.stream()) or 0
        if None in self._examples:
            return None
        copies = _native.cold_copies(self._device, _bytes(self._weights), run_bytes)
        choice = _native.StoredChoice(self._device, self._question(copies))
        if (answer := choice.recall()) is None:
            if _native.is_capturing(self._device, stream):
                return None
            ways = _WAYS[::-1] if generated else _WAYS
            try:
                winner, seconds = self._race(ways, copies, stream, build)
            except (Error, RuntimeError) as problem:  # Such as a lack of memory for the copies.
                log.info("leaving a product to the rule, since timing it failed: %s", problem)
                return None
            unit = "us of the simulator's" if self._device.simulated else "us"
            times = dict(zip(ways, (f"{1e6 * x:.1f} {unit}" for x in seconds), strict=True))
            answer = f"{ways[winner]}: it took {times['generated']} when generated, and "
            choice.remember(answer := f"{answer}{times['library']} in the library")
        way, _, reason = answer.partition(": ")
        return way == "generated", reason

    def _question(self, copies: int) -> str:
        """Equal layers ask the same."""
        number = {node: i for i, node in enumerate(self._inputs + self._own)}
        ops = [
            (x.target, map_arg((x.args, x.kwargs), lambda y: f"%{number[y]}")) for x in self._own
        ]
        settings = torch.__version__, torch.get_num_threads(), self._target.products()
        flags = torch.backends.cuda.matmul.fp32_precision, torch.backends.cudnn.conv.fp32_precision
        return str((settings, flags, copies.bit_length(), self._examples, ops))

    def _race(
        self, ways: tuple[Preference, ...], copies: int, stream: int, build: Compiler
    ) -> tuple[int, list[float]]:
        results = [x for x in self._own if x.users.keys() - set(self._own)]
        parts = [subgraphs.extract(self._module, self._inputs, self._own, results) for _ in ways]
        functions = [*map(build, parts, ways)]

        def run(function: BoxedFunction, turn: int) -> None:
            function(operands[turn % copies].copy())

        with internals.running_for_real():
            first = [*map(_make_up, self._examples)]
            given = [*zip(self._inputs, self._examples, first, strict=True)]
            operands = [first] + [
                [_make_up(example) if x in self._weights else made for x, example, made in given]
                for _ in range(copies - 1)
            ]
            return _native.race(
                self._device, stream, [functools.partial(run, f) for f in functions]
            )
