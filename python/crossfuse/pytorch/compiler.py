"""Compiles one graph of ATen ops into a function."""

from __future__ import annotations

import contextvars
import dataclasses
import functools
import logging
import os
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.fx import GraphModule

from crossfuse._products import Preference
from crossfuse._profile import Fallback
from crossfuse.errors import MismatchError
from crossfuse.pytorch import contests, control_flow
from crossfuse.pytorch.freezing import copies
from crossfuse.pytorch.graphs import BoxedFunction, Compiled, Untranslatable, arguments_of
from crossfuse.pytorch.options import Options
from crossfuse.pytorch.run.entry import WHOLE_GRAPH, WholeGraph, refusal
from crossfuse.pytorch.run.target import Target, find_target
from crossfuse.pytorch.tensors import to_carrier
from crossfuse.pytorch.translate import byte_offsets, counts, subgraphs
from crossfuse.pytorch.translate.walk import translate

log = logging.getLogger("crossfuse")
# A graph that is compiled while this is set gives it its first run as a case, with all its inputs.
case_collector = contextvars.ContextVar[Callable[[str], None] | None]("cases", default=None)


def compile_aten(
    module: GraphModule, options: Options, donated: Sequence[int] = (), *, inference: bool = False
) -> Compiled:
    """The module's nodes must carry their traced values.

    Results may be written over the arguments at the places `donated`, if nothing else holds them.
    For `inference` on the CPU, the memory of temporaries is kept from one run to the next.
    With `freezing` too, so are the copies of frozen tensors on a device to which it is offloaded.
    """
    own, fallbacks = module, []
    if any(control_flow.flow_of(module, node) for node in module.graph.nodes):
        own = subgraphs.copy(module)
        compile_body = functools.partial(compile_aten, options=options, inference=inference)
        fallbacks = control_flow.compile_bodies(own, compile_body)
    parts = []
    if counts.has_any(own.graph):
        counted = subgraphs.copy(own)
        counts.expose(counted.graph)
        parts = subgraphs.split(counted)
    if parts:
        each = [_compile_whole(part.module, options, (), inference) for part in parts]
        function = subgraphs.chain(counted, parts, [x.function for x in each])
    else:
        each = [_compile_whole(own, options, donated, inference)]
        function = each[0].function
    compiled = Compiled(module, function, fallbacks + [x for part in each for x in part.fallbacks])
    if options.strict and compiled.fallbacks:
        raise refusal(compiled.fallbacks)
    return compiled


def _compile_whole(
    module: GraphModule, options: Options, donated: Sequence[int], inference: bool
) -> Compiled:
    whole = WholeGraph(module, options.strict)
    try:
        target = find_target(module, options.device)
        products = target.products(options.products)
        byte_offsets.remove(module, products)
        if options.autotune and options.products == "auto" and not target.offload:
            products = contests.decide(module, target, products, functools.partial(_rival, options))
        translated = translate(module, target.torch_device, target.rounding, donated, products)
    except Untranslatable as problem:
        function = functools.partial(whole.run_boxed, str(problem))
        return Compiled(module, function, [Fallback(WHOLE_GRAPH, str(problem))])
    on_case = case_collector.get()
    if on_case is None and log.isEnabledFor(logging.DEBUG):
        on_case = functools.partial(log.debug, "imported a graph:\n%s")
        if options.check or target.device is None:  # The runner would record nothing.
            on_case(str(translated.graph))
    stays = inference and options.freezing and target.offload
    count = len(arguments_of(module.graph))
    runner = target.runner(
        translated.graph,
        translated.wiring,
        translated.outputs,
        fast=options.numerics == "fast",
        deterministic=torch.are_deterministic_algorithms_enabled(),
        tf32=target.allows_tf32() and not options.check,
        autotune=options.autotune,
        replay=options.replay,
        on_mismatch=functools.partial(_report, options, target) if options.check else None,
        donated=donated,
        decline=lambda reason, arguments: whole.run(reason, arguments[:count]),
        products=translated.products,
        keeps_arenas=inference and target.uses_heap,
        kept_copy=copies.finder(target.device.id) if stays and target.device else None,
        origins=translated.origins,
        on_case=on_case,
        whole=case_collector.get() is not None,
    )
    return Compiled(module, _with_carriers(runner, translated.carriers), translated.fallbacks)


def _with_carriers(function: BoxedFunction, places: list[int | None]) -> BoxedFunction:
    def run(arguments: list[Any]) -> Any:
        arguments += [None if i is None else to_carrier(arguments[i]) for i in places]
        return function(arguments)

    return run if places else function


def _rival(options: Options, module: GraphModule, products: Preference) -> BoxedFunction:
    settings = dataclasses.replace(options, products=products, strict=False, check=False)
    return compile_aten(module, settings).function


def write_case(text: str, folder: str | os.PathLike[str] | None) -> Path:
    """To a new file in that folder, or else in the temporary one."""
    if folder is not None:
        (folder := Path(folder).absolute()).mkdir(parents=True, exist_ok=True)
    handle, path = tempfile.mkstemp(".xf", "mismatch_", folder)
    with open(handle, "w") as file:
        file.write(text)
    return Path(path)


def _report(options: Options, target: Target, message: str, case: str) -> None:
    path = write_case(case, None if isinstance(options.check, bool) else options.check)
    raise MismatchError(
        f"{target.device} differs from the reference: {message}\n"
        f"To repeat it: crossfuse run {path} --device {target.device}",
        path,
    )
