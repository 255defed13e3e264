"""Attention in any form keeps nothing of the scores' size for its backward."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from harness import check, compiled, leaf

pytestmark = pytest.mark.cpu
OPTIONS = {"products": "generated"}
LENGTH, WIDTH = 96, 8


def gaps(q):
    at = torch.arange(q.shape[-2])
    return at[:, None] - at


def capped_window(q, k, v, table):
    scores = torch.tanh(q @ k.mT / 8) * 8
    scores = scores.masked_fill((gaps(q) < 0) | (gaps(q) >= 20), -math.inf)
    return scores.softmax(-1, dtype=torch.float32).to(q.dtype) @ v


def alibi(q, k, v, table):
    bias = table[0, :, None, None] * gaps(q)
    return torch.baddbmm(bias, q[0], k[0].mT, alpha=0.3).softmax(-1) @ v[0]


def relative_bias(q, k, v, table):
    bias = F.embedding(gaps(q).abs().clamp(max=8), table).permute(2, 0, 1)
    return (torch.einsum("bhqd,bhkd->bhqk", q, k) + bias).softmax(-1) @ v


def with_a_sink(q, k, v, table):
    scores = torch.cat([q @ k.mT, table[0, :, None, None].expand(*q.shape[:3], 1)], -1)
    return (scores - scores.amax(-1, keepdim=True).detach()).softmax(-1)[..., :-1] @ v


def without_softmax(q, k, v, table):
    return (q @ k.mT).sigmoid().tril() @ v


def boolean_mask(q, k, v, table):
    return F.scaled_dot_product_attention(q, k, v, gaps(q).abs() < 9)


def narrow_values(q, k, v, table):
    return F.scaled_dot_product_attention(q, k, v[..., :5], gaps(q) > 3)


def dropout(q, k, v, table):
    return F.scaled_dot_product_attention(q, k, v, dropout_p=0.3, is_causal=True)


FORMS = (
    capped_window,
    alibi,
    relative_bias,
    with_a_sink,
    without_softmax,
    boolean_mask,
    narrow_values,
)


def operands(length=LENGTH, dtype=torch.float64):
    return [leaf(2, 2, length, WIDTH, dtype=dtype) for _ in range(3)] + [leaf(9, 2, dtype=dtype)]


def largest_saved(fn, *args):
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda x: sizes.append(x.numel()) or x, lambda x: x
    ):
        fn(*args)
    return max(sizes)


@pytest.mark.parametrize(
    "fn", [FORMS[0], *(pytest.param(x, marks=pytest.mark.full) for x in FORMS[1:])]
)
def test_gradients_are_eagers_and_no_scores_are_saved(fn):
    check(fn, operands(), rtol=1e-6, atol=1e-5, **OPTIONS)
    assert largest_saved(compiled(fn, **OPTIONS), *operands()) < LENGTH**2


@pytest.mark.full
def test_a_first_call_that_is_short_does_not_decide_for_long_ones():
    subject = compiled(capped_window, dynamic=True, **OPTIONS)
    subject(*operands(5))
    assert largest_saved(subject, *operands()) < LENGTH**2


@pytest.mark.full
def test_a_library_keeps_its_scores():
    assert largest_saved(compiled(capped_window, products="library"), *operands()) >= LENGTH**2


def test_the_backward_drops_what_the_forward_dropped():
    subject = compiled(dropout, **OPTIONS)
    q, k, v, table = operands()
    assert largest_saved(subject, q, k, v, table) < LENGTH**2

    def seeded(*args):
        torch.manual_seed(3)
        return subject(*args, table)

    assert not torch.allclose(seeded(q, k, v), subject(q, k, v, table))
    assert torch.autograd.gradcheck(seeded, (q, k, v), fast_mode=True, check_undefined_grad=False)


def two_layers_with_one_bias(q, k, v, table):
    bias = table[gaps(q).clamp(-4, 4)].permute(2, 0, 1)
    return F.scaled_dot_product_attention(((q @ k.mT + bias).softmax(-1) @ v), k, v, bias[None])


def bias_of_each_query(q, k, v, table):
    at = gaps(q).clamp(-4, 4).expand(2, 2, -1, -1) + 4
    return (q @ k.mT + (q @ k[:, :, :9].mT).gather(-1, at)).softmax(-1) @ v


def bias_of_each_distance(q, k, v, table):
    biases = torch.cat([k[0, 0, :, 0], v[1, 1, :, 0]])
    return (q @ k.mT + biases[gaps(q)]).softmax(-1) @ v


def step(fn, args):
    """The gradients, and the most memory that they took."""
    with torch.profiler.profile(profile_memory=True) as profile:
        gradients = torch.autograd.grad(fn(*args).square().sum(), args, allow_unused=True)
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return gradients, max(itertools.accumulate(event.nbytes() for event in events))


LONG_FORMS = capped_window, alibi, relative_bias, without_softmax, boolean_mask, narrow_values
LONG_FORMS += bias_of_each_query, bias_of_each_distance


@pytest.mark.parametrize(
    "fn", [two_layers_with_one_bias, *(pytest.param(x, marks=pytest.mark.full) for x in LONG_FORMS)]
)
def test_a_long_step_holds_no_scores(fn):
    args, subject = operands(1460), compiled(fn, device="cpu:0")
    want, _ = step(fn, args)
    got, peak = step(subject, args)
    torch.testing.assert_close(got, want, rtol=1e-5, atol=1e-4)
    # The scores are four matrices, and a mask of this size may still be stored.
    assert peak < 2 * 1460**2 * 8
    threads = torch.get_num_threads()
    try:
        torch.set_num_threads(threads + 1)
        torch.testing.assert_close(step(subject, args)[0], got, rtol=0, atol=0)
    finally:
        torch.set_num_threads(threads)
