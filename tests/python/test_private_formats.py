"""Tensors whose memory is not laid out as their strides say, as torch_npu makes them.

CPU tensors stand in for them. A private one keeps its elements backwards, which `copy_` knows.
"""

import pytest
import torch
from harness import compiled

import crossfuse
from crossfuse._torch_devices import REGISTERED, TorchDevice
from crossfuse.errors import UnsupportedError
from crossfuse.pytorch.run.target import DEVICE_TYPES

pytestmark = pytest.mark.cpu
ND, FRACTAL_NZ = 2, 29


@pytest.fixture
def private(monkeypatch):
    """An op that gives a tensor in a private format."""
    storages = {}

    def format_of(x):
        return FRACTAL_NZ if x.untyped_storage().data_ptr() in storages else ND

    def copy_(to, source):
        packed = type(source) is torch.Tensor and format_of(source) == FRACTAL_NZ
        return torch._C.TensorBase.copy_(to, source.flip(0) if packed else source)

    def pack(x):
        packed = x.flip(0)
        storages[packed.data_ptr()] = packed
        return packed

    test = DEVICE_TYPES["npu"].has_private_format
    monkeypatch.setitem(REGISTERED, "cpu", TorchDevice("cpu", None, None, "cpu", test))
    monkeypatch.setattr(torch.Tensor, "copy_", copy_)
    with torch.library._scoped_library("npu", "FRAGMENT") as library:
        library.define("get_npu_format(Tensor x) -> int")
        library.impl("get_npu_format", format_of, "CPU")
        library.define("pack(Tensor x) -> Tensor")
        library.impl("pack", pack, "CPU")
        library.impl("pack", torch.empty_like, "Meta")
        yield torch.ops.npu.pack


def test_a_private_result_of_an_op_is_converted(private):
    x = torch.arange(6.0)
    assert torch.equal(compiled(lambda x: private(x + 1) * x, strict=False)(x), (x + 1) * x)


def test_pytorch_runs_only_the_calls_that_have_a_private_input(private):
    def step(x, total):
        total.add_(x)

    fn, plain = compiled(step, strict=False), torch.zeros(6)
    packed = private(plain)
    for args, fused in (
        ((plain, plain + 1), True),
        ((packed, plain), False),
        ((plain, packed), False),
    ):
        with crossfuse.profile() as profile:
            fn(*args)
        assert bool(profile.launches) == fused
        assert ("private format" in str(profile.fallbacks)) != fused
    with pytest.raises(UnsupportedError, match="an input is in a private format"):
        compiled(lambda x: x + 1)(packed)
