"""What AOTAutograd's cache holds for each of its graphs.

It is the ATen graph, and not what that was compiled into. A hit thus skips tracing and
partitioning, and everything after those is done by the same code as without the cache.
"""

from __future__ import annotations

import contextlib
import contextvars
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch.fx import GraphModule

from crossfuse.errors import UnsupportedError
from crossfuse.pytorch import torch_internals as internals
from crossfuse.pytorch.cache import torch_internals as caches
from crossfuse.pytorch.cache.snapshot import Snapshot
from crossfuse.pytorch.graphs import BoxedFunction

_loaded = contextvars.ContextVar[list["StoredGraph"]]("loaded")


@dataclass
class Findings:
    """What AOTAutograd's metadata says of a forward or an inference graph."""

    has_backward: bool
    static_inputs: list[int]
    donated: list[int]  # The backward's arguments that are for it alone.
    signature: internals.PlainSignature | None = None


class StoredGraph(caches.OutputCode):  # type: ignore[misc]
    """The function that AOTAutograd wraps. Whoever makes or loads one sets `function`."""

    function: BoxedFunction
    __call__ = property(operator.attrgetter("function"))  # It adds no frame to a call.

    def __init__(
        self,
        module: GraphModule,
        is_kept: bool,
        findings: Findings | None = None,
        before_saving: Callable[[], str | None] | None = None,
    ) -> None:
        """`before_saving` may complete the findings, or give a reason not to save."""
        self.snapshot = Snapshot(module) if is_kept else None
        self.findings, self._before_saving = findings, before_saving
        internals.mark_boxed(self)

    def module(self) -> GraphModule:
        assert self.snapshot
        return self.snapshot.module()

    def prepare_for_serialization(self) -> None:
        """PyTorch calls it on a shallow copy."""
        assert self.snapshot
        if problem := self.snapshot.problem or (self._before_saving and self._before_saving()):
            raise caches.BypassAOTAutogradCache(f"Crossfuse cannot save a graph, since {problem}")
        self._before_saving = None
        del self.function

    def post_compile(self, *_: Any) -> None:
        """PyTorch calls it after a hit."""
        if (loaded := _loaded.get(None)) is None:
            raise UnsupportedError("only Crossfuse's backend can load its entries of the cache")
        loaded.append(self)

    def set_triton_bundle(self, _: Any) -> None:
        pass


@contextlib.contextmanager
def loading() -> Iterator[list[StoredGraph]]:
    """Collects the graphs that PyTorch takes from an entry. A forward precedes its backward."""
    token = _loaded.set([])
    try:
        yield _loaded.get()
    finally:
        _loaded.reset(token)


def entry_behind(wrapped: Any) -> Any:
    """AOTAutograd's entry for a function that it has just made, or None if it has saved none."""
    if not getattr(wrapped, "serialize", None):
        return None
    entry = wrapped.serialize()
    graphs = [part.result for part in (entry.compiled_fw, entry.compiled_bw) if part]
    return None if any(hasattr(graph, "function") for graph in graphs) else entry


def pickle_as(module: GraphModule, snapshot: Snapshot) -> None:
    """An entry also has the backward's module, for compiled autograd.

    FX would pickle its Python code, which cannot name a target such as a loop over chunks.
    """
    vars(module)["__reduce__"] = lambda: (Snapshot.module, (snapshot,))
