"""Gradients, optimizers and random numbers."""

import copy

import pytest
import torch
import torch.nn.functional as F
from harness import TENSORS, check, compiled, leaf
from torch.utils.checkpoint import checkpoint

import crossfuse


def test_a_transformer_block():
    def fn(ids, table, qkv, gain):
        x = F.layer_norm(F.embedding(ids, table), (16,), gain)
        q, k, v = (x @ qkv).view(2, 7, 3, 2, 8).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        logits = F.gelu(x + mixed.transpose(1, 2).flatten(2)) @ table.t()
        return F.cross_entropy(logits.flatten(0, 1), ids.flatten(), ignore_index=3)

    args = torch.randint(0, 11, (2, 7)), leaf(11, 16), leaf(16, 48), leaf(16)
    check(fn, args, rtol=1e-3, atol=1e-4)


def test_a_convolution_block_in_channels_last():
    def fn(x, kernel, mean, var):
        return F.batch_norm(F.conv2d(x, kernel), mean, var, training=True).relu()

    x = torch.randn(2, 3, 8, 8).to(memory_format=torch.channels_last).requires_grad_()
    check(fn, (x, leaf(4, 3, 3, 3), torch.zeros(4), torch.ones(4)), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(("reduction", "extra"), [("mean", ()), ("none", (3, 2))])
def test_weighted_cross_entropy(reduction, extra):
    def fn(logits, target, weight):
        return F.cross_entropy(logits, target, weight, ignore_index=1, reduction=reduction)

    check(fn, (leaf(6, 5, *extra), torch.randint(0, 5, (6, *extra)), torch.rand(5)))


@pytest.mark.cpu
@pytest.mark.parametrize("parameters", [torch.bfloat16, torch.float32])
def test_batch_norm_rounds_its_statistics_to_the_type_of_its_parameters(parameters):
    def fn(x, w, b):
        return F.batch_norm(x, None, None, w, b, training=True)

    # Rounding a mean of about 40 moves the result by up to an eighth.
    x = (torch.randn(4, 16, 6, 6) + 40).bfloat16().requires_grad_()
    check(fn, (x, leaf(16, dtype=parameters), leaf(16, dtype=parameters)), rtol=1e-2, atol=2e-2)


def test_autocast():
    def fn(x, w):
        with torch.autocast(TENSORS, torch.bfloat16):
            return F.silu(x @ w) * 2

    check(fn, (leaf(5, 8), leaf(8, 6)), rtol=2e-2, atol=2e-2)


def test_a_graph_may_be_retained_after_one_that_was_not():
    fn, x = compiled(lambda x: (x @ x).sin().sum()), leaf(4, 4)
    want = torch.autograd.grad(fn(x), x)
    loss = fn(x)
    for retain in (True, False):
        torch.testing.assert_close(torch.autograd.grad(loss, x, retain_graph=retain), want)


def test_checkpointing():
    def fn(x, w):
        return checkpoint(lambda t: (t @ w).sigmoid(), x, use_reentrant=False) * x

    check(fn, (leaf(5, 8), leaf(8, 8)))


@pytest.mark.parametrize("foreach", [False, True])
def test_a_compiled_optimizer_follows_eager(foreach):
    models = [torch.nn.Linear(5, 3)]
    models.append(copy.deepcopy(models[0]))
    steps = [torch.optim.AdamW(m.parameters(), 0.1, foreach=foreach).step for m in models]
    steps[1] = torch.compile(steps[1], backend="crossfuse", options={"strict": True})
    for x in torch.randn(3, 4, 5):
        for model, step in zip(models, steps, strict=True):
            model.zero_grad()
            model(x).square().sum().backward()
            step()
    torch.testing.assert_close(*(list(m.parameters()) for m in models), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(("foreach", "dtype"), [(False, torch.float32), (True, torch.bfloat16)])
def test_an_optimizer_under_a_scheduler_stops_recompiling_and_rounds_as_eager(foreach, dtype):
    weights = [torch.nn.Parameter(x) for x in torch.randn(1, 64).to(dtype).repeat(2, 1).clone()]
    optimizers = [torch.optim.SGD([x], 0.3, foreach=foreach) for x in weights]
    schedules = [torch.optim.lr_scheduler.CosineAnnealingLR(x, 9) for x in optimizers]
    step = torch.compile(optimizers[1].step, backend="crossfuse", options={"strict": True})
    for i in range(5):
        weights[0].grad = weights[1].grad = torch.randn(64).to(dtype)
        with torch.compiler.set_stance("fail_on_recompile" if i > 1 else "default"):
            step()
        optimizers[0].step()
        for schedule in schedules:
            schedule.step()
        torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_dropout_follows_the_seed_and_its_own_mask():
    fn = compiled(lambda x: (F.dropout(x, 0.25), F.dropout(x, 0.25)))
    x = torch.ones(200, 200, requires_grad=True)
    torch.manual_seed(5)
    first, second = fn(x)
    assert not torch.equal(first, second)
    assert not torch.equal(fn(x)[0], first)
    torch.manual_seed(5)
    assert torch.equal(fn(x)[0], first)
    assert (first == 0).float().mean().item() == pytest.approx(0.25, abs=0.01)
    torch.testing.assert_close(first.unique(), torch.tensor([0, 4 / 3]))
    torch.testing.assert_close(torch.autograd.grad(first.sum(), x)[0], first)


def test_distributions():
    fn = compiled(
        lambda x: (torch.rand_like(x), torch.randn_like(x), torch.rand_like(x.bfloat16()))
    )
    uniform, normal, narrow = fn(torch.empty(40000))
    assert uniform.min() >= 0
    assert narrow.max() < 1
    moments = torch.stack([uniform.mean(), uniform.var(), normal.mean(), normal.var()])
    torch.testing.assert_close(moments, torch.tensor([0.5, 1 / 12, 0, 1]), rtol=0, atol=0.03)


def test_bernoulli_takes_numbers_and_tensors():
    def fn(p):
        return p.bernoulli(), p.bernoulli(0.6), p.clone().bernoulli_(1 - p), p.bool().bernoulli(0.0)

    shares = [x.double().mean().item() for x in compiled(fn)(torch.full((40000,), 0.1))]
    assert shares == pytest.approx([0.1, 0.6, 0.9, 0], abs=0.01)


def run_and_count_saved(fn, *args):
    """The result, and the bytes that are kept for the backward beyond the arguments."""
    given, saved = {x.untyped_storage().data_ptr() for x in args}, {}

    def keep(x):
        saved[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
        return x

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda x: x):
        result = fn(*args)
    return result, sum(size for address, size in saved.items() if address not in given)


@pytest.mark.parametrize("dynamic", [False, True])
def test_checkpointing_replays_random_ops_from_a_seed(dynamic):
    def noisy(t):
        return (F.dropout(t, 0.5) * torch.randn(t.shape, device=t.device)).square()

    def fn(x):
        return checkpoint(noisy, x, use_reentrant=False), checkpoint(noisy, x, use_reentrant=False)

    x, run = torch.ones(30, 100, requires_grad=True), compiled(fn, dynamic=dynamic)
    (first, second), saved = run_and_count_saved(run, x)
    assert saved == 8
    assert (first == 0).float().mean().item() == pytest.approx(0.5, abs=0.05)
    assert not torch.equal(first, second)
    assert not torch.equal(first, run(x)[0])
    (gradient,) = torch.autograd.grad(first.sum() + second.sum(), x)
    torch.testing.assert_close(gradient, 2 * (first + second))


def test_checkpointed_dropout_agrees_when_only_the_forward_falls_back():
    def fn(x, pairs):
        before = pairs.view(torch.uint32).clone()
        pairs.add_(1)
        return checkpoint(lambda t: F.dropout(t, 0.5).square(), x, use_reentrant=False), before

    x = torch.ones(300, requires_grad=True)
    with crossfuse.profile() as profile:
        y, _ = compiled(fn, strict=False)(x, torch.ones(4, 2))
        torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], 2 * y)
    assert [fallback.op for fallback in profile.fallbacks] == ["the whole graph"]


@pytest.mark.parametrize(
    ("fn", "bytes_for_each_element"),
    [
        (lambda x, w: F.batch_norm(x, None, None, w[:4], w[4:8], training=True).relu(), 0),
        (lambda x, w: F.gelu(F.layer_norm(x + 1, (32,), w, w)), 0.25),
        (lambda x, w: F.max_pool2d(x.detach() + w, 3, 2, 1), 0.25),
        (lambda x, w: F.dropout(x * w, 0.5).sin(), 1),
    ],
)
def test_little_is_saved_for_the_backward(fn, bytes_for_each_element):
    x = leaf(2, 4, 32, 32)
    _, saved = run_and_count_saved(compiled(fn), x, leaf(32))
    assert saved <= bytes_for_each_element * x.numel() + 64
