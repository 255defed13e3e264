"""Traces an exported program again, into the ATen graph that `torch.compile` would translate."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import GraphModule, Interpreter, Node

from crossfuse.pytorch import torch_internals as internals
from crossfuse.pytorch.graphs import Untranslatable, arguments_of, traced, updated_afterwards
from crossfuse.pytorch.operators import packet_of, packets
from crossfuse.pytorch.tensors import hint
from crossfuse.pytorch.trace.decompositions.composites import overriding_composites
from crossfuse.pytorch.trace.decompositions.table import decompositions
from crossfuse.pytorch.trace.watch import Watch

_SQUEEZES = packets("squeeze squeeze_ squeeze_copy")
_MUTATIONS = OutputKind.BUFFER_MUTATION, OutputKind.USER_INPUT_MUTATION


@dataclass(frozen=True)
class Traced:
    """The module takes the caller's tensors first, and returns fresh row-major ones."""

    module: GraphModule
    weights: dict[Node, tuple[str, torch.Tensor]]  # Its other arguments, with their names.
    conditions: list[sympy.Basic]  # What tracing has assumed of the sizes.


def _parts(name: str, x: Any) -> list[tuple[str, torch.Tensor]]:
    """The plain tensors that a subclass, such as a quantized weight, is made of."""
    if not internals.is_traceable_wrapper_subclass(x):
        return [(name, x)]
    fields = x.__tensor_flatten__()[0]
    return [part for field in fields for part in _parts(f"{name}.{field}", getattr(x, field))]


class _Program(torch.nn.Module):  # type: ignore[misc]
    """The program as a function of its tensors, with its updates made in place."""

    def __init__(self, program: ExportedProgram) -> None:
        super().__init__()
        # In a tuple, it is no submodule.
        self._held = (program,)
        self.inputs: list[Node] = []
        self.weights: dict[Node, tuple[str, torch.Tensor]] = {}
        self._by_name: dict[str | None, Node] = {}
        values = {**program.constants, **program.state_dict}
        updated = {spec.target for spec in program.graph_signature.output_specs}
        specs = program.graph_signature.input_specs
        for spec, node in zip(specs, arguments_of(program.graph), strict=True):
            self._by_name[spec.target or node.name] = node
            if isinstance(traced(node), torch.Tensor) and spec.target in values:
                # An unused buffer may be another name for a tensor that is updated.
                if node.users or spec.target in updated:
                    self.weights[node] = spec.target, values[spec.target]
            elif spec.kind != InputKind.USER_INPUT or isinstance(traced(node), torch.SymInt):
                raise Untranslatable(f"its input {node.name} varies, and is no tensor")
            elif internals.is_traceable_wrapper_subclass(traced(node)):
                raise Untranslatable(f"its input {node.name} is a subclass of tensors")
            elif isinstance(traced(node), torch.Tensor):
                self.inputs.append(node)

    def forward(self, *tensors: torch.Tensor) -> list[torch.Tensor]:
        (program,) = self._held
        given = dict(zip([*self.inputs, *self.weights], tensors, strict=True))
        arguments = [given.get(node, traced(node)) for node in arguments_of(program.graph)]
        results = Interpreter(program.graph_module).run(*arguments, enable_io_processing=False)
        outputs, updates = [], []
        for spec, result in zip(program.graph_signature.output_specs, results, strict=True):
            if isinstance(result, torch.Tensor):
                fresh = result.clone(memory_format=torch.contiguous_format)
            elif result is None:
                continue
            else:
                raise Untranslatable(f"its result {result} is no tensor")
            if spec.kind == OutputKind.USER_OUTPUT:
                outputs.append(fresh)
            elif spec.kind in _MUTATIONS:
                updates.append((given[self._by_name[spec.target]], result))
            else:
                raise Untranslatable(f"it has a result of the kind {spec.kind.name}")
        targets = [target for target, _ in updates]
        # One buffer's new value may be another's old one.
        values = [x.clone() if any(x is t for t in targets) else x for _, x in updates]
        for target, value in zip(targets, values, strict=True):
            target.copy_(value)
        return outputs


def _unsqueezed(program: ExportedProgram) -> list[sympy.Basic]:
    """A squeeze has kept each dim of a dynamic size, which eager would drop if that were 1."""
    conditions = []
    for module in program.graph_module.modules():
        for node in module.graph.nodes if isinstance(module, GraphModule) else ():
            if packet_of(node.target) not in _SQUEEZES or not (x := traced(node.args[0])).dim():
                continue
            dims = node.args[1] if len(node.args) > 1 else node.kwargs.get("dim", range(x.dim()))
            sizes = [x.shape[dim] for dim in ([dims] if isinstance(dims, int) else dims)]
            conditions += [
                sympy.Ne(internals.formula(size), 1)
                for size in sizes
                if isinstance(size, torch.SymInt) and hint(size) != 1
            ]
    return conditions


def trace(exported: ExportedProgram) -> Traced:
    """Raises Untranslatable if only eager would be right."""
    program = _Program(exported)
    examples = [traced(node) for node in (*program.inputs, *program.weights)]
    if not examples:
        raise Untranslatable("it takes no tensor")
    if other := {x.device.type for x in examples} - {"cpu"}:
        raise Untranslatable(f"it has tensors on {other.pop()}; export it on the CPU")
    watch = Watch()
    with torch.no_grad(), overriding_composites(), watch:
        module = internals.trace_inference(program, examples, decompositions(False))
    if watch.objection:
        raise Untranslatable(watch.objection)
    if updated_afterwards(module.graph):
        raise Untranslatable("it updates a tensor in a way that only PyTorch can repeat")

    arguments, count = arguments_of(module.graph), len(program.inputs)
    parts = [part for name, x in program.weights.values() for part in _parts(name, x)]
    if len(arguments) != count + len(parts):
        raise Untranslatable("it updates a tensor that shares memory with another")
    for node, given in zip(arguments, program.inputs, strict=False):
        node.name = given.name
    conditions = _unsqueezed(exported)
    conditions += internals.assumptions(exported, examples)
    return Traced(module, dict(zip(arguments[count:], parts, strict=True)), conditions)
