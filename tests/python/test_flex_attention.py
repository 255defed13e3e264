"""flex_attention: eager's results from generated kernels."""

import math
from unittest import mock

import pytest
import torch
from harness import agree, check, check_each, leaf
from torch.nn.attention import flex_attention as flex
from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention

pytestmark = [
    pytest.mark.cpu,
    pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile"),
]
FLOAT32 = {"rtol": 1e-4, "atol": 1e-5, "products": "generated"}
BFLOAT16 = FLOAT32 | {"rtol": 2e-2, "atol": 2e-2}


def operands(queries=40, keys=150, dtype=torch.float32):
    shapes = (4, queries, 16), (2, keys, 16), (2, keys, 8)
    return [torch.randn(2, *shape).to(dtype) for shape in shapes]


def attend(q, k, v, *args, **options):
    return flex_attention(q, k, v, *args, enable_gqa=True, **options)


def window(b, h, i, j):
    """The first rows have no key."""
    return (j < i - 2) & (i - j < 20)


@pytest.mark.full
def test_every_form():
    slopes, table, documents = torch.rand(4), torch.randn(200, 4), torch.arange(150) // 16
    lengths = torch.tensor([150, 7])
    masks = [
        create_block_mask(mask_mod, 2, None, 40, 150, "cpu", BLOCK_SIZE=32)
        for mask_mod in (
            window,
            lambda b, h, i, j: (documents[i] == documents[j]) & (j < lengths[b]),
        )
    ]
    aux = AuxRequest(lse=True)

    def capped(score, b, h, i, j):
        return torch.tanh(score / 3) * 3 + slopes[h] * (j - i)

    def biased(score, b, h, i, j):
        return torch.where(j % 3 == b, -math.inf, score + table[i - j + 149, h] + table[0, 1])

    forms = {
        "plain": attend,
        "scaled": lambda *x: attend(*x, capped, scale=0.7),
        "biased": lambda *x: attend(*x, biased),
        "window": lambda *x: attend(*x, block_mask=masks[0], return_aux=aux),
        "documents": lambda *x: attend(*x, capped, masks[1]),
        "no score": lambda *x: attend(*x, lambda s, b, h, i, j: (j - i) * 0.1),
        "one cache": lambda q, k, v: attend(q, k[:1], v[:1], None, masks[0]),
        "one query": lambda q, k, v: attend(q[:, :, :1], k, v),
        "strides": lambda q, k, v: attend(q.transpose(1, 2).contiguous().transpose(1, 2), k, v),
    }
    profile = check_each(forms, operands(), **FLOAT32)
    assert all(x.generated for x in profile.products)


def test_a_score_is_modified_in_float32():
    def fn(q, k, v):
        def large(score, b, h, i, j):
            return torch.nn.functional.softplus(score + 1000) - torch.where(j > i, score, 1000.7)

        return attend(q, k, v, large, return_aux=AuxRequest(lse=True))

    check(fn, operands(dtype=torch.bfloat16), **BFLOAT16)
    with torch.autocast("cpu"):
        check(fn, operands(), **BFLOAT16)


@pytest.mark.full
@pytest.mark.parametrize("products", ["generated", "library"])
def test_a_block_mask_may_be_made_inside_and_change_its_size(products):
    def fn(q, k, v):
        mask = create_block_mask(window, None, None, q.shape[2], k.shape[2], q.device)
        return attend(q, k, v, block_mask=mask), mask.kv_num_blocks

    options = FLOAT32 | {"products": products}
    check(fn, operands(), operands(140, 30), dynamic=None, strict=False, **options)


@pytest.mark.full
def test_a_captured_tensor_may_change():
    def scenario(wrap):
        args, offset = operands(), torch.tensor(0)
        mask = create_block_mask(lambda b, h, i, j: j <= i + offset, None, None, 40, 150, "cpu")
        fn = wrap(lambda *x: attend(*x, block_mask=mask))
        return [fn(*args) for _ in range(2) if offset.add_(30)]

    agree(scenario, **FLOAT32)


def test_gradients():
    mask = create_block_mask(window, None, None, 40, 150, "cpu")

    def fn(q, k, v, table, weight):
        def modify(score, b, h, i, j):
            # Where the mask hides it, the derivative may be infinite.
            return score / (i - j) * 9 + table[i - j + 149] * weight[h]

        output, aux = attend(q, k, v, modify, mask, return_aux=AuxRequest(lse=True))
        return output, aux.lse[:, :, 3:]

    args = [x.requires_grad_() for x in operands()] + [leaf(200), leaf(4)]
    # PyTorch's front end takes gradients of the operands only on other devices.
    with mock.patch.object(flex, "_validate_device", lambda *_: None):
        check(fn, args, **FLOAT32)
