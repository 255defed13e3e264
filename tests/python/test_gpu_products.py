"""Who computes a GPU's products, and what decoding and attention cost by the simulator's counters.

test_simulated_cuda.py runs these in a process of their own. There each tensor is an allocation of
its own and the cache is small, so a large weight that is read twice counts twice.
"""

import json
import math
import os
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from harness import check, compiled, duplicate, leaf
from torch import nn
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import crossfuse
from crossfuse.pytorch import fused_attention
from crossfuse.pytorch.options import Options
from crossfuse.pytorch.trace import gpu_attention

pytestmark = pytest.mark.skipif(
    "simulated_torch" not in sys.modules or "CROSSFUSE_SIMULATE_PROFILE" not in os.environ,
    reason="needs the simulator's counters",
)
BF16, FULL = torch.bfloat16, pytest.mark.full
ROUGHLY = {"rtol": 3e-2, "atol": 3e-2}


def counted(work):
    """What `work` returns, and the counters of the device kernels that it ran."""
    log = Path(os.environ["CROSSFUSE_SIMULATE_PROFILE"])
    torch.cuda.synchronize()
    log.write_text("")
    result = work()
    torch.cuda.synchronize()
    kernels = [json.loads(line) for line in log.read_text().splitlines()]
    assert [(k["stack_bytes"], k["bank_conflicts"]) for k in kernels] == [(0, 0)] * len(kernels)
    return result, kernels


def traffic(kernels, way):
    return sum(kernel[way]["traffic_bytes"] for kernel in kernels)


def size(*tensors):
    return sum(x.nbytes for x in tensors)


def plain(inputs, outputs):
    return nn.Linear(inputs, outputs, bias=False)


class Int8Linear(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.register_buffer("weight", torch.randint(-127, 128, (outputs, inputs)).to(torch.int8))
        self.register_buffer("scale", (1 + torch.rand(outputs)) / (190 * inputs**0.5))

    def forward(self, x):
        return F.linear(x, self.weight.to(x.dtype)) * self.scale


class DecoderLayer(nn.Module):
    """Eight heads in two groups, with rotary positions and a static cache."""

    def __init__(self, linear, batch, width=512, length=256):
        super().__init__()
        self.norms = nn.ModuleList(nn.RMSNorm(width, 1e-5) for _ in range(2))
        self.q, self.k, self.v = (linear(width, heads * 64) for heads in (8, 2, 2))
        self.out, self.down = linear(width, width), linear(4 * width, width)
        self.gate, self.up = linear(width, 4 * width), linear(width, 4 * width)
        for name in ("keys", "values"):
            self.register_buffer(name, torch.randn(batch, 2, length, 64))

    def forward(self, x, position, cos, sin):
        h = self.norms[0](x)
        q, k, v = (f(h).unflatten(-1, (-1, 64)).transpose(1, 2) for f in (self.q, self.k, self.v))
        q, k = (t * cos + torch.cat([-t[..., 32:], t[..., :32]], -1) * sin for t in (q, k))
        self.keys.index_copy_(2, position, k)
        self.values.index_copy_(2, position, v)
        mask = torch.arange(self.keys.shape[2]) <= position[:, None]
        h = F.scaled_dot_product_attention(q, self.keys, self.values, mask, enable_gqa=True)
        x = x + self.out(h.transpose(1, 2).flatten(2))
        h = self.norms[1](x)
        return x + self.down(F.silu(self.gate(h)) * self.up(h))


@pytest.mark.parametrize(
    ("linear", "batch"),
    [(plain, 1), pytest.param(plain, 8, marks=FULL), pytest.param(Int8Linear, 1, marks=FULL)],
)
@torch.no_grad()
def test_a_decoder_layer_reads_its_weights_once_in_seven_device_kernels(linear, batch):
    layer = DecoderLayer(linear, batch).to(BF16)
    angles = torch.rand(64).to(BF16)
    args = torch.randn(batch, 1, 512).to(BF16), torch.tensor([200]), angles.cos(), angles.sin()
    got, kernels = counted(lambda: compiled(layer)(*args))
    caches = duplicate([layer.keys, layer.values])
    torch.testing.assert_close(got, layer(*args), **ROUGHLY)
    torch.testing.assert_close(caches, [layer.keys, layer.values], **ROUGHLY)
    assert len(kernels) <= 7
    assert traffic(kernels, "read") <= 1.05 * size(*layer.state_dict().values())
    assert traffic(kernels, "written") < size(layer.keys, layer.values) / 2


@torch.no_grad()
def test_int4_weights_are_unpacked_in_registers():
    def linear(x, packed, scale):
        codes = torch.stack([packed & 15, packed >> 4], -1).flatten(-2)
        return F.linear(x, ((codes.to(x.dtype) - 8) * scale).flatten(1))

    packed = torch.randint(0, 256, (1024, 16, 64), dtype=torch.uint8)
    args = torch.randn(1, 2048).to(BF16), packed, (torch.rand(1024, 16, 1) / 200).to(BF16)
    got, kernels = counted(lambda: compiled(linear)(*args))
    torch.testing.assert_close(got, linear(*args), **ROUGHLY)
    assert len(kernels) == 1
    assert traffic(kernels, "read") <= 1.05 * size(*args)
    assert traffic(kernels, "written") == size(got)


def capped_window(q, k, v):
    at = torch.arange(q.shape[2])
    gap = at[:, None] - at
    scores = (torch.tanh(q @ k.mT / 8 / 30) * 30).masked_fill((gap < 0) | (gap >= 40), -math.inf)
    return scores.softmax(-1, dtype=torch.float32).to(q.dtype) @ v


def causal(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


def flex(q, k, v):
    def capped(score, b, h, i, j):
        return torch.tanh(score / 3) * 3 + (j - i) / 64

    return flex_attention(q, k, v, capped, flex.mask)


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
@pytest.mark.parametrize(
    ("attend", "products"),
    [(capped_window, "auto"), pytest.param(causal, "generated", marks=FULL), (flex, "auto")],
)
def test_attention_and_its_gradients_store_no_scores_and_skip_masked_ones(attend, products):
    def window(b, h, i, j):
        return (j <= i) & (i - j < 40)

    flex.mask = create_block_mask(window, None, None, 384, 384, "cuda")
    operands = [leaf(1, 1, 384, 16, dtype=BF16) for _ in range(3)]
    seed = torch.randn(1, 1, 384, 16).to(BF16)

    def step(fn):
        output = fn(*operands)
        return output, *torch.autograd.grad(output, operands, seed)

    def written_out(q, k, v):
        i, j = torch.arange(384)[:, None], torch.arange(384)
        scores = torch.tanh(q.float() @ k.float().mT / 12) * 3 + (j - i) / 64
        return scores.masked_fill(~window(0, 0, i, j), -math.inf).softmax(-1).to(BF16) @ v

    got, kernels = counted(lambda: step(compiled(attend, products=products)))
    torch.testing.assert_close(got, step(written_out if attend is flex else attend), **ROUGHLY)
    assert traffic(kernels, "written") < 384 * 384
    # Nine products of 384 x 384 x 16 would be the least without skipping.
    assert 0 < sum(k["tensor_core_products"] for k in kernels) < 0.7 * 9 * 384 * 384 * 16


def test_attention_for_few_queries_has_eagers_masks_and_gradients():
    def attend(q, k, v, keep, bias):
        options = {"enable_gqa": True, "scale": 0.3}
        return [F.scaled_dot_product_attention(q, k, v, x, **options) for x in (keep, bias)]

    keep = torch.rand(2, 1, 3, 70) < 0.5
    keep[0, 0, 1] = False
    args = leaf(2, 4, 3, 16), leaf(2, 2, 70, 16), leaf(2, 2, 70, 8), keep, torch.randn(70)
    profile = check(attend, args, rtol=1e-4, atol=1e-5)
    assert {(x.op, x.generated) for x in profile.products} == {
        ("crossfuse.attention.default", True)
    }

    # Its operators also run where the whole graph is left to PyTorch.
    def step(output):
        return output, *torch.autograd.grad(output.square().sum(), args[:3])

    ours = fused_attention.ATTENTION(*args[:4], False, 0.3)[0]
    torch.testing.assert_close(step(ours), step(attend(*args)[0]), rtol=1e-4, atol=1e-5)


@torch.no_grad()
def test_the_libraries_keep_what_is_not_bound_by_memory():
    def model(few, some, many, weight, codes, image, taps):
        linears = [F.linear(x, w) for w in (weight, codes.to(BF16)) for x in (few, some, many)]
        return linears, F.conv2d(image, taps, groups=4)

    args = [torch.randn(rows, 64).to(BF16) for rows in (8, 32, 33, 48)]
    args += torch.ones(48, 64, dtype=torch.int8), torch.randn(1, 4, 6, 6), torch.randn(4, 1, 3, 3)
    with crossfuse.profile() as profile:
        got = compiled(model)(*args)
    torch.testing.assert_close(got, model(*args), **ROUGHLY)
    choices = [x.generated for x in profile.products]
    assert choices == [True, False, False, True, True, False, False]
    assert "up to 8 rows" in profile.products[1].reason
    assert "dequantized" in profile.products[4].reason


def test_long_attention_stays_with_pytorchs_fused_kernel():
    def targets(queries):
        def backend(module, _):
            gpu_attention.replace(module, Options())
            found.extend(node.target for node in module.graph.nodes)
            return module

        found, keys = [], torch.randn(1, 2, 40, 16).to(BF16)
        torch.compile(causal, backend=backend, dynamic=False)(keys[:, :, :queries], keys, keys)
        return found

    assert F.scaled_dot_product_attention in targets(9)
    assert F.scaled_dot_product_attention not in targets(8)
