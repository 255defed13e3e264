"""Runs matmuls that Triton compiled, as evidence from outside on the layout of the fragments."""

import ctypes
import os
import tempfile

import numpy as np
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget

SIDE, DEPTH = 64, 128


@triton.jit
def product(a, b, c, side: tl.constexpr, depth: tl.constexpr):
    i, k = tl.arange(0, side), tl.arange(0, 32)
    total = tl.zeros((side, side), c.dtype.element_ty)
    for first in range(0, depth, 32):
        rows = tl.load(a + i[:, None] * depth + first + k)
        columns = tl.load(b + (first + k[:, None]) * side + i)
        total = tl.dot(rows, columns, total, out_dtype=total.dtype)
    tl.store(c + i[:, None] * side + i, total)


def call(name: str, *arguments: object) -> None:
    result = getattr(ctypes.CDLL("libcuda.so.1"), name)(*arguments)
    assert result == 0, f"{name} gave error {result}"


def upload(array: np.ndarray) -> ctypes.c_uint64:
    address, size = ctypes.c_uint64(), ctypes.c_size_t(array.nbytes)
    call("cuMemAlloc_v2", ctypes.byref(address), size)
    call("cuMemcpyHtoD_v2", address, array.tobytes(), size)
    return address


def stored(values: np.ndarray, dtype: str) -> np.ndarray:
    if dtype == "bf16":
        return (values.astype(np.float32).view(np.uint32) >> 16).astype(np.uint16)
    return values.astype({"fp16": "f2", "fp32": "f4", "i8": "i1", "i32": "i4"}[dtype])


def check(operand: str, result: str, instruction: str) -> None:
    pointers = {"a": f"*{operand}", "b": f"*{operand}", "c": f"*{result}"}
    source = triton.compiler.ASTSource(
        product,
        signature=pointers | {"side": "constexpr", "depth": "constexpr"},
        constexprs={"side": SIDE, "depth": DEPTH},
        attrs={(i,): [["tt.divisibility", 16]] for i in range(3)},
    )
    kernel = triton.compile(source, target=GPUTarget("cuda", 80, 32))
    assert instruction in kernel.asm["ptx"] and "ldmatrix" in kernel.asm["ptx"]

    module, function = ctypes.c_void_p(), ctypes.c_void_p()
    call("cuModuleLoadData", ctypes.byref(module), kernel.asm["cubin"])
    call("cuModuleGetFunction", ctypes.byref(function), module, b"product")
    draw = np.random.default_rng(0)
    a, b = draw.integers(-5, 8, (SIDE, DEPTH)), draw.integers(-7, 5, (DEPTH, SIDE))
    c = stored(np.zeros((SIDE, SIDE)), result)
    # Triton adds two pointers to scratch memory, which this kernel does not use.
    addresses = [upload(stored(a, operand)), upload(stored(b, operand)), upload(c)]
    addresses += [ctypes.c_uint64(), ctypes.c_uint64()]
    arguments = (ctypes.c_void_p * len(addresses))(*map(ctypes.addressof, addresses))
    shape = 1, 1, 1, 32 * kernel.metadata.num_warps, 1, 1, kernel.metadata.shared
    call("cuLaunchKernel", function, *shape, None, arguments, None)
    call("cuMemcpyDtoH_v2", ctypes.c_void_p(c.ctypes.data), addresses[2], ctypes.c_size_t(c.nbytes))
    np.testing.assert_array_equal(c, a @ b)


if __name__ == "__main__":
    os.environ["CROSSFUSE_SIMULATE_CUDA_ARCH"] = "80"  # For sm_90 Triton would emit wgmma.
    context = ctypes.c_void_p()
    call("cuInit", 0)
    call("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
    call("cuCtxSetCurrent", context)
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TRITON_CACHE_DIR"] = cache
        check("fp16", "fp32", "m16n8k16.row.col.f32.f16")
        check("bf16", "fp32", "m16n8k16.row.col.f32.bf16")
        check("fp32", "fp32", "m16n8k8.row.col.f32.tf32")
        check("i8", "i32", "m16n8k32.row.col.satfinite.s32.s8")
