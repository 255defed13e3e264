"""What eager refuses, a compiled function refuses too."""

import pytest
import torch
import torch.nn.functional as F
from harness import check, compiled, expressions, leaf

pytestmark = pytest.mark.cpu  # On a GPU most of these are assertions, which end the process.

REFUSED = expressions(
    "x, i",
    """F.smooth_l1_loss(x, x + 1, beta=-0.5); F.huber_loss(x, x + 1, delta=0); F.softshrink(x, -1)
    x.half().masked_fill(x > 0, -1e9); x.char().fill_(300); torch.full((3,), 1e9, dtype=torch.half)
    x.half().index_fill(0, i % 4, 1e9); F.pad(x.half(), (1, 1), value=1e9); i.softmax(0)
    x.half().masked_fill(x > 0, x.sum() * 0 + 1e9); x.bernoulli(1.5); torch.bernoulli(x + 9)
    x.clone().bernoulli_(x - 9); F.binary_cross_entropy(x + 9, x.sigmoid()); F.one_hot(i, 4)
    x[i][:1] + 1; F.embedding(i, x)[0]; (x.index_select(0, i), x + 1)[1]; x.index_fill(0, i, 1)
    (x.index_add(0, i, x[:2]), x + 1)[1]; (1 // (i - 7))[:1]; x.view(-1)[1:].add_(x.view(-1)[:-1])
    x.copy_(x.t()); x[0].expand(2, 4).add_(1); F.multi_margin_loss(x[:2], i)
    torch.func.grad(lambda x: F.cross_entropy(x[:2], i))(x)""",
)


@pytest.mark.parametrize("source", REFUSED)
def test_eagers_errors_are_raised(source):
    args = torch.randn(4, 4), torch.tensor([0, 7])
    with pytest.raises((RuntimeError, IndexError)) as eager:
        REFUSED[source](*args)
    with pytest.raises(IndexError if eager.type is IndexError else RuntimeError):
        compiled(REFUSED[source], strict=False)(*args)


def test_a_check_names_its_op_its_cause_and_the_users_line():
    def fn(p):
        return torch.bernoulli(p * 2)

    line = fn.__code__.co_firstlineno + 1
    message = f"bernoulli: a probability is not between 0 and 1, at test_errors.py:{line}"
    with pytest.raises(RuntimeError, match=message):
        compiled(fn)(torch.tensor([0.25, 0.75]))


def test_an_index_that_is_read_in_full_is_checked_only_there():
    def launches(fn):
        return check(fn, (torch.randn(9, 300), torch.randint(9, (300,)))).launches

    (whole,) = launches(lambda x, i: x[i].sin())
    assert whole.bytes_written == 300 * 300 * 4
    assert sum(x.bytes_written for x in launches(lambda x, i: x[i][:2].sin())) == 2 * 300 * 4 + 1


def test_the_forward_checks_labels_that_only_the_backward_needs():
    def fn(x, labels):
        F.cross_entropy(x, labels)
        return x * 2

    run = compiled(fn)
    for _ in range(2):
        run(leaf(2, 4), torch.tensor([0, 3])).sum().backward()
        with pytest.raises(IndexError):
            run(leaf(2, 4), torch.tensor([0, 7]))


@pytest.mark.parametrize(
    ("fn", "bad", "error"),
    [
        (lambda x, n: x.char().masked_fill(x > 0, n), 300, RuntimeError),
        (lambda x, n: torch.full_like(x, n, dtype=torch.uint8), 256, RuntimeError),
        (lambda x, n: x * (12 // (n - 9)), 9, ZeroDivisionError),
        (lambda x, n: x * (1 / (n - 9)), 9, ZeroDivisionError),
    ],
)
def test_a_number_that_goes_bad_on_a_later_call(fn, bad, error):
    run, x = compiled(fn, dynamic=True, strict=False), torch.randn(4)
    torch.testing.assert_close(run(x, 5), fn(x, 5))
    with pytest.raises(error):
        run(x, bad)
    torch.testing.assert_close(run(x, 6), fn(x, 6))


def test_an_error_from_pytorch_leaves_the_blocks_that_it_was_raised_in():
    def fn(x):
        with torch.no_grad(), torch.autocast("cpu"), torch.inference_mode():
            return F.smooth_l1_loss(x, x + 1, beta=-0.5)

    with pytest.raises(RuntimeError, match="beta") as held:
        compiled(fn, strict=False)(torch.randn(4))
    modes = (
        torch.is_grad_enabled(),
        torch.is_autocast_enabled("cpu"),
        torch.is_inference_mode_enabled(),
    )
    assert modes == (True, False, False), held
    torch.autocast_increment_nesting()
    assert torch.autocast_decrement_nesting() == 0
