"""Running a split graph, with the kept values of whichever tensors each call brings.

Dynamo gives every instance of a module's class the same compiled code, and passes the parameters as
arguments. So the values are kept for each set of those, for as long as all of that set live.
"""

from __future__ import annotations

import functools
import logging
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule

from crossfuse.pytorch import torch_internals as internals
from crossfuse.pytorch.freezing import copies, writes
from crossfuse.pytorch.freezing.split import split
from crossfuse.pytorch.graphs import BoxedFunction, arguments_of, updated_afterwards, updated_within
from crossfuse.pytorch.tensors import storage_of

log = logging.getLogger("crossfuse")
# A source that changes after each of this many calls in a row, such as a cache that another graph
# fills, is frozen no longer. It would have all the values computed again each time.
_PATIENCE = 3


class Weights(NamedTuple):
    """Positions among a graph's arguments."""

    parameters: set[int]
    buffers: set[int]


def weights_of(module: GraphModule, examples: Sequence[Any]) -> Weights:
    """For Dynamo's graph. A buffer made in inference mode is left out, as it is often a cache."""
    parameters = {i for i, x in enumerate(examples) if isinstance(x, torch.nn.Parameter)}
    buffers = {i for i, x in enumerate(arguments_of(module.graph)) if internals.is_buffer(x)}
    return Weights(parameters, {i for i in buffers - parameters if writes.are_counted(examples[i])})


class _Kept(NamedTuple):
    values: list[Tensor]
    stamps: list[writes.Stamp]
    watchers: list[Any]  # Weak references, which drop this when a source or its memory is freed.


@dataclass(frozen=True)
class _Program:
    frozen: set[int]
    sources: list[int]
    once: BoxedFunction | None
    each_call: BoxedFunction
    kept: dict[tuple[int, ...], _Kept] = field(default_factory=dict)
    # How often each source has changed since kept values were last of any use.
    changes: Counter[int] = field(default_factory=Counter)


class Frozen:
    """A boxed function. Threads need no lock: at worst, two of them compute the same values."""

    def __init__(
        self,
        module: GraphModule,
        weights: Weights,
        packs: bool,
        offloaded: bool,
        compile_once: Callable[[GraphModule], BoxedFunction],
        compile_each_call: Callable[[GraphModule], BoxedFunction],
    ) -> None:
        """`weights` are those of the graph of Dynamo's that `module` was traced from."""
        self._module, self._packs, self._offloaded = module, packs, offloaded
        self._compile_once, self._compile_each_call = compile_once, compile_each_call
        graph = module.graph
        written = set(map(storage_of, updated_within(graph) + updated_afterwards(graph)))
        places = {
            i: internals.dynamo_position(x)
            for i, x in enumerate(arguments_of(graph))
            if storage_of(x) not in written
        }
        parameters, self._buffers = ({i for i in places if places[i] in each} for each in weights)
        self._program = self._compile(parameters | self._buffers)

    def _compile(self, frozen: set[int]) -> _Program:
        if not (parts := split(self._module, frozen, self._packs)):
            return _Program(frozen, [], None, self._compile_each_call(self._module))
        functions = self._compile_once(parts.once), self._compile_each_call(parts.each_call)
        return _Program(frozen, parts.sources, *functions)

    def simplest(self) -> BoxedFunction:
        return self if self._program.once or self._offloaded else self._program.each_call

    def __call__(self, arguments: list[Any]) -> Any:
        program = self._program
        if self._offloaded:
            copies.admit(
                arguments[i]
                for i in program.frozen
                if i not in self._buffers or writes.are_counted(arguments[i])
            )
        if program.once is None:
            return program.each_call(arguments)
        sources = [arguments[i] for i in program.sources]
        key, stamps = tuple(map(id, sources)), [*map(writes.stamp, sources)]
        if (kept := program.kept.get(key)) and kept.stamps == stamps:
            program.changes.clear()
            arguments += kept.values
            return program.each_call(arguments)

        if kept:
            pairs = zip(program.sources, stamps, kept.stamps, strict=True)
            program.changes.update(i for i, new, old in pairs if new != old)
            program.kept.pop(key, kept := None)  # The old values go before the new ones come.
        restless = {i for i, count in program.changes.copy().items() if count >= _PATIENCE}
        restless |= {
            i for i in self._buffers & program.frozen if not writes.are_counted(arguments[i])
        }
        if restless:
            log.debug("the arguments %s change, and are frozen no longer", sorted(restless))
            with internals.disable_current_modes():  # The user's must not see the traced values.
                self._program = self._compile(program.frozen - restless)
            return self(arguments)
        values = list(program.once(sources.copy()))
        if self._offloaded:
            copies.admit(values)
        if _finish(values):
            writes.watch(sources)
            program.kept[key] = _Kept(values, stamps, self._watchers(program, key, sources))
        arguments += values
        return program.each_call(arguments)

    def _watchers(
        self, program: _Program, key: tuple[int, ...], sources: list[Tensor]
    ) -> list[Any]:
        kept, changes, buffers = program.kept, program.changes, self._buffers & program.frozen

        def drop(position: int, _: Any) -> None:
            # A module may replace a buffer on each call, as `self.state = ...` does.
            if kept.pop(key, None) and position in buffers:
                changes[position] += 1

        return [
            weakref.ref(x, functools.partial(drop, position))
            for position, source in zip(program.sources, sources, strict=True)
            for x in (source, source.untyped_storage())
        ]


def _finish(values: list[Tensor]) -> bool:
    """Waits for them, since any stream may read them next. False if a CUDA graph records them."""
    for device in {x.device for x in values if not x.is_cpu}:
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            return False
        torch.get_device_module(device).current_stream(device).synchronize()
    return True
