"""Quantized linear layers: ATen's packed products, and the forms that torchao makes."""

import os
import subprocess
import sys

import pytest
import torch
from harness import DEVICE, TENSORS, check

pytestmark = pytest.mark.skipif(TENSORS != "cpu", reason="these are the CPU's ops")
aten = torch.ops.aten
FLOATS = [torch.float32, torch.bfloat16, torch.float16]


def check_generated(fn, *calls, **options):
    profile = check(fn, *calls, products="generated", **options)
    assert profile.products and all(x.generated for x in profile.products)
    return profile


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_int8_weights_are_scaled_before_the_rounding(dtype):
    weight = torch.randint(-128, 128, (40, 64), dtype=torch.int8)
    scales = (torch.randint(1, 8, (40,)) / 64).to(dtype)
    calls = [(torch.randint(-9, 10, (m, 64)).to(dtype), weight, scales) for m in (1, 19)]
    check_generated(lambda *args: aten._weight_int8pack_mm(*args), *calls, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("dtype", "n", "group"), list(zip(FLOATS, (176, 128, 16), (32, 128, 64), strict=True)), ids=str
)
def test_int4_weights_are_read_in_atens_layout(dtype, n, group):
    codes = torch.randint(16, (n, 256), dtype=torch.int32)
    packed = aten._convert_weight_to_int4pack_for_cpu(codes, 1)
    # Many of the weights need more bits than bfloat16 has.
    parameters = (torch.randint(-100, 100, (256 // group, n, 2)) / 64).to(dtype)

    def fn(x):
        return aten._weight_int4pack_mm_for_cpu(x, packed, group, parameters)

    calls = [(torch.randint(-4, 5, (m, 256)).to(dtype),) for m in (1, 21)]
    check_generated(fn, *calls, rtol=0, atol=0)


@pytest.mark.full
@pytest.mark.parametrize("capability", ["default", "avx2"])
def test_int4_weights_follow_atens_capability(capability):
    command = [sys.executable, "-m", "pytest", "-q", __file__, "-k", "in_atens_layout"]
    subprocess.run(command, env=os.environ | {"ATEN_CPU_CAPABILITY": capability}, check=True)


@pytest.mark.parametrize(
    ("offset", "factor", "dim", "reads"),
    [(128, 128, 0, 1), (127, 128, 0, 2), (128, 64, 0, 2), (128, 128, 1, 2)],
)
def test_an_offset_that_cancels_costs_no_second_read_of_the_weight(offset, factor, dim, reads):
    def fn(a, b):
        product = torch._int_mm((a.to(torch.int32) + offset).to(torch.uint8), b)
        return product - b.sum(dim=dim, keepdim=True, dtype=torch.int32) * factor

    a, b = (torch.randint(-128, 128, (64, 64), dtype=torch.int8) for _ in range(2))
    profile = check_generated(fn, (a, b))
    assert any("sum" in launch.name for launch in profile.launches) == (reads == 2)


def _torchao_config(form):
    ao = pytest.importorskip("torchao.quantization")
    if form == "int4":
        prototype = pytest.importorskip("torchao.prototype.quantization.int4.inference_workflow")
        return prototype.PrototypeInt4WeightOnlyConfig(group_size=32, set_inductor_config=False)
    groups = ao.PerGroup(32)
    return {
        "int8": ao.Int8WeightOnlyConfig(set_inductor_config=False),
        "int8_groups": ao.Int8WeightOnlyConfig(granularity=groups, set_inductor_config=False),
        "int8_dynamic": ao.Int8DynamicActivationInt8WeightConfig(set_inductor_config=False),
        "intx": ao.IntxWeightOnlyConfig(torch.int4, groups),
        "intx_dynamic": ao.Int8DynamicActivationIntxWeightConfig(torch.int4, groups),
    }[form]


@pytest.mark.parametrize("dtype", FLOATS[:2], ids=str)
@pytest.mark.parametrize(
    "form", ["int8", "int8_groups", "int8_dynamic", "int4", "intx", "intx_dynamic"]
)
def test_torchao_layers(form, dtype):
    config = _torchao_config(form)
    layer = torch.nn.Linear(256, 144, dtype=dtype).requires_grad_(False)
    sys.modules["torchao.quantization"].quantize_(layer, config)
    calls = [(torch.randn(shape).to(dtype),) for shape in ((1, 256), (2, 9, 256))]
    # In bfloat16, a sum in another order may round the other way before the bias is added.
    tolerance = {"rtol": 2**-7, "atol": 2**-7} if dtype == torch.bfloat16 else {}
    with torch.no_grad():
        profile = check_generated(layer, *calls, **tolerance)
    if DEVICE == "cpu:0":  # The result is all that is large: no dequantized weight is stored.
        assert sum(x.bytes_written for x in profile.launches) < 144 * 256 * dtype.itemsize
