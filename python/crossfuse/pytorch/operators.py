"""What Crossfuse knows about PyTorch's operators, other than how to translate them."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx.node import Node, has_side_effect

from crossfuse.pytorch.tensors import HIGHEST, LOWEST
from crossfuse.pytorch.torch_internals import OpOverload, fma, schema_of

aten = torch.ops.aten
FMA = fma  # Dynamo emits prims.fma, which does not exist until it has been imported.


def overloads(names: str) -> list[Any]:
    """The ops in a list such as "add.Tensor neg prims.fma". It skips those that PyTorch lacks."""
    found = []
    for name in names.split():
        namespace = torch.ops.prims if name.startswith("prims.") else aten
        packet, _, overload = name.removeprefix("prims.").partition(".")
        op = getattr(getattr(namespace, packet, None), overload or "default", None)
        if op is not None:
            found.append(op)
    return found


def packets(names: str, namespace: Any = aten) -> frozenset[Any]:
    """Each stands for all of an op's overloads, as `packet_of` gives it."""
    return frozenset(getattr(namespace, name, None) for name in names.split()) - {None}


def packet_of(target: Any) -> Any:
    return getattr(target, "overloadpacket", None)


# Their kernels read whole vectors of a weight without checking its size, so no small one is safe.
PACKED_PRODUCTS = packets("_weight_int8pack_mm _weight_int4pack_mm_for_cpu")
# The work of vendors' libraries, which is no fallback.
PRODUCTS = PACKED_PRODUCTS | packets(
    """mm addmm bmm baddbmm addbmm mv addmv dot vdot _int_mm _scaled_mm _grouped_mm
    _scaled_grouped_mm _addmm_activation convolution _convolution convolution_backward"""
)
_ATTENTION = packets(
    """_flash_attention_forward _flash_attention_backward _efficient_attention_forward
    _efficient_attention_backward _scaled_dot_product_attention_math_for_mps
    """
    + " ".join(
        f"_scaled_dot_product_{kind} _scaled_dot_product_{kind}_backward"
        for kind in """cudnn_attention efficient_attention flash_attention flash_attention_for_cpu
        fused_attention_overrideable""".split()
    )
)
CPU_ATTENTION = packets(
    """_scaled_dot_product_flash_attention_for_cpu
    _scaled_dot_product_flash_attention_for_cpu_backward"""
)
LIBRARY = PRODUCTS | _ATTENTION
# Past their first, these ops' results are the library's own business, and need not look as traced.
PRIVATE_RESULTS = _ATTENTION | packets(
    """_cudnn_attention_forward _cudnn_attention_backward _cudnn_ctc_loss _cudnn_rnn
    cudnn_batch_norm cudnn_batch_norm_backward cudnn_grid_sampler_backward miopen_batch_norm
    miopen_batch_norm_backward miopen_ctc_loss miopen_rnn mkldnn_rnn_layer mkldnn_rnn_layer_backward
    _embedding_bag _embedding_bag_forward_only"""
)
# Their callers promise that the indices are in range.
UNCHECKED = packets(
    "_unsafe_index _unsafe_index_put _unsafe_masked_index _unsafe_masked_index_put_accumulate"
)
_COLLECTIVE_NAMESPACES = "c10d", "c10d_functional", "_c10d_functional", "_c10d_functional_autograd"
# The op that draws a seed from PyTorch's generator, and its arguments.
SEED_DRAW = aten.randint.low, (LOWEST, HIGHEST, ())

library = torch.library.Library("crossfuse", "DEF")
library.define("check(Tensor holds, str message) -> ()")
library.impl(
    "check",
    lambda holds, message: aten._assert_async.msg(holds.all(), message),
    "CompositeExplicitAutograd",
)
library.impl("check", lambda *_: None, "Meta")
library.define("keep(Tensor result) -> ()")
library.impl("keep", lambda _: None, "CompositeExplicitAutograd")
# Raises the message unless every element holds. Unlike PyTorch's assertions, it is fused.
CHECK = has_side_effect(torch.ops.crossfuse.check.default)
# Does nothing, but keeps the op that made the result in the graph, for the errors that it raises.
KEEP = has_side_effect(torch.ops.crossfuse.keep.default)


def named_arguments(op: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    return dict(zip((p.name for p in schema_of(op).arguments), args, strict=False)) | kwargs


def is_draw(node: Node) -> bool:
    """Whether it takes numbers from PyTorch's generator."""
    if torch.Tag.nondeterministic_seeded not in getattr(node.target, "tags", ()):
        return False
    is_attention = any(p.name == "dropout_p" for p in schema_of(node.target).arguments)
    chance = named_arguments(node.target, node.args, node.kwargs).get("dropout_p", 0)
    return not is_attention or bool(chance != 0)


def is_collective(target: Any) -> bool:
    """Whether it is an op that every rank must run, or the wait for one."""
    return getattr(target, "namespace", None) in _COLLECTIVE_NAMESPACES


def is_pending_collective(target: Any) -> bool:
    """Whether its results must be left alone until they are waited for."""
    if not is_collective(target):
        return False
    waits = packets("wait_tensor wait_tensors", getattr(torch.ops, target.namespace))
    return packet_of(target) not in waits


def name_of(target: Any) -> str:
    return str(target if isinstance(target, OpOverload) else getattr(target, "__name__", target))
