"""Graphs of CUDA tensors, traced with fake ones. They are imported here, and never run."""

import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

from crossfuse.pytorch.translate.walk import translate

GPU = torch.device("cuda:0")


def imported(fn, *devices_and_shapes):
    with FakeTensorMode():
        args = [torch.empty(shape, device=device) for device, shape in devices_and_shapes]
        module = make_fx(fn, tracing_mode="fake")(*args)
    translated = translate(module, GPU, "cuda")
    return str(translated.graph), [fallback.op for fallback in translated.fallbacks]


def test_a_cpu_scalar_and_its_arithmetic_go_by_value():
    text, fallbacks = imported(lambda x, s: x * (s + 1).sqrt(), (GPU, (8,)), ("cpu", ()))
    assert (text.count("= input"), text.count("= scalar"), text.count("call")) == (1, 1, 0)
    assert not fallbacks


def test_a_cpu_scalar_is_updated_by_pytorch_after_what_reads_it():
    def fn(x, step):
        following = step + 1
        doubled = step * 2
        step.copy_(following)
        return x / following, doubled

    text, fallbacks = imported(fn, (GPU, (8,)), ("cpu", ()))
    assert "aten.mul" in text
    assert "aten.copy_" not in text  # It follows the whole graph.
    assert not fallbacks


def test_only_a_product_of_tensors_that_the_core_sees_is_pure():
    def fn(x):
        pairs = torch.view_as_complex(x.view(4, 2, 2))
        return torch.linalg.qr(x @ x), torch.poisson(x), pairs @ pairs.t()

    text, _ = imported(fn, (GPU, (4, 4)))
    calls = [line for line in text.splitlines() if "call(" in line]
    assert [line.split('"')[1] for line in calls if "pure" in line] == ["aten.mm.default"]
    assert sum("aten.mm" in line for line in calls) == 2


def test_transfers_run_in_pytorch():
    def fn(x, host):
        return (x.sin() + host.to(GPU)).cpu().cos()

    _, fallbacks = imported(fn, (GPU, (8,)), ("cpu", (8,)))
    assert fallbacks == ["aten._to_copy.default", "aten._to_copy.default", "aten.cos.default"]
