"""Offloaded graphs stay on the device, which here is OpenCL's: what is copied, and when."""

import gc

import pytest
import torch
import torch.nn.functional as F
from harness import compiled
from torch import nn

import crossfuse
from crossfuse._devices import find_device
from crossfuse.pytorch.freezing import copies
from crossfuse.pytorch.run import target

pytestmark = pytest.mark.cpu
DEVICE = "opencl:0"


@pytest.fixture(autouse=True)
def needs_opencl():
    try:
        find_device(DEVICE)
    except crossfuse.Error as problem:
        pytest.skip(str(problem))


class Block(nn.Module):
    def __init__(self, width=32, heads=2):
        super().__init__()
        self.heads = heads
        self.first, self.second = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)

    def forward(self, x):
        q, k, v = self.qkv(self.first(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.second(x))))


class Scaled(nn.Module):
    def __init__(self, fn=lambda m, x: x * m.weight + m.shift):
        super().__init__()
        self.fn, self.weight = fn, nn.Parameter(torch.randn(8))
        self.register_buffer("shift", torch.randn(2, 8))

    def forward(self, x):
        return self.fn(self, x)


def sizes(*tensors):
    return sorted(x.nbytes for x in tensors)


def moved(fn, eager, x):
    """The sizes of the copies to the device and of those from it, in a call that is right."""
    with torch.no_grad():
        with crossfuse.profile() as p:
            got = fn(x)
        torch.testing.assert_close(got, eager(x))
    assert {launch.device for launch in p.launches} == {DEVICE}
    assert all(product.generated for product in p.products)
    return [sorted(c.bytes for c in p.copies if c.to_device == way) for way in (True, False)]


def test_a_transformer_block_makes_one_copy_for_each_input_and_output():
    block, x = Block().eval(), torch.randn(2, 24, 32)
    everything = [sizes(x, *block.parameters()), sizes(x)]
    plain, frozen = (compiled(block, device=DEVICE, freezing=way) for way in (False, True))
    assert [moved(plain, block, x) for _ in range(2)] == [everything] * 2
    assert [moved(frozen, block, x) for _ in range(2)] == [everything, [sizes(x), sizes(x)]]
    block.up.weight.data.mul_(3)
    assert moved(plain, block, x) == everything


@pytest.mark.full
def test_a_backward_stays_on_the_device_too():
    block, x = Block(), torch.randn(2, 24, 32)
    want = torch.autograd.grad(block(x).square().sum(), [*block.parameters()])
    loss = compiled(block, device=DEVICE)(x).square().sum()
    with crossfuse.profile() as p:
        got = torch.autograd.grad(loss, [*block.parameters()])
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)
    assert p.products and all(product.generated for product in p.products)
    assert sorted(c.bytes for c in p.copies if not c.to_device) == sizes(*want)


def test_a_frozen_tensor_goes_over_again_when_it_is_seen_to_change():
    layer, other, x = Scaled(), Scaled(), torch.randn(3, 2, 8)
    frozen = compiled(layer, device=DEVICE, freezing=True)
    assert moved(frozen, layer, x)[0] == sizes(x, layer.weight, layer.shift)
    layer.shift.add_(1)
    assert moved(frozen, layer, x)[0] == sizes(x, layer.shift)
    layer.weight.data = torch.randn(8)
    assert moved(frozen, layer, x)[0] == sizes(x, layer.weight)
    twin = compiled(other, device=DEVICE, freezing=True)
    assert moved(twin, other, x)[0] == sizes(x, other.weight, other.shift)
    assert moved(frozen, layer, x)[0] == sizes(x)
    x.data.add_(1)
    assert moved(frozen, layer, x)[0] == sizes(x)
    # A graph for other sizes finds them there.
    assert moved(frozen, layer, x[:2])[0] == sizes(x[:2])


def test_what_freezing_computes_stays_and_its_sources_do_not():
    layer, x = Scaled(lambda m, x: x * (m.shift * m.weight).sum(0)), torch.randn(3, 2, 8)
    frozen = compiled(layer, device=DEVICE, freezing=True)
    moved(frozen, layer, x)
    assert moved(frozen, layer, x) == [sizes(x), sizes(x)]
    assert copies._frozen[layer.shift] is None


def test_a_buffer_whose_writes_are_not_counted_goes_over_each_time():
    with torch.inference_mode():
        layer, x = Scaled(), torch.randn(3, 2, 8)
        frozen = compiled(layer, device=DEVICE, freezing=True)
        moved(frozen, layer, x)
        layer.shift.add_(1)
        assert moved(frozen, layer, x)[0] == sizes(x, layer.shift)


def test_the_copies_go_with_the_module():
    gc.collect()
    layer, before = Scaled(), len(copies._frozen)
    moved(compiled(layer, device=DEVICE, freezing=True), layer, torch.randn(3, 2, 8))
    assert len(copies._frozen) == before + 2
    del layer
    gc.collect()
    assert len(copies._frozen) == before


def test_opencl_is_used_only_if_it_is_named():
    assert "opencl" not in {registered.plugin for registered in target.DEVICE_TYPES.values()}
    report = crossfuse.explain(lambda x: x.sin() + 1, torch.randn(8))
    assert [launch.device for launch in report.launches] == ["cpu:0"]
    plugins = [device.id.partition(":")[0] for device in crossfuse.devices()]
    assert plugins.index("cpu") < plugins.index("opencl")


@pytest.mark.full
def test_explain_and_compare_take_an_offloaded_model():
    model, x = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8)), torch.randn(4, 8)
    report = crossfuse.explain(model, x, options={"device": DEVICE})
    assert {(k.launch.device, k.roofline_share > 0) for k in report.kernels} == {(DEVICE, True)}
    assert crossfuse.compare(model, x, options={"device": DEVICE}).agrees
