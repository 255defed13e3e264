"""A linear layer and its cross-entropy, which run on a few rows at a time."""

import math
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from harness import TENSORS, agree, check, compiled, leaf
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import crossfuse
from crossfuse.pytorch.chunks import rule
from crossfuse.pytorch.chunks.loop import Loop

ROWS, WIDTH, CLASSES = 38, 8, 50
REAL_LIMITS = dict(rule.LIMITS)


@pytest.fixture(autouse=True)
def loops(monkeypatch):
    """Makes chunks of 8 rows, and lists the calls of loops: True for each in a backward."""
    calls, call = [], Loop.__call__

    def counted(self, *args):
        calls.append(torch._C._current_graph_task_id() != -1)
        return call(self, *args)

    monkeypatch.setitem(rule.LIMITS, TENSORS, rule.Limits(0, 8, 0))
    monkeypatch.setattr(rule, "_HUGE_BYTES", 0)
    monkeypatch.setattr(Loop, "__call__", counted)
    return calls


def way(calls):
    return "recomputed" if any(calls) else "one loop" if calls else "whole"


def layer(*rows, dtype=torch.float32):
    rows = rows or (ROWS,)
    labels = torch.randint(CLASSES, rows)
    labels.view(-1)[::7] = -100
    return (
        leaf(*rows, WIDTH, dtype=dtype),
        leaf(CLASSES, WIDTH, dtype=dtype),
        leaf(CLASSES, dtype=dtype),
        labels,
    )


def loss(x, w, b, labels, **options):
    return F.cross_entropy(F.linear(x, w, b), labels, **options)


def class_weights(x):
    return torch.linspace(0.5, 2, CLASSES, dtype=x.dtype)


def with_z_loss(x, w, b, labels):
    logits = F.linear(x, w, b)
    return F.cross_entropy(logits, labels) + logits.logsumexp(1).square().mean()


def with_accuracy(x, w, b, labels):
    logits = F.linear(x, w, b)
    return F.cross_entropy(logits, labels), (logits.argmax(1) == labels).sum()


def with_logits(x, w, b, labels):
    logits = F.linear(x, w, b)
    return F.cross_entropy(logits, labels), logits


def two_losses(x, w, b, labels):
    chances = F.linear(x, w, b).log_softmax(1)
    return F.nll_loss(chances, labels), F.nll_loss(chances, labels.flip(0))


class Clipped(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient.clamp(-0.001, 0.001)


ONE_LOOP = {
    "mean": loss,
    "sum": lambda *a: loss(*a, reduction="sum") / 7,
    "masked": lambda *a: (loss(*a, reduction="none") * (a[3] % 2)).sum() / (a[3] % 2).sum(),
    "squared": lambda *a: loss(*a) ** 2,
    "weighted_and_smoothed": lambda *a: loss(*a, weight=class_weights(a[0]), label_smoothing=0.1),
    "ignoring_a_class": lambda x, w, b, y: loss(x, w, None, y.abs() % 5, ignore_index=3),
    "by_hand": lambda x, w, b, y: F.nll_loss(((x @ w.T + b) / 3).log_softmax(-1), y),
    "capped": lambda x, w, b, y: F.cross_entropy((F.linear(x, w) / 5).tanh() * 5, y),
    "transposed": lambda x, w, b, y: F.cross_entropy((w @ x.T).T, y),
    "by_columns": lambda x, w, b, y: F.cross_entropy(x.T.contiguous().T @ w.T.contiguous(), y),
    "frozen_weight": lambda x, w, b, y: loss(x, w.detach(), b.detach(), y),
    "frozen_input": lambda x, w, b, y: loss(x.detach(), w, b, y),
    "two_heads": lambda x, w, b, y: loss(x, w, b, y) + loss(x.sin(), w, None, y.flip(0)) / 2,
    "accuracy": with_accuracy,
}
RECOMPUTED = {
    "none": lambda *a: loss(*a, reduction="none", label_smoothing=0.2),
    "z_loss": with_z_loss,
    "distilled": lambda x, w, b, y: F.kl_div(
        F.linear(x, w, b).log_softmax(1), F.linear(x.sin(), w).detach().softmax(1), reduction="sum"
    ),
    "checkpoint": lambda *a: checkpoint(loss, *a, use_reentrant=False),
    "clipped": lambda x, w, b, y: F.cross_entropy(Clipped.apply(F.linear(x, w, b)), y),
}
WHOLE = {
    "logits_returned": with_logits,
    "two_results": two_losses,
    "rows_mixed": lambda x, w, b, y: F.cross_entropy((z := F.linear(x, w)) - z.mean(0), y),
    "rows_centred": lambda x, w, b, y: F.cross_entropy((z := x @ w.T) / z.amax(1).mean(), y),
    "every_other_row": lambda x, w, b, y: F.cross_entropy(F.linear(x, w)[::2], y[::2]),
    "some_classes": lambda x, w, b, y: F.cross_entropy(F.linear(x, w)[:, 1:], y.clamp(max=9)),
    "rows_reordered": lambda x, w, b, y: F.cross_entropy(
        F.linear(x, w).view(2, -1, CLASSES).transpose(0, 1).flatten(0, 1), y
    ),
}


@pytest.mark.parametrize("name", [*ONE_LOOP, *RECOMPUTED, *WHOLE])
def test_forms(name, loops):
    check((ONE_LOOP | RECOMPUTED | WHOLE)[name], layer(), rtol=1e-4, atol=2e-5)
    recomputed = "recomputed" if TENSORS == "cpu" else "whole"
    assert way(loops) == (
        "one loop" if name in ONE_LOOP else "whole" if name in WHOLE else recomputed
    )


@pytest.mark.cpu
def test_soft_labels(loops):
    x, w, b, _ = layer()
    check(loss, (x, w, b, torch.randn(ROWS, CLASSES).softmax(1)))
    assert loops


def shifted(x, w, b, labels):
    logits = F.linear(x, w, b)[..., 1:-1, :].contiguous()
    return F.cross_entropy(logits.view(-1, CLASSES), labels[..., 2:].flatten())


def picked(x, w, b, labels):
    return F.linear(x, w, b).log_softmax(-1).gather(-1, labels.clamp(min=0)[..., None]).mean()


SEQUENCES = {
    "classes_in_the_middle": lambda x, w, b, y: F.cross_entropy(F.linear(x, w, b).mT, y),
    "shifted_logits": shifted,
    "shifted_input": lambda x, w, b, y: causal(x[:, :-1], w.detach(), b, y[:, 1:].contiguous()),
    "einsum": lambda x, w, b, y: F.cross_entropy(torch.einsum("btd,vd->bvt", x, w), y),
    "gathered": picked,
    "chosen_rows": lambda x, w, b, y: loss(x[(mask := y >= 0)], w, b, y[mask]),
}


@pytest.mark.parametrize("name", SEQUENCES)
def test_forms_with_sequences(name, loops):
    check(SEQUENCES[name], layer(3, 11), strict=name != "chosen_rows")
    assert way(loops) == "one loop" or (name == "chosen_rows" and TENSORS != "cpu")


def test_rows_that_a_slice_drops_get_zeros_and_pass_their_nans_to_the_weight(loops):
    x, w, b, labels = layer(3, 11)
    x.detach()[1, -1, 2] = math.nan
    check(shifted, (x, w, b, labels), layer(4, 6), dynamic=True)
    assert way(loops) == "one loop"


def causal(x, w, b, labels):
    logits = F.linear(x, w, b).float()
    return F.cross_entropy(logits.view(-1, logits.shape[-1]), labels.view(-1))


@pytest.mark.parametrize("training", [True, False])
def test_one_compilation_serves_any_rows(training, loops):
    calls = [layer(*rows) for rows in [(3, 11), (2, 2), (5, 13), (7, 7)]]
    calls = calls if training else [[x.detach() for x in call] for call in calls]
    with torch._dynamo.config.patch(error_on_recompile=True):
        check(causal, *calls, dynamic=True)
    assert way(loops) == "one loop" and len(loops) >= len(calls)


@pytest.mark.cpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_gradients_are_rounded_once_and_after_their_scale(dtype, loops):
    """Before its scale, each of float16's would underflow. Rounded in chunks, many would differ."""

    def step(wrap):
        torch.manual_seed(0)
        x, w, b, labels = layer(4, 32)
        with torch.autocast("cpu", dtype):
            result = wrap(lambda *a: causal(*a) * 1e-6)(x, w, b, labels)
        return torch.cat([x.flatten() for x in torch.autograd.grad(result * 3e7, (x, w, b))])

    got, want = step(compiled), step(lambda fn: fn)
    torch.testing.assert_close(got, want, rtol=2 * torch.finfo(dtype).eps, atol=2e-3)
    assert (got != want).float().mean() < 0.02 and way(loops) == "recomputed"


def test_a_retained_graph_takes_any_gradient(shortcuts, loops):
    def scenario(wrap):
        *leaves, labels = layer()
        run, found = wrap(loss), []
        for _ in range(2):
            result = run(*leaves, labels)
            for seed in (1.0, -3.7, 0.0, math.nan, 1.0):
                found += torch.autograd.grad(result, leaves, torch.tensor(seed), retain_graph=True)
        return found, torch.autograd.grad(result, leaves, torch.randn(3), is_grads_batched=True)

    agree(scenario)
    assert way(loops) == "one loop"


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_nans_and_infinities_go_where_eager_sends_them(reduction):
    def scenario(wrap):
        run, found = wrap(lambda *a: loss(*a, reduction=reduction) ** 2), []
        for spoil in (
            lambda x, w, b, y: y.fill_(-100),
            lambda x, w, b, y: x[3, 1].fill_(math.nan),
            lambda x, w, b, y: x[7, 1].fill_(math.inf),  # Its label is ignored.
            lambda x, w, b, y: (b[:9].fill_(-math.inf), y.clamp_(min=9)),
            lambda x, w, b, y: b[y[1]].fill_(-math.inf),
        ):
            *leaves, labels = layer()
            spoil(*(x.detach() for x in leaves), labels)
            result = run(*leaves, labels)
            gradients = torch.autograd.grad(result.sum(), leaves)
            found += [result, *(x.nan_to_num(*[math.nan] * 3) for x in gradients)]
        return found

    agree(scenario, rtol=1e-4, atol=1e-3)


@pytest.mark.cpu
@pytest.mark.parametrize("label", [CLASSES, -1])
@pytest.mark.parametrize("training", [True, False])
def test_a_bad_label_is_an_error(label, training, loops):
    *leaves, labels = layer()
    labels[-2] = label
    with torch.set_grad_enabled(training), pytest.raises(IndexError, match="test_chunked_loss"):
        compiled(loss)(*leaves, labels)
    assert loops


def test_a_weight_may_change_between_calls():
    def scenario(wrap):
        arguments, run = layer(), wrap(loss)
        first = run(*arguments)
        arguments[1].data.mul_(2)
        return first, run(*arguments)

    agree(scenario)


@pytest.mark.cpu
def test_a_backward_that_kernels_cannot_run(shortcuts, loops):
    def scenario(wrap):
        *leaves, labels = layer()
        run = wrap(lambda *a: loss(*a, reduction="none"))
        with forward_ad.dual_level():
            seed = forward_ad.make_dual(torch.randn(ROWS), torch.randn(ROWS))
            gradients = torch.autograd.grad(run(*leaves, labels), leaves, seed)
            found = [tuple(forward_ad.unpack_dual(x)) for x in gradients]
        result = run(*leaves, labels).sum()
        with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager")):
            result.backward()
        return found, [x.grad for x in leaves]

    agree(scenario, strict=False, rtol=1e-4, atol=1e-4)
    assert way(loops) == "recomputed"


def peak_bytes(step):
    crossfuse._native.release_spare_arenas()
    with torch.profiler.profile(profile_memory=True) as profile:
        step()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    return (
        torch.tensor([e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())])
        .cumsum(0)
        .max()
    )


@pytest.mark.cpu
def test_large_logits_are_never_held_and_small_ones_are_left_alone(loops):
    with mock.patch.dict(rule.LIMITS, REAL_LIMITS):
        compiled(loss)(*layer(512))
        assert not loops
        x, w, labels = leaf(2048, 16), leaf(16384, 16), torch.randint(16384, (2048,))
        run = compiled(loss)
        with crossfuse.profile() as profile:
            run(x, w, None, labels).backward()
    assert peak_bytes(lambda: run(x, w, None, labels).backward()) < 2048 * 16384 * 4 / 3
    assert not profile.fallbacks
