"""A gradient is eager's or an error, whatever happens around the forward that it belongs to.

Each scenario runs for three steps, with and without the shortcut that later steps may take.
"""

import pytest
import torch
import torch.nn.functional as F
from harness import agree, check, compiled, leaf
from torch.autograd import forward_ad, grad
from torch.utils.checkpoint import checkpoint

pytestmark = pytest.mark.usefixtures("shortcuts")
STEPS = range(3)


def budget(share):
    return torch._functorch.config.patch(activation_memory_budget=share)


def running_scale(x, scale):
    y = x / (scale.abs() + 1)
    scale.lerp_(x.detach(), 0.5)
    return y


def codebook(x, codes):
    nearest = (x.detach()[:, None] - codes).abs().argmin(1)
    loss = F.mse_loss(x, codes[nearest], reduction="sum")
    codes.mul_(0.5).index_add_(0, nearest, x.detach(), alpha=0.1)
    return loss


def halved_gain(x, gain):
    y = x * gain.clone()
    gain.mul_(0.5)
    return y


def queue(x, past):
    y = checkpoint(lambda a, b: (a * b).sin(), x[::2], past[1::2] + 0, use_reentrant=False)
    past.copy_(x.detach())
    return y


def accumulator_with_history(x, total):
    y = x * (total + 1)
    total.add_(x)
    return y


@pytest.mark.parametrize(
    "fn", [running_scale, codebook, halved_gain, queue, accumulator_with_history]
)
@pytest.mark.parametrize("share", [1.0, 0.0])
def test_the_backward_sees_a_buffer_as_the_forward_read_it(fn, share):
    def scenario(wrap):
        run, x, buffer, seen = wrap(fn), leaf(16), torch.randn(16), []
        for _ in STEPS:
            buffer = buffer.detach()
            seen += [*grad(run(x, buffer).sum() + run(x, buffer).sum(), x), buffer.clone()]
        return seen

    with budget(share):
        agree(scenario)


def test_a_modules_buffer_is_not_copied_whole_for_a_part_of_it():
    module = torch.nn.Module()
    module.table = torch.nn.Buffer(torch.randn(1000, 8))

    def fn(x, rows):
        y = x * module.table[rows]
        module.table.index_add_(0, rows, x.detach())
        return y

    y = compiled(fn)(leaf(2, 8), torch.tensor([3, 5]))
    assert sum(x.numel() for x in y.grad_fn.saved_tensors) == 16


@pytest.mark.parametrize(
    ("fn", "changed"),
    [
        (lambda x, w: x @ w, "input"),
        (lambda x, w: x[1:].t() @ w[1:], "input"),
        (lambda x, w: (x @ w).softmax(-1).flatten(), "result"),
        (lambda x, w: (x @ w).exp().t(), "result"),
        (lambda x, w: (x[None] @ w).sigmoid(), "result"),
    ],
)
def test_a_change_before_the_backward_is_noticed_or_harmless(fn, changed):
    run = compiled(fn)
    for _ in STEPS:
        x, w = torch.randn(4, 4), leaf(4, 4)
        seed = torch.randn(fn(x, w).shape)
        want = grad(fn(x, w), w, seed)
        grad(run(x, w), w, seed)
        y = run(x, w)
        (x if changed == "input" else y).add_(1)
        try:
            torch.testing.assert_close(grad(y, w, seed), want)
        except RuntimeError as error:
            assert "modified by an inplace operation" in str(error)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("fn", [lambda x, w: (x @ w).tanh().sum(), lambda x, w: (x * x * w).sum()])
def test_a_double_backward_is_refused_for_every_input(fn, dynamic):
    run, x, w = compiled(fn, dynamic=dynamic), leaf(4, 4), leaf(4, 4)
    for _ in STEPS:
        scaled = w * 2
        for target in (x, w, scaled):
            (slope,) = grad(run(x, scaled), x, create_graph=True)
            torch.testing.assert_close(slope, grad(fn(x, scaled), x)[0])
            with pytest.raises(RuntimeError, match="double backward"):
                grad(slope.square().sum() + target.sum(), target)
    with pytest.raises(RuntimeError, match="double backward"):
        torch.autograd.functional.hessian(lambda x: run(x, w), x)


@pytest.mark.parametrize("dynamic", [False, True])
def test_an_unused_result_sends_back_nothing(dynamic):
    def fn(x, w):
        left, right = (x * 1).chunk(2)
        return left * 2, right.sqrt(), x.log() * w

    def scenario(wrap):
        run, x, w = wrap(fn), torch.zeros(6, requires_grad=True), leaf(6)
        return [grad(run(x, w)[0].sum(), (x, w), allow_unused=True) for _ in STEPS]

    agree(scenario, dynamic=dynamic)


def test_autograd_sees_a_foreach_op_in_place():
    def fn(x):
        y = x * 3
        row = y[0]
        torch._foreach_mul_([y], 2)
        torch._foreach_mul_([y[1]], 5)
        return row, y

    check(fn, (leaf(2, 4),))


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_result_whose_elements_overlap_gets_a_gradient_for_each(dynamic):
    check(lambda x: (x * 2).unfold(1, 3, 1), (leaf(4, 6),), dynamic=dynamic)


def test_a_function_with_two_results_gets_zeros_for_the_unused_one():
    class Pair(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 2, x * 3

        @staticmethod
        def backward(ctx, first, second):
            return first + (second + 1)

    def scenario(wrap):
        run, x = wrap(lambda x: Pair.apply(x)), leaf(4)
        return [grad(run(x)[0].sum(), x) for _ in STEPS]

    agree(scenario)


@pytest.mark.parametrize("learns", [False, True])
def test_a_tangent_goes_through(learns):
    def scenario(wrap):
        run, x, w, seen = wrap(lambda x, w: x.tanh() * w), torch.randn(6), torch.randn(6), []
        w.requires_grad_(learns)
        with forward_ad.dual_level():
            for dual in (False, True, False, True):
                y = run(forward_ad.make_dual(x, torch.randn(6)) if dual else x, w)
                tangent = forward_ad.unpack_dual(y).tangent
                seen.append(tangent if tangent is None else tangent.detach().clone())
        return seen

    agree(scenario, strict=False)


@pytest.mark.parametrize(
    "fn", [lambda x: x.sin() * x, lambda x: (x.t().exp(), (x * 2).as_strided((2,), (2,)))]
)
def test_batched_gradients(fn):
    def scenario(wrap):
        run, x = wrap(fn), torch.randn(3, 4)
        jacobian = torch.autograd.functional.jacobian
        ways = run, lambda x: run(x)[0].sum(0)
        return [jacobian(way, x, vectorize=True) for _ in STEPS for way in ways]

    agree(scenario)


@pytest.mark.parametrize("share", [0.0, 0.3])
@pytest.mark.parametrize(
    "noisy",
    [
        lambda x: F.dropout(x, 0.5),
        lambda x: x * torch.randn(x.shape, device=x.device),
        lambda x: x * torch.randint_like(x, 9),
        lambda x: x * torch.randperm(256, device=x.device),
        lambda x: x * torch.poisson(x.detach() * 4),
    ],
)
def test_a_memory_budget_does_not_draw_again(noisy, share):
    run, x = compiled(noisy, strict=False), torch.ones(256, requires_grad=True)
    with budget(share):
        for _ in STEPS:
            y = run(x)
            torch.testing.assert_close(grad(y.sum(), x)[0], y.detach())


@pytest.mark.cpu
def test_compiled_autograd():
    def scenario(wrap):
        run, x, seen = wrap(lambda x: (x.sin() * x, x.exp())), leaf(5), []
        for _ in STEPS:
            x.grad, loss = None, run(x)[0].sum()
            with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
                loss.backward()
            seen.append(x.grad)
        return seen

    agree(scenario)


def test_a_view_of_a_parameter_is_written_through_detach():
    def fn(x):
        x.detach().neg_()
        return x * 2

    def scenario(wrap):
        w = leaf(4)
        y = wrap(fn)(w[1:])
        return y, w, grad(y.sum(), w)

    agree(scenario, strict=False)


def test_a_derivative_of_zero_gives_zeros_and_not_none():
    def scenario(wrap):
        x = leaf(4)
        return grad(wrap(lambda x: (x.sgn(), x * 2))(x)[0].sum(), x)

    agree(scenario, strict=False)


def test_a_gradient_with_a_history_is_laid_out_for_the_backward():
    def scenario(wrap):
        x, seed = leaf(3, 4), leaf(4, 3)
        return grad(wrap(lambda x: x.sin())(x), x, seed.t(), create_graph=True)

    agree(scenario)


def test_an_error_of_eagers_derivative_is_raised():
    y = compiled(torch.logaddexp, strict=False)(leaf(4), torch.ones(4, dtype=torch.bool))
    with pytest.raises(RuntimeError, match="Subtraction"):
        y.sum().backward()
