"""What is private to PyTorch and is used only to inspect a call."""

from __future__ import annotations

import collections
import contextlib
import inspect
import logging
import os
import re
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch
from torch._dynamo import config, convert_frame, eval_frame, pgo
from torch._dynamo.symbolic_convert import graph_break_log

from crossfuse.pytorch.torch_internals import path_of

OptimizedModule = eval_frame.OptimizedModule
# The folders of the code that runs a compiled graph's prologue and epilogue.
WRAPPERS = (os.path.join(os.path.dirname(torch.__file__), "_functorch", "_aot_autograd"),)

_BREAK = re.compile(r"in user code at (.*):(\d+)\nGraph Break Reason: ((?s:.*))")
_EXPLAINED = re.compile(r"^(.*)\n\s*Explanation: (.*)", re.MULTILINE)


def is_module_call(frame: FrameType) -> bool:
    return frame.f_code is torch.nn.Module._call_impl.__code__


def name_of_argument(node: torch.fx.Node) -> str:
    """Such as "layers.0.weight", for an argument of the graph that Dynamo is handing over."""
    source = getattr(getattr(node.meta.get("grapharg"), "source", None), "name", node.name)
    return path_of(source() if callable(source) else source).removeprefix("self.") or node.name


@contextlib.contextmanager
def compiled_apart(
    fn: Callable[..., Any], backend: Callable[..., Any], dynamic: bool = False
) -> Iterator[Any]:
    """`fn`, compiled as if nothing had been before, and in a way that later compiling cannot see.

    It would otherwise count against the limits on recompiling, and make sizes dynamic.
    """
    isolates = "isolate_recompiles" in inspect.signature(torch.compile).parameters
    limits = {"accumulated_recompile_limit": sys.maxsize}
    if not isolates:
        limits["recompile_limit"] = sys.maxsize
    settings = {"isolate_recompiles": True} if isolates else {}
    if getattr(fn, "_compiled_call_impl", None):  # `Module.compile` has given it another backend.
        fn = fn._call_impl  # type: ignore[attr-defined]
    compiled = torch.compile(fn, backend=backend, dynamic=dynamic or None, **settings)
    known = set(convert_frame.input_codes.seen_ids)
    sizes_seen, pgo._CODE_STATE = pgo._CODE_STATE, collections.defaultdict(pgo.CodeState)
    try:
        with config.patch(limits):
            yield compiled
    finally:
        pgo._CODE_STATE = sizes_seen
        function = getattr(compiled, "forward", compiled)
        if isolates and (region := getattr(function, "_isolate_recompiles_id", -1)) >= 0:
            _forget(region, known)


def _forget(region: int, known: set[int]) -> None:
    """Clears Dynamo's notes on the code that only this region has compiled or given up on."""
    for code in filter(None, (reference() for reference in convert_frame.input_codes.seen[:])):
        own = len(eval_frame._get_cache_entries_for_region(code, region))
        if own == eval_frame._get_total_cache_entry_count(code) and (own or id(code) not in known):
            eval_frame.reset_code(code)


@contextlib.contextmanager
def graph_breaks() -> Iterator[list[tuple[tuple[str, int], str]]]:
    """Collects the file, the line and the reason of each. Only Dynamo's log has them all."""
    breaks: list[tuple[tuple[str, int], str]] = []
    level, is_shown = graph_break_log.level, graph_break_log.isEnabledFor(logging.DEBUG)

    def collect(record: logging.LogRecord) -> bool:
        if found := _BREAK.search(record.getMessage().split("\nUser code traceback")[0]):
            path, line, text = found.groups()
            explained = _EXPLAINED.search(text)
            reason = ": ".join(explained.groups()) if explained else text.partition("\n")[0]
            breaks.append(((path, int(line)), reason.strip()))
        return bool(is_shown or record.levelno > logging.DEBUG)

    graph_break_log.addFilter(collect)
    graph_break_log.setLevel(logging.DEBUG)
    try:
        yield breaks
    finally:
        graph_break_log.setLevel(level)
        graph_break_log.removeFilter(collect)
