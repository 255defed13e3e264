"""Makes one call in eager, and tries each of its graphs compiled on the way."""

from __future__ import annotations

import copy
import functools
import itertools
import logging
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import GraphModule, Node

from crossfuse import _native
from crossfuse.errors import MismatchError
from crossfuse.pytorch import backend, compiler
from crossfuse.pytorch.graphs import arguments_of
from crossfuse.pytorch.inspection import torch_internals as dynamo
from crossfuse.pytorch.inspection.accuracy import GRADIENT, judge
from crossfuse.pytorch.inspection.comparison import Comparison, Divergence, Result
from crossfuse.pytorch.inspection.places import Modules, place_of
from crossfuse.pytorch.inspection.stretches import Stretches, narrow
from crossfuse.pytorch.options import Options
from crossfuse.pytorch.run.target import target_of
from crossfuse.pytorch.torch_internals import example_value, tree_leaves
from crossfuse.pytorch.trace import dynamo_splits
from crossfuse.pytorch.translate.labels import origin

log = logging.getLogger("crossfuse")
Folder = str | os.PathLike[str] | None


def try_graphs(
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    options: Mapping[str, Any] | None,
    folder: Folder,
) -> Comparison:
    # Each run is on fresh copies, which a recording could not use.
    settings = replace(Options.parse(options), cuda_graphs=False, check=False)
    comparison, modules = Comparison(), Modules(fn, try_graphs)

    def compile_graph(module: GraphModule, examples: Sequence[Any]) -> Any:
        eager = GraphModule(module, copy.deepcopy(module.graph))  # The backend changes its own.
        dynamo_splits.rejoin(eager.graph)
        eager.recompile()
        names = {x.name: dynamo.name_of_argument(x) for x in arguments_of(module.graph)}
        compiled = backend.crossfuse(module, examples, options=vars(settings))

        def call(*arguments: Any) -> Any:
            if all(result.agrees for result in comparison.results):
                trial = _Trial(eager, arguments, names, settings, modules, folder)
                trial.add_to(comparison, compiled)
            return eager.forward(*arguments)

        return call

    with dynamo.compiled_apart(fn, compile_graph) as compiled:
        compiled(*args, **kwargs)
    return comparison


@dataclass
class _Trial:
    """Of one call of one graph. It leaves the arguments and the random generators as they were."""

    module: GraphModule
    arguments: Sequence[Any]
    names: dict[str, str]  # What the user calls each argument's node.
    options: Options
    modules: Modules
    folder: Folder

    def __post_init__(self) -> None:
        self._stretches = Stretches(self.module, self.arguments)
        values = tree_leaves([*map(example_value, self.module.graph.nodes)])
        homes = {x.device for x in values if isinstance(x, torch.Tensor)}
        self._gpus = [x for x in homes if x.type not in ("cpu", "meta")]
        self._is_dynamic = any(isinstance(x, torch.SymInt) for x in values)

    def add_to(self, comparison: Comparison, compiled: Callable[..., Any]) -> None:
        comparison.graphs += 1
        ops = self._stretches.ops
        with torch.random.fork_rng(
            self._gpus, device_type=[*(x.type for x in self._gpus), "cpu"][0]
        ):
            draws = self._stretches.find_draws(self._random_state)
            comparison.random_ops += [origin(ops[i]).op for i in draws]
            ends = itertools.pairwise([-1, *draws, len(ops)])
            for stretch in filter(None, (range(after + 1, before) for after, before in ends)):
                if draws:
                    results = self._judge(stretch)
                else:
                    given = zip(arguments_of(self.module.graph), self.arguments, strict=True)
                    results = judge(self.module.forward, compiled, self._named(dict(given)))
                comparison.results += results
                if wrong := [result.name for result in results if not result.agrees]:
                    gradients = all(name.startswith(GRADIENT) for name in wrong)
                    with _native.Progress("looking for the first op that diverges"):
                        comparison.divergence = self._find(stretch, gradients)
                    return

    def _random_state(self) -> bytes:
        states = [torch.get_device_module(x).get_rng_state(x) for x in self._gpus]
        return bytes(torch.cat([torch.get_rng_state(), *states]).tolist())

    def _named(self, values: dict[Node, Any]) -> dict[str, Any]:
        return {self.names.get(node.name, node.name): x for node, x in values.items()}

    def _judge(self, stretch: range, gradients: bool = True, **changes: Any) -> list[Result]:
        part, values = self._stretches.cut(stretch)
        options = vars(replace(self.options, strict=False, **changes))
        compile_graph = functools.partial(backend.crossfuse, options=options)
        with dynamo.compiled_apart(part.forward, compile_graph, self._is_dynamic) as compiled:
            return judge(part.forward, compiled, self._named(values), gradients)

    def _find(self, whole: range, gradients: bool) -> Divergence | None:
        @functools.cache
        def wrong(stretch: range) -> list[Result]:
            try:
                return [result for result in self._judge(stretch, gradients) if not result.agrees]
            except Exception as error:  # It may begin inside a transform such as vmap.
                log.debug("a stretch of ops cannot run apart: %s", error)
                return []

        stretch = narrow(whole, lambda stretch: bool(wrong(stretch)))
        if not wrong(stretch):
            return None
        origins = [origin(self._stretches.ops[i]) for i in stretch]
        case, is_wrong_kernel = None, False
        cases: list[str] = []
        token = compiler.case_collector.set(cases.append)
        try:
            folder = True if self.folder is None else self.folder
            self._judge(stretch, gradients, check=folder, numerics="eager")
        except MismatchError as error:
            case, is_wrong_kernel = error.case, True
        else:
            self._judge(stretch, gradients)
            if cases:
                case = compiler.write_case(cases[-1 if gradients else 0], self.folder)
        finally:
            compiler.case_collector.reset(token)
        return Divergence(
            origins[-1].op,
            place_of(origins[-1], self.modules.running()),
            [x.op for x in origins],
            wrong(stretch)[0],
            case,
            str(
                target_of([*self._gpus, torch.device("cpu")][0], self.options.device).device
                or "cpu:0"
            ),
            is_wrong_kernel,
        )
