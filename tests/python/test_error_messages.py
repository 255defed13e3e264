"""A bad index or an integer division by zero names the op, the value, the size and the line."""

import re

import pytest
import torch
import torch.nn.functional as F
from harness import compiled

pytestmark = pytest.mark.cpu


def raises(message, fn, line=1):
    """`line` counts from the first of the function."""
    where = f"test_error_messages.py:{fn.__code__.co_firstlineno + line}"
    return pytest.raises(IndexError, match=f"^{re.escape(f'{message}, at {where}')}")


@pytest.mark.parametrize("dynamic", [False, True])
def test_each_check_of_a_kernel_has_its_own_error(dynamic):
    table, x = torch.nn.Embedding(10, 3), torch.randn(4, 3)

    def fn(tokens, rows, count):
        embedded = table(tokens)
        picked = x[rows]
        return embedded + picked + (6 // count)[:, None]

    run, good = compiled(fn, dynamic=dynamic), torch.tensor([[1, 2], [-4, 3], [1, 2]])
    with raises("embedding: index 12 is out of range for size 10", fn):
        run(torch.tensor([1, 12]), good[1], good[2])
    for index in (-9, -5, 4, 2**63 - 1, -(2**63)):
        with raises(f"index: index {index} is out of range for size 4", fn, 2):
            run(good[0], torch.tensor([0, index]), good[2])
    with raises("floor_divide: integer division by zero", fn, 3):
        run(good[0], good[1], torch.tensor([1, 0]))
    torch.testing.assert_close(run(*good), fn(*good))


def test_a_decomposed_op_keeps_its_name():
    def fn(x, labels):
        return F.nll_loss(x, labels)

    with raises("nll_loss_forward: index 7 is out of range for size 4", fn):
        compiled(fn)(torch.randn(2, 4, requires_grad=True), torch.tensor([0, 7]))


def test_a_write_in_place_names_its_line():
    def fn(cache, at, new):
        cache[at] = new

    with raises("index_put: index -7 is out of range for size 5", fn):
        compiled(fn)(torch.zeros(5), torch.tensor([-7]), torch.ones(1))
