"""Convolutions: eager's results and strides from generated kernels, and who computes them."""

import pytest
import torch
import torch.nn.functional as F
from harness import TENSORS, check, check_each, compiled, expressions, leaf
from torch import nn

import crossfuse

pytestmark = pytest.mark.skipif(TENSORS != "cpu", reason="the roundings are the CPU library's")
GENERATED = {"products": "generated"}
EXACT = {"rtol": 0, "atol": 0, **GENERATED}


def whole(*shape, dtype=torch.float32, limit=7):
    """Their sums are exact in f32 and not in 16 bits, so each rounding shows."""
    return torch.randint(-limit, limit + 1, shape).to(dtype)


def all_generated(profile):
    return bool(profile.products) and all(x.generated for x in profile.products)


PLAIN = """
    F.conv2d(x, w, b); F.conv2d(x, w, None, 2, 1); F.conv2d(x, w, b, (1, 3), (4, 0), (2, 1))
    F.conv2d(x, w[..., :1, :1], b); F.conv2d(x, w[..., :1, :1], b, 2, 1); F.conv2d(x, w, b, 3)
    F.conv2d(x, w[:, :6], b, 1, 1, 1, 2); F.conv2d(x, w[:12, :1], b[:12], 1, 1, 1, 12)
    F.conv2d(x, w[:12, :1], None, 2, 2, 2, 12); F.conv2d(x, w[:, :1], b, 2, 1, 1, 12)
    F.conv2d(x, w[:1], b[:1], padding="same"); F.conv1d(x[:, :, 0], w[:, :, 1], b, 2, 1)
    F.conv1d(x.flatten(2), w[:12, :1].flatten(2), None, 1, 4, 1, 12); F.conv2d(x[0], w)
    F.conv3d(x.unflatten(1, (3, 4)), w.unflatten(1, (3, 4))[:, :, :2], b, (1, 2, 1), 1)
    F.conv2d(x[:0], w, b)
"""
TRANSPOSED = """
    F.conv_transpose2d(x, w, b); F.conv_transpose2d(x, w, None, 2, 1, 1)
    F.conv_transpose2d(x, w[..., :2, :2], b, 2); F.conv_transpose2d(x, w, b, (4, 3), (3, 0))
    F.conv_transpose2d(x, w, b, (2, 1), 2, 1, 1, 2); F.conv_transpose2d(x, w[:, :8], b, 2, 0, 0, 3)
    F.conv_transpose2d(x, w[:, :1], b[:12], 1, 1, 0, 12)
    F.conv_transpose2d(x, w[:, :2], b, 2, 1, 1, 12)
    F.conv_transpose1d(x[:, :, 0], w[:, :, 1], b, 2)
"""


@pytest.mark.parametrize(
    ("dtype", "layout"),
    [
        (torch.float32, torch.contiguous_format),
        (torch.bfloat16, torch.channels_last),
        pytest.param(torch.float32, torch.channels_last, marks=pytest.mark.full),
        pytest.param(torch.float16, torch.contiguous_format, marks=pytest.mark.full),
        pytest.param(torch.float64, torch.contiguous_format, marks=pytest.mark.full),
    ],
    ids=str,
)
def test_every_form_rounds_as_eager_does(dtype, layout):
    x = whole(2, 12, 11, 13, dtype=dtype).contiguous(memory_format=layout)
    args = x, whole(24, 12, 3, 3, dtype=dtype), whole(24, dtype=dtype)
    assert all_generated(check_each(expressions("x, w, b", PLAIN), args, **EXACT))


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_many_channels_of_bfloat16_are_multiplied_in_pairs_where_the_processor_can(layout):
    forms = """
        F.conv2d(x, w, b, 1, 1)
        F.conv2d(x.relu(), w[:, :18], b, (2, 1), (0, 2), (1, 2), 2)
        F.conv2d(x[:, 1:18], w[:, :17], b)
        F.conv1d(x[:, 3:21].flatten(2), w[:, 1:19, 0], b, 3, 4)
    """
    shapes = (2, 36, 11, 13), (10, 36, 3, 3)
    x, w = (whole(*shape, dtype=torch.bfloat16).to(memory_format=layout) for shape in shapes)
    args = x, w, whole(10, dtype=torch.bfloat16)
    assert all_generated(check_each(expressions("x, w, b", forms), args, **EXACT))


def test_every_transposed_form():
    args = whole(2, 12, 5, 7), whole(12, 24, 3, 3), whole(24)
    assert all_generated(check_each(expressions("x, w, b", TRANSPOSED), args, **EXACT))


@pytest.mark.parametrize(
    "source",
    [
        "F.conv2d(x, w, b, (2, 1), 1)",
        "F.conv2d(x, w[:, :1], b, 1, 1, 1, 8)",
        "F.conv_transpose2d(x, w[:, :4], b, 2, 1, 1, 2)",
        pytest.param("F.conv1d(x[:, :, 0], w[:, :, 0], b, 3, 2, 2)", marks=pytest.mark.full),
        pytest.param("F.conv_transpose2d(x, w, None, 1, 0, 1, 1, 2)", marks=pytest.mark.full),
    ],
)
def test_gradients(source):
    args = [torch.randn(s, requires_grad=True) for s in ((2, 8, 9, 10), (8, 8, 3, 3), (8,))]
    table = expressions("x, w, b", source)
    assert all_generated(check_each(table, args, rtol=1e-4, atol=1e-4, **GENERATED))


def test_one_graph_serves_every_batch_and_image():
    def fn(x, w, d):
        x = F.max_pool2d(F.conv2d(x, w, None, 2, 1).relu(), 3, 1, 1)
        return F.conv_transpose2d(F.conv2d(x, d, None, 1, 1, 1, 16), w, None, 2, 1)

    w, d = nn.Parameter(whole(16, 4, 3, 3), False), nn.Parameter(whole(16, 1, 3, 3), False)
    calls = [(whole(n, 4, h, width), w, d) for n, h, width in ((2, 9, 31), (3, 20, 7), (5, 6, 18))]
    assert all_generated(check(fn, *calls, dynamic=True, **EXACT))


def test_a_value_that_is_not_finite_reaches_only_its_windows():
    x = whole(1, 8, 9, 9)
    x[0, 1, 4, 4], x[0, 2, 0, 8] = torch.nan, torch.inf
    table = expressions(
        "x, w",
        """F.conv2d(x, w, None, 2, 1); F.conv2d(x, w[:, :1], None, 1, 1, 1, 8)
        F.conv_transpose2d(x, w, None, 2)""",
    )
    check_each(table, (x, whole(8, 8, 3, 3)), **EXACT)


def test_a_block_keeps_its_channels_last_and_returns_eagers_strides():
    block = nn.Sequential(
        *(nn.Conv2d(8, 32, 1), nn.BatchNorm2d(32), nn.ReLU6()),
        *(nn.Conv2d(32, 32, 3, 1, 1, groups=32), nn.BatchNorm2d(32), nn.ReLU6()),
        *(nn.Conv2d(32, 8, 1), nn.BatchNorm2d(8)),
    )
    block.eval().requires_grad_(False)
    profile = check(lambda x: x + block(x), (torch.randn(2, 8, 14, 14),), **GENERATED)
    # One launch prepares the small tensors, and each convolution has its own.
    assert len(profile.launches) <= 4


def test_the_option_leaves_a_convolution_to_the_library():
    args = whole(2, 4, 6, 6), whole(8, 4, 3, 3)
    (product,) = check(F.conv2d, args, exact=True, products="library").products
    assert (product.m, product.n, product.k, product.generated) == (32, 8, 36, False)


def test_the_library_keeps_what_it_rounds_early_or_computes_faster():
    def fn(x, w):
        return F.conv_transpose2d(F.conv2d(x, w), w)

    args = whole(2, 4, 6, 6, dtype=torch.bfloat16), whole(8, 4, 3, 3, dtype=torch.bfloat16)
    plain, transposed = check(fn, args, exact=True, products="auto").products
    assert plain.generated
    assert transposed.reason == "eager rounds its partial results"

    result = compiled(F.conv2d, products="auto")(leaf(2, 4, 6, 6), leaf(8, 4, 3, 3))
    with crossfuse.profile() as profile:
        result.sum().backward()
    assert [x.generated for x in profile.products] == [False]
