"""Backward graphs, autocast and dropout."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from harness import TENSORS, check, compiled, leaf

import crossfuse

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


def backward_launches(fn, *args):
    result = compiled(fn)(*args)
    with crossfuse.profile() as profile:
        result.backward(torch.ones_like(result))
    return len(profile.launches)


def test_a_broadcast_operand_gets_a_summed_gradient_at_each_size():
    calls = (leaf(3, 4, 6), leaf(6)), (leaf(2, 5, 8), leaf(8))
    check(lambda x, y: (x + y).relu(), *calls, dynamic=True)


@pytest.mark.parametrize(("alpha", "launches"), [(1.0, 0), (2.0, 1)])
def test_the_gradient_of_a_sum_is_computed_only_if_it_is_scaled(alpha, launches):
    x, y = leaf(4, 3), leaf(4, 3)
    assert backward_launches(lambda x, y: torch.add(x, y, alpha=alpha) + 1.0, x, y) == launches
    assert (x.grad.unique().tolist(), y.grad.unique().tolist()) == ([1], [alpha])


def test_each_gradient_has_the_type_of_its_input():
    pairs = [[leaf(4, 3, dtype=d) for d in pair] for pair in itertools.combinations(FLOATS, 2)]
    check(lambda pairs: [x + y + y + y + 1.0 for x, y in pairs], (pairs,))


def test_gradients_of_activations():
    def program(x, y, shift):
        return F.gelu(x) * 2.0, F.softplus(y * 15) - shift

    check(program, (leaf(40, 33), leaf(40, 33), 0.69), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("dtype", FLOATS[:2], ids=str)
def test_autocast_chooses_eagers_types_in_both_directions(dtype):
    def program(x, y, weight):
        with torch.autocast(TENSORS, dtype):
            product = ((x * 2.0).softmax(-1) * 3.0) @ weight
            return product, ((y * 2.0).softmax(-1) * 3.0).softmax(-1) * 4.0

    args = leaf(8, 4, dtype=dtype), leaf(8, 4, dtype=dtype), leaf(4, 4)
    tolerance = 8 * torch.finfo(dtype).eps
    check(program, args, rtol=tolerance, atol=tolerance)


def test_dropout_that_drops_nothing_is_exact_in_both_directions():
    def program(x, y):
        idle = F.dropout(x, 0.15, training=False) + 1.0
        return idle, F.dropout(x, 0.0) * 2.0, F.dropout(y.softmax(-1), 0.0)

    check(program, (leaf(5, 4, 8), leaf(5, 4, 8)))


@pytest.mark.parametrize("with_gradient", [False, True])
def test_dropout_drops_its_share_and_scales_the_rest(with_gradient):
    chances = [0.0, 0.15, 0.5, 0.85, 1.0]
    inputs = [(torch.rand(256, 256) + 1).requires_grad_(with_gradient) for _ in chances]
    run = compiled(lambda inputs: [F.dropout(x, chances[i]) * 2.0 for i, x in enumerate(inputs)])
    outputs = run(inputs)
    if with_gradient:
        sum(y.sum() for y in outputs).backward()
    for chance, x, y in zip(chances, inputs, outputs, strict=True):
        assert (y == 0).float().mean().item() == pytest.approx(chance, abs=0.01)
        factor = (y != 0) * (2 / (1 - chance) if chance < 1 else 0.0)
        torch.testing.assert_close(y, x * factor)
        if with_gradient:
            torch.testing.assert_close(x.grad, factor)


def test_random_ops_advance_the_generator_and_repeat_with_its_seed():
    def program(x, shift):
        return F.dropout(F.dropout(x + 1.0, 0.5) + 1.0, 0.5), torch.rand_like(x) + shift

    def two_calls():
        torch.manual_seed(5)
        return [run(torch.ones(10000), 0.6) for _ in range(2)]

    run = compiled(program)
    (dropped, noise), second = calls = two_calls()
    torch.testing.assert_close(two_calls(), calls, rtol=0, atol=0)
    assert not any(map(torch.equal, calls[0], second))
    # With one mask for both dropouts, no element would be dropped by the first alone.
    assert (dropped == 2).float().mean().item() == pytest.approx(0.25, abs=0.02)
    noise = noise.cpu()
    assert [noise.min(), noise.mean(), noise.max()] == pytest.approx([0.6, 1.1, 1.6], abs=0.02)
