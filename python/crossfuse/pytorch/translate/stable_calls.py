"""Describes a call of an ATen op for PyTorch's stable C interface, which needs no Python objects.

That interface reports a failure without its exception, and prints warnings where Python would
issue them. So the extension repeats a failed call through Python, which is why no op that writes
to an operand goes this way. It also makes each call's first run through `attempt`.
"""

from __future__ import annotations

import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from crossfuse._calls import Schema
from crossfuse.pytorch.torch_internals import OpOverload, schema_of

_LETTERS = {
    "TensorType": "T",
    "IntType": "i",
    "SymIntType": "i",
    "FloatType": "f",
    "BoolType": "b",
    "StringType": "s",
    "ScalarTypeType": "d",
    "LayoutType": "l",
    "MemoryFormatType": "m",
    "DeviceObjType": "D",
}
_PREFIXES = {"OptionalType": "?", "ListType": "["}


def _spell(type_: Any) -> str:
    if prefix := _PREFIXES.get(type_.kind()):
        return prefix + _spell(type_.getElementType())
    return _LETTERS.get(type_.kind(), "-")


def _call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


def attempt(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> tuple[Any, bool]:
    """The result, and whether a warning came with it, which leaves a mark among the globals."""
    scope = {"__name__": __name__}
    result = types.FunctionType(_call.__code__, scope)(function, *args, **kwargs)
    return result, "__warningregistry__" in scope


def describe(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Schema | None:
    if not isinstance(op, OpOverload) or op.namespace != "aten" or schema_of(op).is_mutable:
        return None
    schema = schema_of(op)
    given = dict(zip((x.name for x in schema.arguments), args, strict=False)) | dict(kwargs)
    arguments = [
        (_spell(x.real_type), given.get(x.name, x.default_value)) for x in schema.arguments
    ]
    results = "".join(_spell(x.real_type) for x in schema.returns)
    return Schema(schema.name, schema.overload_name, arguments, results, attempt)
