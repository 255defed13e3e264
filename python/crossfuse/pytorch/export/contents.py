"""Joins a model's entry points, which share the tensors that they have in common."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import Any

import torch
from torch.export import ExportedProgram

from crossfuse._native import Graph
from crossfuse.errors import InvalidArgumentError, UnsupportedError
from crossfuse.pytorch.export import routines
from crossfuse.pytorch.export.entry import Entry, Translator, Weight
from crossfuse.pytorch.export.routines import Routine
from crossfuse.pytorch.export.tracing import trace
from crossfuse.pytorch.graphs import Untranslatable, arguments_of, traced

Tensors = list[tuple[str, Any, bool]]
Entries = list[tuple[str, Graph, list[int], list[int], int, int]]
Routines = list[tuple[int, list[tuple[Any, ...]], list[int]]]


def _identity(x: torch.Tensor) -> tuple[Any, ...]:
    return x.data_ptr(), x.dtype, x.shape, x.stride()


def _extent(x: torch.Tensor) -> range:
    last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return range(x.data_ptr(), x.data_ptr() + (last + 1) * x.element_size() * bool(x.numel()))


def _check_state(weights: list[Weight]) -> None:
    """A caller gets a copy of each updated tensor, so whatever shared it must be that tensor."""
    state = [weight for weight in weights if weight.is_updated]
    for own, other in itertools.product(state, weights):
        if _identity(own.value) == _identity(other.value):
            continue
        if own.name == other.name:
            raise InvalidArgumentError(
                f"two entry points have different buffers called {own.name}, and one updates it; "
                "export both from one module, or rename one buffer"
            )
        a, b = _extent(own.value), _extent(other.value)
        if max(a.start, b.start) < min(a.stop, b.stop):
            raise UnsupportedError(f"{own.name} is updated, and shares memory with {other.name}")


def _translate(program: ExportedProgram) -> tuple[Entry, Routine | None]:
    """Raises Untranslatable with all that stands in the way."""
    whole = trace(program)
    translator = Translator(traced(arguments_of(whole.module.graph)[0]))
    parts = whole.module, whole.weights, whole.conditions
    result: tuple[Entry, Routine | None]
    if routines.is_needed(whole.module):
        result = routines.cut(translator, *parts)
    else:
        result = translator.translate(*parts), None
    translator.refuse_calls()
    return result


class _Numbers:
    """Numbers the graphs and the routines. Entry points come first, and so do callees."""

    def __init__(self, entries: list[Entry]) -> None:
        self.graphs = {entry: number for number, entry in enumerate(entries)}
        self.routines: Routines = []

    def add(self, callee: Entry | Routine) -> int:
        if isinstance(callee, Entry):
            return self.graphs.setdefault(callee, len(self.graphs))
        steps = [
            (int(step.kind), [*map(self.add, step.callees)], *step[2:]) for step in callee.steps
        ]
        self.routines.append((callee.arguments, steps, callee.results))
        return len(self.routines) - 1


def _translate_all(
    programs: Mapping[str, ExportedProgram],
) -> dict[str, tuple[Entry, Routine | None]]:
    entries, problems = {}, []
    for name, program in programs.items():
        if not isinstance(name, str) or not isinstance(program, ExportedProgram):
            raise InvalidArgumentError(
                "save takes what torch.export.export returns, or a dict from names to those, "
                f"and not {type(program).__name__}"
            )
        try:
            entries[name] = _translate(program)
        except Untranslatable as problem:
            problems.append(f"cannot save {name}: {problem}")
    if problems:
        raise UnsupportedError("\n".join(problems))
    return entries


def gather(programs: Mapping[str, ExportedProgram]) -> tuple[Tensors, Entries, Routines]:
    """What the extension's `save_model` takes."""
    translated = _translate_all(programs)
    listed = _Numbers([entry for entry, _ in translated.values()])
    public = {
        entry: (name, listed.add(routine) if routine else -1)
        for name, (entry, routine) in translated.items()
    }
    entries = {entry: public.get(entry, ("", -1)) for entry in listed.graphs}
    weights = [weight for entry in entries for weight in entry.weights]
    _check_state(weights)
    updated = {_identity(weight.value) for weight in weights if weight.is_updated}
    distinct = {_identity(weight.value): weight for weight in weights}
    numbers = {identity: number for number, identity in enumerate(distinct)}
    tensors = [(x.name, x.value.detach(), identity in updated) for identity, x in distinct.items()]
    return (
        tensors,
        [
            (
                name,
                entry.graph,
                [numbers[_identity(x.value)] for x in entry.weights],
                entry.example,
                entry.results,
                routine,
            )
            for entry, (name, routine) in entries.items()
        ],
        listed.routines,
    )
