"""Calls that may go around AOTAutograd's wrappers do the same as those that go through them."""

import gc
import weakref

import pytest
import torch
from harness import DEFAULTS, check, compiled, is_direct, leaf, tensors
from torch.utils.checkpoint import checkpoint

from crossfuse.errors import Error

pytestmark = pytest.mark.usefixtures("shortcuts")


def warmed(fn, *args):
    """After two steps. The first compiles the backward, and so goes through the wrappers."""
    run = compiled(fn)
    for step in range(2):
        first = tensors(run(*args))[0]
        assert is_direct(first) == (DEFAULTS["shortcuts"] and step > 0)
        first.sum().backward()
    return run


def layer(x):
    return (x @ x).sin() * x


def test_gradients_may_be_missing_or_lie_in_any_way():
    def fn(x, w):
        return (x * w).tanh(), x.exp().t() * 2, x > 0, x.detach() + 1

    x, w = leaf(3, 5), leaf(5)
    run = warmed(fn, x, w)
    for seed in (torch.randn(5, 3).t(), torch.randn(5).expand(3, 5), torch.randn(3, 10)[:, ::2]):
        got, want = run(x, w), fn(x, w)
        assert [y.requires_grad for y in got] == [True, True, False, False]
        torch.testing.assert_close(*(torch.autograd.grad(y[0], (x, w), seed) for y in (got, want)))


def test_an_output_that_is_a_view_may_be_changed_in_place():
    def fn(x):
        return x.sin().view(-1)

    x = leaf(3, 5)
    got, want = warmed(fn, x)(x), fn(x)
    torch.testing.assert_close(*(torch.autograd.grad(y.mul_(3).sum(), x) for y in (got, want)))


def test_changing_what_was_saved_is_an_error():
    x = leaf(4, 4)
    y = warmed(layer, x)(x)
    with torch.no_grad():
        x += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_an_updated_buffer_changes_its_version():
    def fn(x, count):
        count += 1
        return x.sin()

    x, count = leaf(4), torch.zeros(())
    run = warmed(fn, x, count)
    version = count._version
    run(x, count)
    assert (count.item(), count._version) == (3, version + 1)


def test_a_graph_is_kept_only_if_asked():
    x = leaf(4, 4)
    loss, want = warmed(layer, x)(x).sum(), torch.autograd.grad(layer(x).sum(), x)
    for retain in (True, False):
        torch.testing.assert_close(torch.autograd.grad(loss, x, retain_graph=retain), want)
    with pytest.raises(RuntimeError, match="second time"):
        loss.backward()


def test_a_double_backward_is_an_error():
    x = leaf(4, 4)
    (gradient,) = torch.autograd.grad(warmed(layer, x)(x).sum(), x, create_graph=True)
    torch.testing.assert_close((gradient,), torch.autograd.grad(layer(x).sum(), x))
    with pytest.raises(RuntimeError, match="double backward"):
        torch.autograd.grad(gradient.square().sum() + x.sum(), x)


def test_a_backward_refuses_a_determinism_that_came_later(shortcuts):
    x = leaf(4, 4)
    loss = warmed(layer, x)(x).sum()
    torch.use_deterministic_algorithms(True)
    try:
        with pytest.raises(
            Error if shortcuts else RuntimeError, match="use_deterministic_algorithms"
        ):
            loss.backward()
    finally:
        torch.use_deterministic_algorithms(False)


def test_autocast_is_not_applied_twice():
    def fn(x):
        with torch.autocast(x.device.type, enabled=False):
            y = x @ x
        return y * (x @ x)

    x = leaf(4, 4)
    with torch.autocast(x.device.type, torch.bfloat16):
        torch.testing.assert_close(warmed(fn, x)(x), fn(x))
        check(fn, (x.detach(),))


def test_an_outer_checkpoint_may_recompute_by_either_way():
    def twice(fn, x):
        return checkpoint(fn, checkpoint(fn, x, use_reentrant=False), use_reentrant=False).sum()

    x, run = leaf(4, 4), compiled(layer)
    want = torch.autograd.grad(twice(layer, x * 1), x)
    for _ in range(3):
        torch.testing.assert_close(torch.autograd.grad(twice(run, x * 1), x), want)


def test_an_input_with_no_gradient_is_not_walked_through():
    x, w = leaf(4), leaf(4)
    stale = w.sin()
    stale.sum().backward()
    run = compiled(lambda x, y: x * y.detach())
    for _ in range(3):
        run(x, stale).sum().backward()
    torch.testing.assert_close(torch.autograd.grad(run(x, stale).sum(), x)[0], stale)


def test_a_dropped_output_is_freed_at_once():
    x = leaf(4, 4)
    run = warmed(lambda x: (x @ x).exp(), x)
    gc.disable()
    try:
        y = run(x)
        reference = weakref.ref(y)
        del y
        assert reference() is None
    finally:
        gc.enable()
