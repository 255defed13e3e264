"""Layer, batch and instance norm: results, statistics and gradients."""

import copy
import itertools

import pytest
import torch
import torch.nn.functional as F
from harness import TENSORS, check, compiled, leaf

FULL = pytest.mark.full
DTYPES = [torch.float32, torch.float16, torch.bfloat16]
# Eager rounds between the steps of these norms, and adds in another order.
TOLERANCE = {
    torch.float32: {"rtol": 1e-4, "atol": 1e-4},
    torch.float16: {"rtol": 4e-3, "atol": 4e-3},
    torch.bfloat16: {"rtol": 3e-2, "atol": 3e-2},
}


def test_layer_norm_gradients_with_and_without_each_parameter():
    def program(x, weight, bias):
        choices = itertools.product((weight, None), (bias, None))
        return [F.layer_norm(x, (2, 3, 5), w, b, 3e-5).relu() for w, b in choices]

    check(program, (leaf(4, 2, 3, 5), leaf(2, 3, 5), leaf(2, 3, 5)), **TOLERANCE[torch.float32])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_layer_norm_and_its_statistics_over_each_count_of_dims(dtype):
    def program(x, parameters):
        x = x.relu()
        affine = [torch.native_layer_norm(x, w.shape, w, b, 1e-5) for w, b in parameters]
        return affine, [
            torch.native_layer_norm(x, w.shape, None, None, 1e-5) for w, _ in parameters
        ]

    x = torch.randn(3, 10, 7, 13).to(dtype)
    parameters = [torch.randn(2, *x.shape[first:]).to(dtype).unbind() for first in (1, 2, 3)]
    assert len(check(program, (x, parameters), **TOLERANCE[dtype]).launches) <= 3


SMALL = [(6, 67, 9), (3, 5, 2, 4, 3)]
WIDE = [(100, 457, 100), (21, 1024, 5, 5), (3, 4096, 3, 3, 3), (64, 67, 64, 64)]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("shapes", [SMALL, pytest.param(WIDE, marks=FULL)], ids=["small", "wide"])
def test_batch_and_instance_norm_update_running_statistics(dtype, shapes):
    def program(cases):
        return [
            (F.batch_norm(x, *batch, training=True).relu(), F.instance_norm(x, *instance).relu())
            for x, batch, instance in cases
        ]

    def statistics(shape):
        return torch.randn(shape[1]), torch.rand(shape[1]) + 0.5

    cases = [((torch.randn(s) + 1).to(dtype), statistics(s), statistics(s)) for s in shapes]
    check(program, (cases,), **TOLERANCE[dtype])


def test_softmax_feeding_a_batch_norm_over_other_dims():
    def program(x, y, mean, variance):
        return F.batch_norm((x + y).softmax(0) + y, mean, variance, training=True)

    args = *torch.randn(2, 6, 7, 8), torch.randn(7), torch.rand(7)
    assert len(check(program, args).launches) <= 3


def assert_trains_as_eager(model, inputs, **tolerance):
    """Compares the results, gradients and state of two steps."""

    def steps(module, run):
        seen = []
        for step in range(2):
            leaves = [(x + step).requires_grad_() for x in inputs]
            outputs = run(*leaves)
            torch.manual_seed(step)
            torch.autograd.backward(outputs, [torch.randn(y.shape).to(y.dtype) for y in outputs])
            seen.append((outputs, [x.grad for x in leaves]))
        return seen, [p.grad for p in module.parameters()], module.state_dict()

    twin = copy.deepcopy(model)
    torch.testing.assert_close(steps(twin, compiled(twin)), steps(model, model), **tolerance)


class EveryBatchNorm(torch.nn.ModuleList):
    """With and without parameters, running statistics and training."""

    def __init__(self, channels, settings):
        super().__init__(
            torch.nn.BatchNorm2d(channels, affine=affine, track_running_stats=tracks).train(trains)
            for affine, tracks, trains in settings
        )

    def forward(self, *inputs):
        return [norm(x * 2.0) for norm, x in zip(self, inputs, strict=True)]


SETTINGS = list(itertools.product([True, False], repeat=3))


@pytest.mark.parametrize(
    ("shape", "dtype", "settings"),
    [
        ((7, 19, 3, 3), torch.float32, [SETTINGS[i] for i in (0, 1, 6)]),
        pytest.param((4, 8, 5, 5), torch.float16, SETTINGS, marks=FULL),
        pytest.param((2, 4, 1, 1), torch.float32, SETTINGS, marks=FULL),
        pytest.param((2, 89, 8, 8), torch.float32, SETTINGS, marks=FULL),
        pytest.param((16, 32, 17, 17), torch.float32, SETTINGS, marks=FULL),
    ],
)
def test_batch_norm_modules_in_every_mode(shape, dtype, settings):
    inputs = [torch.randn(shape).to(dtype) for _ in settings]
    tolerance = 1e-3 if dtype == torch.float32 else 2e-2
    model = EveryBatchNorm(shape[1], settings).to(dtype)
    assert_trains_as_eager(model, inputs, rtol=tolerance, atol=tolerance)


class ResidualNorms(torch.nn.ModuleList):
    def forward(self, x, y):
        with torch.autocast(TENSORS, torch.bfloat16):
            normalized = self[0](x)
            return (normalized + self[1](y)).relu(), (normalized + y).relu()


def test_batch_norms_joined_by_a_residual_under_autocast():
    model = ResidualNorms(torch.nn.BatchNorm2d(4) for _ in range(2))
    assert_trains_as_eager(model, list(torch.randn(2, 3, 4, 2, 5)), **TOLERANCE[torch.float32])
