"""Calls that go through PyTorch's stable C interface do what those through Python do."""

import sys
import warnings

import pytest
import torch
import torch.nn.functional as F
from harness import check, compiled, leaf
from torch.utils._python_dispatch import TorchDispatchMode

from crossfuse.pytorch.translate import wiring

aten = torch.ops.aten
needs_interface = pytest.mark.skipif(
    torch.__version__ < "2.16", reason="earlier releases have less of the interface"
)


@pytest.fixture
def through_python(monkeypatch):
    """The ops that have been called as Python functions."""
    called, function_of = [], wiring._function

    def watched(target):
        def call(*args, **kwargs):
            called.append(target)
            return function_of(target)(*args, **kwargs)

        return call

    monkeypatch.setattr(wiring, "_function", watched)
    return called


def layers(x, weight, bias, image, kernel):
    y = F.linear(x[1:].sin(), weight, bias).tanh().view(2, 2, 8)
    y = F.scaled_dot_product_attention(*[y[None]] * 3, is_causal=True, scale=0.5)[0] @ y.mT
    return y, x[2:, 1:] @ weight[:, 1:].t(), F.conv2d(image * 2, kernel, stride=2, padding=1) + 1


@pytest.mark.cpu
@needs_interface
@pytest.mark.parametrize("dynamic", [False, True])
def test_library_calls_run_no_python(through_python, dynamic):
    args = leaf(7, 6)[2:].detach(), *(x.detach() for x in (leaf(8, 6), leaf(8)))
    args += torch.randn(1, 2, 5, 5), torch.randn(3, 2, 3, 3)
    run = compiled(layers, products="library", dynamic=dynamic)
    for _ in range(2):  # AOTAutograd's wrappers watch their first call with a dispatch mode.
        run(*args)
    assert {aten.addmm.default, aten.mm.default, aten.convolution.default} <= set(through_python)
    through_python.clear()
    frames = []
    sys.setprofile(lambda frame, event, _: event == "call" and frames.append(frame.f_code))
    try:
        got = run(*args)
    finally:
        sys.setprofile(None)
    assert not through_python
    ours = [x.co_name for x in frames if "/crossfuse/pytorch/" in x.co_filename]
    assert ours == ["call"] * dynamic  # Dynamic results need AOTAutograd's wrappers.
    torch.testing.assert_close(got, layers(*args))


@needs_interface
def test_each_type_of_argument_is_carried(through_python):
    def fn(x, index):
        return (
            torch.linalg.qr(x, mode="r").R,
            torch.linalg.svdvals(x),
            torch.cholesky_solve(x, x[:, :3], upper=True),
            torch.special.hermite_polynomial_h(x, 2),  # It takes a Scalar.
            x.to(torch.complex64).cumprod(0, dtype=torch.complex128),
            torch.fft.rfft(x, 6, norm="ortho").abs(),
            torch.tril_indices(3, 3, dtype=torch.int32, layout=torch.strided, device=x.device),
            torch.pdist(x, 3.0),
            x.abs().to(torch.uint16)[:, index].float(),
        )

    args = torch.randn(3, 5), torch.tensor([4, 0])
    run = compiled(fn, strict=False)
    run(*args)
    first = set(through_python)
    through_python.clear()
    torch.testing.assert_close(run(*args), fn(*args))
    assert len(first - set(through_python)) >= 8
    assert aten.special_hermite_polynomial_h.n_scalar in through_python


def test_training_through_the_library():
    args = leaf(5, 6), leaf(8, 6), leaf(8), leaf(1, 2, 5, 5), leaf(3, 2, 3, 3)
    check(layers, args, products="library", rtol=1e-4, atol=1e-4)


@pytest.mark.cpu
def test_an_error_keeps_its_class_and_message():
    def fn(x):
        return torch.linalg.cholesky(x.diag()).sum() + (x * 2).put(x.long(), x).sum()

    run, good = compiled(fn, strict=False), torch.tensor([0.5, 1, 2])
    for _ in range(3):
        torch.testing.assert_close(run(good), fn(good))
        with pytest.raises(IndexError, match="tried to access index"):
            run(good * 7)
        with pytest.raises(torch.linalg.LinAlgError, match="positive-definite"):
            run(-good)


@pytest.mark.cpu
def test_an_op_that_warns_goes_on_warning_in_python(capfd):
    run = compiled(lambda x: x.to(torch.complex64).std(0, correction=None) + 1, strict=False)
    args = (torch.ones(1, 3),)
    with warnings.catch_warnings(action="ignore"):
        run(*args)
    for _ in range(2):
        with pytest.warns(UserWarning, match="degrees of freedom"):
            run(*args)
    assert "degrees of freedom" not in capfd.readouterr().err


@pytest.mark.cpu
def test_a_dispatch_mode_sees_each_call_once_and_its_exception_arrives():
    class Refusing(TorchDispatchMode):
        @classmethod
        def ignore_compile_internals(cls):
            return True

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.append(op)
            raise KeyError("refused")

    run, x, seen = compiled(lambda x: x.sin() @ x, products="library"), torch.randn(4, 4), []
    for _ in range(2):
        run(x)
    with pytest.raises(KeyError, match="refused"), Refusing():
        run(x)
    assert seen == [aten.mm.default]


def test_draws_advance_the_generator_as_on_the_first_run():
    run, x = compiled(lambda x: (F.dropout(x), torch.poisson(x)), strict=False), torch.ones(99)
    results = []
    for _ in range(2):
        torch.manual_seed(3)
        results.append([run(x), run(x), torch.rand(1)])
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert not torch.equal(results[0][0][0], results[0][1][0])


def test_a_view_that_is_returned_shares_its_version_with_its_base():
    def fn(x):
        y = x @ x
        return y, y[1:].t()

    run = compiled(fn, products="library")
    for _ in range(3):
        y, view = run(x := torch.randn(4, 4))
        torch.testing.assert_close((y, view), fn(x))
        version = y._version
        view.zero_()
        assert (y._version, y[1:].any().item()) == (version + 1, False)
