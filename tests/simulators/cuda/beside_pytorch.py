"""PyTorch's CUDA build must see no GPU, and keep working, while the simulator is in use."""

import ctypes
import os

import torch


def use_simulator() -> bool:
    driver = ctypes.CDLL("libcuda.so.1")
    name = ctypes.create_string_buffer(64)
    context = ctypes.c_void_p()
    return (
        driver.cuInit(0) == 0
        and driver.cuDeviceGetName(name, len(name), 0) == 0
        and name.value.startswith(b"Simulated")
        and driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == 0
        and driver.cuCtxSetCurrent(context) == 0
    )


assert "cuda" in os.environ["CROSSFUSE_SIMULATE"].split(",")
assert not torch.cuda.is_available()

child = os.fork()
if child == 0:
    os._exit(0 if use_simulator() else 1)
assert os.waitpid(child, 0)[1] == 0
assert use_simulator()
assert not torch.cuda.is_available()

x = torch.ones(4, requires_grad=True)
with torch.profiler.profile() as profile:
    (x * 3).sum().backward()
assert x.grad.tolist() == [3.0] * 4
assert any(event.name == "aten::mul" for event in profile.events())
