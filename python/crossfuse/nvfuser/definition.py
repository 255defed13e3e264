"""FusionDefinition: records a script's calls, and runs them."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from crossfuse import _native
from crossfuse._native import DType, Expr
from crossfuse.errors import InvalidArgumentError, UnsupportedError
from crossfuse.nvfuser import printing
from crossfuse.nvfuser.builder import SEED, Builder, Input, Operand, Step, Term
from crossfuse.nvfuser.cases import case_text
from crossfuse.nvfuser.dtypes import (
    DataType,
    carried_type,
    is_integer,
    native,
    torch_dtype_to_nvfuser_dtype,
)
from crossfuse.nvfuser.handles import Handle, Scalar, Tensor
from crossfuse.nvfuser.ops import OPS
from crossfuse.nvfuser.ops.carried import cast
from crossfuse.nvfuser.programs import Fusion, Programs, draw_seed
from crossfuse.pytorch.options import REFERENCE
from crossfuse.pytorch.tensors import TORCH_DTYPES


class MissingError(UnsupportedError, AttributeError):
    """Something of nvFuser's that Crossfuse lacks. It is an AttributeError for hasattr's sake."""


class Operators:
    """`fd.ops`."""

    def __init__(self, record: Callable[..., Any]) -> None:
        self._record = record

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name not in OPS:
            raise MissingError(f"Crossfuse has no fd.ops.{name}")
        return functools.partial(self._record, name)

    def __dir__(self) -> list[str]:
        return sorted(OPS)


def _add_output(
    b: Builder, output: Operand, alias_input: Term | None, order: Sequence[int]
) -> None:
    term = b.term(output)
    if alias_input is None:
        b.outputs.append(OPS["stride_order"](b, term, order) if order else term)
        return
    own, wanted = (x.carried or TORCH_DTYPES[b.dtype(x)] for x in (term, b.term(alias_input)))
    converted = OPS["cast"](b, term, torch_dtype_to_nvfuser_dtype(wanted))
    b.update(alias_input, b.packed(converted))
    if own == wanted:
        b.homes[term] = alias_input


def _constant(b: Builder, value: Any, dtype: DataType) -> Term:
    if dtype is DataType.Null:
        return b.term(value)
    if isinstance(value, complex) or carried_type(dtype):
        return cast(b, value, dtype)
    return b.term(value, native(dtype))


def _complex_input(b: Builder, position: int, dtype: torch.dtype) -> Term:
    """It is passed as two scalars."""
    real, imag = (b.make_input(b, position + i).value for i in (0, 1))
    return Term(real, is_tensor=False, carried=dtype, imag=imag)


class FusionDefinition:
    """A tensor program in nvFuser's terms.

    Define it in a `with` block, or in the `definition` method of a subclass, and then `execute` it.
    nvFuser's own options for the constructor are accepted and change nothing.
    """

    def __init__(self, *_: Any, **__: Any) -> None:
        self.ops = Operators(self._record_op)
        self._sketch = Builder(self._sketch_input, sketch=True)
        self._fusion = Fusion(sizing=self._sketch.sizing)
        self._programs: Programs | None = None
        self._statements: list[str] = []

    def __repr__(self) -> str:
        """A function that defines the same fusion."""
        return printing.function(self._statements)

    def repro_script_for(self, inputs: Sequence[Any] | None = None) -> str:
        """A script that defines the fusion, and runs it on random inputs of these layouts."""
        return printing.script(self._statements, inputs)

    def __enter__(self) -> FusionDefinition:
        return self

    def __exit__(self, *_: object) -> None:
        pass

    def __getattr__(self, name: str) -> Any:
        raise MissingError(f"Crossfuse has no FusionDefinition.{name}")

    def definition(self) -> None:
        """A subclass may define the fusion here. The first run calls it."""

    def define_tensor(
        self,
        shape: Sequence[int] | int | None = None,
        contiguity: Sequence[int | None] | bool | DataType | None = None,
        dtype: DataType = DataType.Float,
        is_cpu: bool = False,
        stride_order: Sequence[int] = (),
        *,
        symbolic_sizes: Sequence[int] | None = None,
        contiguous: Sequence[bool | None] | None = None,
        sizes: Sequence[int] | None = None,
        strides: Sequence[int] | None = None,
        static_sizes: bool = False,
    ) -> Tensor:
        """An input. An extent of -1 may be any.

        What is said of its layout is not relied on: each run reads the tensor's real strides.
        """
        if isinstance(contiguity, DataType):  # The earliest scripts give a rank and a type.
            dtype = contiguity
        if isinstance(shape, int):
            shape = [-1] * shape
        if isinstance(contiguity, Sequence) and any(type(x) is int for x in contiguity):
            sizes = shape  # The two lists are an example's sizes and strides.
        if sizes is not None:
            shape = [size if static_sizes or size == 1 else -1 for size in sizes]
        shape = symbolic_sizes if shape is None else shape
        if shape is None or any(not isinstance(size, int) or size < -1 for size in shape):
            raise InvalidArgumentError(f"define_tensor: {shape} is not a list of extents and -1s")
        declared = Input(native(dtype), tuple(shape), carried_type(dtype))
        tensor: Tensor = self._define_input(declared)
        self._note(tensor, "fd.define_tensor", shape=shape, dtype=dtype)
        return tensor

    def from_pytorch(self, tensor: torch.Tensor, static_sizes: bool = False) -> Tensor:
        dtype = torch_dtype_to_nvfuser_dtype(tensor.dtype)
        return self.define_tensor(sizes=tensor.shape, dtype=dtype, static_sizes=static_sizes)

    def define_scalar(
        self, value: complex | DataType | None = None, dtype: DataType = DataType.Null
    ) -> Scalar:
        """A constant, or without a value an input."""
        if isinstance(value, DataType):
            return self.define_scalar(None, value)
        kind = DType.f64 if dtype is DataType.Null else native(dtype)
        if value is not None:
            scalar: Scalar = self._record("define_scalar", _constant, value, dtype)
        elif (carried := carried_type(dtype)) and carried.is_complex:
            position = len(self._fusion.inputs)
            self._fusion.inputs += [Input(kind, None)] * 2
            scalar = self._record("an input", _complex_input, position, carried)
        elif carried:
            raise UnsupportedError(f"define_scalar: an input cannot be a {dtype}")
        else:
            scalar = self._define_input(Input(kind, None))
        self._note(scalar, "fd.define_scalar", value, dtype=dtype)
        return scalar

    define_constant = define_scalar

    def define_vector(
        self,
        values: Sequence[Scalar | int] | int | None = None,
        dtype: DataType = DataType.Int,
        *,
        size: int | None = None,
    ) -> list[Scalar | int]:
        """A list of sizes. Given only a length it is an input, and is passed as a list."""
        if isinstance(values, Sequence):
            return list(values)
        length = size if values is None else values
        if length is None:
            raise InvalidArgumentError("define_vector: it takes a list or a length")
        return [self.define_scalar(dtype=dtype) for _ in range(length)]

    def add_output(
        self,
        output: Handle,
        alias_input: Tensor | Sequence[int] | None = None,
        stride_order: Sequence[int] = (),
    ) -> None:
        """With `alias_input`, the output is written to that input and is not returned."""
        if isinstance(alias_input, Sequence):
            self.add_output(output, stride_order=alias_input)
        else:
            self._record("add_output", _add_output, output, alias_input, stride_order)
            extras = {"alias_input": alias_input, "stride_order": stride_order or None}
            self._note(
                None, "fd.add_output", output, **{k: x for k, x in extras.items() if x is not None}
            )

    def execute(
        self,
        inputs: Sequence[Any],
        *,
        device: str | int | torch.device | None = None,
        **nvfuser_options: Any,
    ) -> list[torch.Tensor]:
        """Runs where the tensors are, or offloads CPU tensors to `device`. A number is a GPU's."""
        return self._run(inputs, device, None)

    def validate(
        self,
        inputs: Sequence[Any],
        reference_outputs: Sequence[torch.Tensor] | None = None,
        device: str | int | torch.device | None = None,
        **nvfuser_options: Any,
    ) -> list[torch.Tensor]:
        """Executes, and asserts that the outputs are near those given, or else the reference's."""
        seed = draw_seed(torch.device("cpu"))
        if reference_outputs is None:
            copies = [x.to("cpu", copy=True) if isinstance(x, torch.Tensor) else x for x in inputs]
            reference_outputs = self._run(copies, REFERENCE, seed)
        outputs = self._run(inputs, device, seed)
        for got, want in zip(outputs, reference_outputs, strict=True):
            torch.testing.assert_close(
                got, want, equal_nan=True, check_device=False, **_tolerance(want)
            )
        return outputs

    def save_case(self, path: str | os.PathLike[str], inputs: Sequence[Any]) -> None:
        """Writes a file for `crossfuse conformance`, with these inputs' layouts and ranges."""
        Path(path).write_text(case_text(self._finished(), _flattened(inputs)), encoding="utf-8")

    def _run(
        self,
        inputs: Sequence[Any],
        device: str | int | torch.device | None,
        seed: torch.Tensor | None,
    ) -> list[torch.Tensor]:
        if self._programs is None:
            self._programs = Programs(self._finished())
        name = f"cuda:{device}" if isinstance(device, int) else device and str(device)
        return self._programs.run(_flattened(inputs), name, seed)

    def _finished(self) -> Fusion:
        if not self._fusion.steps:
            self.definition()
        if not self._sketch.outputs and not self._sketch.updated:
            raise InvalidArgumentError("the fusion has no output")
        return self._fusion

    def _define_input(self, declared: Input) -> Any:
        position = len(self._fusion.inputs)
        self._fusion.inputs.append(declared)
        return self._record("an input", lambda b: b.make_input(b, position))

    def _sketch_input(self, b: Builder, position: int) -> Term:
        if position == SEED:
            return Term(b.scalar(_native.DType.i64, SEED))
        declared = self._fusion.inputs[position]
        if declared.shape is None:
            sources = frozenset([position] if is_integer(declared.dtype) else [])
            return Term(b.scalar(declared.dtype, position), is_tensor=False, sources=sources)
        shape = [b.symbol(0) if size == -1 else Expr(size) for size in declared.shape]
        return b.input(declared, shape, "")

    def _note(self, results: Any, name: str, /, *args: Any, **kwargs: Any) -> None:
        self._statements.append(printing.statement(results, name, args, kwargs))

    def _record_op(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        made = self._record(f"fd.ops.{name}", OPS[name], *args, **kwargs)
        self._note(made, f"fd.ops.{name}", *self._own(args), **kwargs)
        return made

    def _own(self, argument: Any) -> Any:
        """A copy, since a script may go on to change its lists."""
        if isinstance(argument, list | tuple | range):
            return [self._own(item) for item in argument]
        if isinstance(argument, Handle) and argument.definition is not self:
            raise InvalidArgumentError(f"{argument} belongs to another FusionDefinition")
        return argument

    def _record(self, name: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        step = Step(name, function, self._own(args), {k: self._own(x) for k, x in kwargs.items()})
        b, first = self._sketch, len(self._sketch.terms)
        results = b.play(step)
        self._fusion.steps.append(step)
        self._programs = None
        handles = [
            Tensor(self, index, len(b.shape(term))) if term.is_tensor else Scalar(self, index)
            for index, term in enumerate(b.terms[first:], first)
        ]
        if isinstance(results, list | tuple):
            return type(results)(handles)
        return handles[0] if handles else None


def _flattened(inputs: Sequence[Any]) -> list[Any]:
    """A vector is as many scalar inputs as it has items, and a complex number two."""
    listed = ((x.real, x.imag) if isinstance(x, complex) else x for x in inputs)
    return [item for x in listed for item in (x if isinstance(x, list | tuple) else (x,))]


def _tolerance(want: torch.Tensor) -> dict[str, float]:
    """Half of the type's digits, of the largest element: a sum's error follows its terms."""
    if not (want.is_floating_point() or want.is_complex()) or want.numel() == 0:
        return {}
    if want.element_size() == 1:
        return {"rtol": 0, "atol": 0}
    share = torch.finfo(want.dtype).eps ** 0.5
    return {"rtol": 0, "atol": share * want.nan_to_num(0, 0, 0).abs().max().item()}
