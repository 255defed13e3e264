"""Runs Triton's matmuls and attention, as evidence from outside on the fragments' layout."""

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


@triton.jit
def attention(q, k, v, out, side: tl.constexpr, depth: tl.constexpr):
    i, j = tl.arange(0, side), tl.arange(0, 32)
    queries = tl.load(q + i[:, None] * side + i)
    peak = tl.full((side,), -1e30, tl.float32)
    mass = tl.zeros((side,), tl.float32)
    total = tl.zeros((side, side), tl.float32)
    for first in range(0, depth, 32):
        rows = (first + j[:, None]) * side + i
        scores = tl.dot(queries, tl.trans(tl.load(k + rows)))
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights, fade = tl.exp2(scores - higher[:, None]), tl.exp2(peak - higher)
        mass = mass * fade + tl.sum(weights, 1)
        total = tl.dot(weights.to(tl.float16), tl.load(v + rows), total * fade[:, None])
        peak = higher
    tl.store(out + i[:, None] * side + i, total / mass[:, None])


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


def run(function: triton.JITFunction, arrays: dict, instruction: str) -> np.ndarray:
    """`arrays` gives each pointer's values and type. The last is the result."""
    source = triton.compiler.ASTSource(
        function,
        signature={name: f"*{dtype}" for name, (_, dtype) in arrays.items()}
        | {"side": "constexpr", "depth": "constexpr"},
        constexprs={"side": SIDE, "depth": DEPTH},
        attrs={(i,): [["tt.divisibility", 16]] for i in range(len(arrays))},
    )
    kernel = triton.compile(source, target=GPUTarget("cuda", 80, 32))
    assert instruction in kernel.asm["ptx"] and "ldmatrix" in kernel.asm["ptx"]

    module, entry = ctypes.c_void_p(), ctypes.c_void_p()
    call("cuModuleLoadData", ctypes.byref(module), kernel.asm["cubin"])
    call("cuModuleGetFunction", ctypes.byref(entry), module, kernel.name.encode())
    *inputs, result = (stored(values, dtype) for values, dtype in arrays.values())
    output = upload(result)
    # Triton adds two pointers to scratch memory, which these kernels do not use.
    addresses = [*map(upload, inputs), output, ctypes.c_uint64(), ctypes.c_uint64()]
    arguments = (ctypes.c_void_p * len(addresses))(*map(ctypes.addressof, addresses))
    shape = 1, 1, 1, 32 * kernel.metadata.num_warps, 1, 1, kernel.metadata.shared
    call("cuLaunchKernel", entry, *shape, None, arguments, None)
    host = ctypes.c_void_p(result.ctypes.data)
    call("cuMemcpyDtoH_v2", host, output, ctypes.c_size_t(result.nbytes))
    return result


def check(operand: str, result: str, instruction: str) -> None:
    draw = np.random.default_rng(0)
    a, b = draw.integers(-5, 8, (SIDE, DEPTH)), draw.integers(-7, 5, (DEPTH, SIDE))
    arrays = {"a": (a, operand), "b": (b, operand), "c": (np.zeros((SIDE, SIDE)), result)}
    np.testing.assert_array_equal(run(product, arrays, instruction), a @ b)


def check_attention() -> None:
    draw = np.random.default_rng(0)
    q, k, v = (draw.integers(-4, 5, (rows, SIDE)) / 8 for rows in (SIDE, DEPTH, DEPTH))
    arrays = {"q": (q, "fp16"), "k": (k, "fp16"), "v": (v, "fp16"), "out": (0 * q, "fp32")}
    weights = np.exp2(q @ k.T)
    expected = weights @ v / weights.sum(1, keepdims=True)
    # The kernel rounds its weights to float16.
    np.testing.assert_allclose(run(attention, arrays, "m16n8k16"), expected, atol=2e-4)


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
        check_attention()
