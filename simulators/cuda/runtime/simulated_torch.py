"""Importing this before PyTorch's CUDA build makes the simulator's devices its GPUs.

Tensors then live in the simulator's memory, and PyTorch's own allocator, streams and graphs are in
use, so `torch.compile` takes the path that it takes on a GPU. PyTorch's kernels cannot run, so on
the importing thread, and in backward passes from it, its operators run on the CPU, on copies. They
round as the CPU's do, and wait for the stream.
"""

# ruff: noqa: E402

import ctypes
import os
import sys

if "cuda" not in os.environ.get("CROSSFUSE_SIMULATE", "").split(",") or "torch" in sys.modules:
    raise ImportError("this needs `scripts/simulate cuda`, and must be imported before torch")
ctypes.CDLL("libcudart_simulated.so", ctypes.RTLD_GLOBAL)

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten
CPU = torch.device("cpu")

_NO_KERNEL = {
    getattr(aten, name)
    for name in """empty empty_strided empty_like empty_permuted new_empty new_empty_strided set_
        _unsafe_view is_set_to _has_same_storage_numel record_stream""".split()
}


def _bytes(storage):
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _over(memory, like):
    x = memory.new_empty(0, dtype=like.dtype)
    x.set_(memory.untyped_storage(), like.storage_offset(), like.shape, like.stride())
    torch._C._set_neg(x, like.is_neg())
    return x


def _run_on_copies(op, args, kwargs, device):
    copies, originals = {}, {}

    def to_host(x):
        copy = x
        if x.is_cuda:
            storage = x.untyped_storage()
            if storage._cdata not in copies:
                host = _bytes(storage).to(CPU)
                copies[storage._cdata] = host, host.clone(), storage
            copy = _over(copies[storage._cdata][0], x)
        originals[id(copy)] = x
        return copy

    def from_host(x):
        if id(x) in originals or device == CPU:
            return originals.get(id(x), x)
        return _over(_bytes(x.untyped_storage()).to(device, non_blocking=True), x)

    host_args, host_kwargs = tree_map_only(torch.Tensor, to_host, (args, kwargs))
    if kwargs.get("device"):
        host_kwargs["device"] = CPU
    result = op(*host_args, **host_kwargs)
    # A schema does not always say what is written: batch norm's leaves out its running statistics.
    for host, before, storage in copies.values():
        if op._schema.is_mutable or not host.equal(before):
            _bytes(storage).copy_(host, non_blocking=True)
    return tree_map_only(torch.Tensor, from_host, result)


def _is_plain_copy(op, args):
    return op is aten.copy_.default and all(
        x.is_contiguous()
        and not x.is_neg()
        and (x.shape, x.dtype) == (args[0].shape, args[0].dtype)
        for x in args[:2]
    )


class _OperatorsOnTheCpu(TorchDispatchMode):
    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        places = [kwargs["device"]] if kwargs.get("device") else []
        gpus = [x.device for x in tree_leaves((args, kwargs)) if getattr(x, "is_cuda", False)]
        if (
            all(place.type != "cuda" for place in places + gpus)
            or not isinstance(op, torch._ops.OpOverload)
            or op.is_view
            or torch.Tag.inplace_view in op.tags
            or op.overloadpacket in _NO_KERNEL
            or _is_plain_copy(op, args)
        ):
            return op(*args, **kwargs)
        return _run_on_copies(op, args, kwargs, (places + gpus)[0])


torch.backends.cudnn.enabled = False
torch.backends.cuda.enable_cudnn_sdp(False)
torch.backends.cuda.enable_flash_sdp(False)
torch.backends.cuda.enable_mem_efficient_sdp(False)
torch.cuda._sleep = lambda cycles: None  # A simulated stream is always behind.
_OperatorsOnTheCpu().__enter__()
