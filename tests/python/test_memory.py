"""Mutation, aliasing and layout."""

import gc
import sys
import weakref
from contextlib import nullcontext

import pytest
import torch
from harness import TENSORS, agree, check, compiled
from torch.multiprocessing.reductions import StorageWeakRef

import crossfuse


def test_views_of_an_input_follow_its_offset():
    base = torch.randn(4, 5, 7)
    check(lambda x: (x[:, 3], x, x[1:, ::2] + 1), (base[2],), (base[0],), exact=True)


def test_as_strided_counts_from_the_storage_on_every_call():
    base = torch.arange(40.0)
    check(lambda x: x.as_strided((2, 3), (4, 1), 12) * 2, (base[5:30],), (base[9:34],), exact=True)


@pytest.mark.cpu
def test_warm_inference_allocates_only_its_result():
    def fn(x):
        for _ in range(6):
            x = (x @ x).tanh()
        return x

    def allocations():
        with torch.profiler.profile(profile_memory=True) as profile:
            subject(x)
        events = profile.profiler.kineto_results.events()
        return sum(event.name() == "[memory]" and event.nbytes() > 0 for event in events)

    subject, x = compiled(fn), torch.randn(64, 64)
    subject(x)
    assert allocations() == 1
    crossfuse._native.release_spare_arenas()
    assert allocations() == 2


def test_outputs_share_memory_as_in_eager():
    def fn(x):
        y = x * 2
        return y, y.t(), y[1], y.clone(), x.clone(), x * 2

    check(fn, (torch.randn(3, 4),), exact=True)


def test_swap_through_a_snapshot():
    def fn(a, b):
        old = a.clone()
        a.copy_(b)
        b.mul_(2).sub_(old)
        return old, a.t()

    check(fn, (torch.randn(7, 33), torch.randn(7, 33)), exact=True)


def test_a_write_to_a_gapped_view_leaves_the_gaps():
    base = torch.randn(6, 3, 35)
    want = base.clone()
    want[:, 1] += 1
    compiled(lambda x: x.add_(1))(base[:, 1])
    assert torch.equal(base, want)


def test_inputs_that_overlapped_when_traced_see_the_mutation():
    def fn(a, b):
        before = b + 0.5
        a.neg_()
        return before, a - b

    base = torch.randn(50)
    check(fn, (base[:37], base[5:42]), exact=True)


def test_strict_refuses_inputs_that_overlap_only_later():
    fn = compiled(lambda a, b: a.neg_() - b)
    fn(torch.randn(37), torch.randn(37))
    base = torch.randn(50)
    before = base.clone()
    with pytest.raises(crossfuse.Error):
        fn(base[:37], base[5:42])
    assert torch.equal(base, before)


@pytest.mark.parametrize("kind", ["plain", "complex", "float8", "gradient", "numpy"])
def test_inputs_that_overlap_only_later_get_eagers_result(kind):
    if kind == "numpy" and TENSORS != "cpu":
        pytest.skip("NumPy's arrays are on the CPU")

    def fn(a, b, w):
        a.copy_(w)
        return b.to(torch.complex64) * 2

    def scenario(wrap):
        run, w, seen = wrap(fn), torch.randn(37, requires_grad=kind in ("gradient", "numpy")), []
        dtype = {"complex": torch.complex64, "float8": torch.float8_e5m2}.get(kind, torch.float32)
        for start in (40, 5, 40):
            base = torch.randn(80, requires_grad=kind == "gradient").to(dtype).clone()
            a, b = base[:37], base[start : start + 37]
            if kind == "numpy":  # Each has a storage of its own.
                a, b = (torch.from_numpy(x.numpy()) for x in (a, b))
            seen += [run(a, b, w), base.to(torch.complex64)]
        return seen

    agree(scenario, strict=False)


def test_inputs_that_overlapped_when_traced_may_move():
    def scenario(wrap):
        run, seen = wrap(lambda a, b: a.mul_(2).sum() + b), []
        for first, second in [(0, 2), (1, 2), (0, 20), (0, 2)]:
            base = torch.randn(30)
            seen += [run(base[first : first + 6], base[second : second + 6]), base]
        return seen

    agree(scenario, strict=False)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.complex64, torch.uint16], ids=str)
def test_an_input_that_pytorch_updates_is_read_first(dtype):
    def fn(total, pending):
        read = pending.real if pending.is_complex() else pending.float()
        doubled = read * total
        total.add_(read)
        pending.zero_()
        return doubled

    def scenario(wrap):
        total, pending = torch.randn(16), (torch.rand(16) * 9).to(dtype)
        return wrap(fn)(total, pending), total, pending.to(torch.complex64)

    agree(scenario, strict=False)


@pytest.mark.parametrize(
    "write",
    [
        lambda x: x.unfold(1, 2, 4).mul_(3),
        lambda x: x.unfold(1, 4, 4)[1].zero_(),
        lambda x: x.expand(1, 3, 10).add_(1),
        lambda x: x.expand(2, 3, 10)[1].fill_(0.1),
        lambda x: x[1, :2].as_strided((3,), (2,)).neg_(),
    ],
)
def test_a_write_through_an_irregular_view_changes_what_eagers_does(write):
    def fn(x):
        write(x)
        return x + 1

    x = torch.randn(3, 10) * 1e9
    x[1, 3] = torch.inf
    check(fn, (x,), strict=False, exact=True)


@pytest.mark.parametrize("as_gradient", [False, True])
def test_a_slice_of_zeros_that_have_no_memory(as_gradient):
    def scenario(wrap):
        x = torch.randn(16, requires_grad=True)
        zeros = torch.autograd.grad(x.sgn().sum(), x)[0][3:]
        run = wrap(lambda z: z.exp() + 4)
        if as_gradient:
            return [torch.autograd.grad(run(x[3:]), x, zeros)[0] + 0 for _ in range(2)]
        return run(zeros)

    agree(scenario)


def test_an_op_in_place_keeps_its_targets_strides():
    def fn(x, i):
        y = x * 2
        y.index_copy_(0, i, x[:2])
        z = x.contiguous()
        z.t().index_add_(0, i, x.t()[:2])
        return y, z, x.contiguous().addcmul_(x, x)

    check(fn, (torch.randn(5, 3).t(), torch.tensor([2, 0])), exact=True)


def test_views_of_an_updated_input_with_gaps():
    def fn(x, w, n):
        row = x[n % 3]
        x.fill_(2)
        row.add_(1)
        return row, w * 2

    args = torch.randn(4, 8)[:, ::2], torch.randn(4, requires_grad=True), 2
    check(fn, args, dynamic=True, strict=False)
    check(lambda x: x.fill_(2).as_strided((3,), (1,)) + 1, args[:1], strict=False)


def test_a_decomposition_does_not_return_a_view():
    check(lambda x: torch.channel_shuffle(x, 2), (torch.randn(1, 2, 3, 3),))


def test_results_that_share_memory_share_a_version():
    def fn(x):
        y = x.sin()
        return y, y.t()

    y, view = compiled(fn)(torch.randn(3, 3))
    loss = (torch.ones(3, 3, requires_grad=True) * view).sum()
    y.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        loss.backward()


def test_a_mutation_is_seen_by_autograd():
    x, w = torch.randn(3), torch.randn(3, requires_grad=True)
    loss = (x * w).sum()
    compiled(lambda x: x.add_(1).sum())(x)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        loss.backward()


@pytest.mark.parametrize("by_index", [True, False])
def test_a_cache_write_touches_only_the_new_rows(by_index):
    def fn(cache, position, new):
        if by_index:
            cache.index_copy_(1, position, new * 2)
        else:
            cache[:, 7:8] = new * 2

    args = torch.randn(2, 500, 16), torch.tensor([7]), torch.randn(2, 1, 16)
    profile = check(fn, args, exact=True)
    assert sum(launch.bytes_written for launch in profile.launches) <= 2 * args[2].nbytes


def test_a_call_holds_on_to_nothing():
    fn = compiled(lambda x, w: (x.sin() @ w).cos())
    x = torch.randn(4, 4)
    fn(x.clone(), x.clone())
    y = fn(x, x.clone())
    references = [weakref.ref(x), weakref.ref(y)]
    del x, y
    assert [reference() for reference in references] == [None, None]


def test_calls_that_succeed_or_fail_leave_the_callers_references_alone():
    fn = compiled(lambda x, index: x[index] * 2)
    x, good, bad = torch.randn(4, 4), torch.tensor([3, 0]), torch.tensor([4, 0])

    def call_twice():
        with pytest.raises(crossfuse.errors.OutOfRangeError):
            fn(x, bad)
        assert torch.equal(fn(x, good), x[good] * 2)

    def counts():
        gc.collect()
        return [sys.getrefcount(tensor) for tensor in (x, good, bad)]

    call_twice()
    before = counts()
    call_twice()
    assert counts() == before


def test_a_backward_frees_each_activation_after_its_last_use():
    saved, alive = [], []

    def keep(x):
        if x.numel():
            saved.append(StorageWeakRef(x.untyped_storage()))
        return x.detach()

    @torch.library.custom_op("crossfuse_test::count_saved", mutates_args=())
    def count_saved(x: torch.Tensor) -> torch.Tensor:
        alive.append(sum(not reference.expired() for reference in saved))
        return x.clone()

    count_saved.register_fake(torch.empty_like)
    count_saved.register_autograd(lambda _, gradient: count_saved(gradient))

    def fn(x, w):
        return ((count_saved(x) @ w).sin() @ w).sin().sum()

    x, w = torch.randn(4, 4, requires_grad=True), torch.randn(4, 4)
    with torch.autograd.graph.saved_tensors_hooks(keep, lambda x: x):
        loss = compiled(fn, strict=False)(x, w)
    loss.backward()
    weights = saved.count(StorageWeakRef(w.untyped_storage()))
    assert (len(saved) - weights, alive[-1] - weights) == (2, 0)


@pytest.mark.parametrize("holder", ["nothing", "the graph", "a tensor", "a view", "a hook"])
def test_a_gradient_is_written_over_an_activation_that_nothing_else_holds(holder):
    def fn(x):
        return (x @ w).sin().sum()

    def keep(x):
        held.append(x)
        return x

    x, w = torch.randn(300, 300, requires_grad=True), torch.eye(300)
    run = compiled(fn)
    for _ in range(2):
        held = []
        with (
            torch.autograd.graph.saved_tensors_hooks(keep, lambda x: x)
            if holder == "a hook"
            else nullcontext()
        ):
            loss = run(x)
        if holder in ("a tensor", "a view"):
            held = [x if holder == "a tensor" else x.detach() for x in loss.grad_fn.saved_tensors]
        copies = [x.clone() for x in held]
        for retain in (True, False) if holder == "the graph" else (False,):
            torch.testing.assert_close(
                torch.autograd.grad(loss, x, retain_graph=retain)[0], x.cos()
            )
        assert all(map(torch.equal, held, copies))


def test_an_activation_lends_its_memory_to_a_gradient():
    def fn(x, bias):
        return (x @ x + bias).sin().sum()

    x, bias = torch.randn(300, 300) / 20, torch.randn(300, 300, requires_grad=True)
    run = compiled(fn)
    for _ in range(2):
        loss = run(x, bias)
        addresses = {saved.data_ptr() for saved in loss.grad_fn.saved_tensors}
        (gradient,) = torch.autograd.grad(loss, bias)
        torch.testing.assert_close(gradient, (x @ x + bias).cos())
        assert gradient.data_ptr() in addresses - {bias.data_ptr()}


@pytest.mark.cpu
def test_a_large_gradient_of_weights_waits_until_activations_are_freed():
    def fn(x, small, large):
        for _ in range(3):
            x = (x @ small).sin()
        return (x @ large).sin().sum()

    args = [
        torch.randn(shape).div(8).requires_grad_() for shape in ((256, 32), (32, 32), (32, 999))
    ]
    check(fn, args, rtol=1e-3, atol=1e-3, products="library")
    loss = compiled(fn, products="library")(*args)
    with torch.profiler.profile(record_shapes=True) as profile:
        loss.backward()
    products = [e.input_shapes[:2] for e in profile.events() if e.name == "aten::mm"]
    assert products.index([[32, 256], [256, 999]]) > 0


def test_saved_tensors_may_come_back_in_another_layout():
    def fn(x, w):
        return (x.t() @ w).sin()

    x, w = torch.randn(4, 6, requires_grad=True), torch.randn(4, 5, requires_grad=True)
    want = torch.autograd.grad(fn(x, w).sum(), (x, w))
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.t().contiguous().t(), lambda t: t):
        loss = compiled(fn)(x, w).sum()
    torch.testing.assert_close(torch.autograd.grad(loss, (x, w)), want)


@pytest.mark.parametrize("view_first", [False, True])
def test_as_strided_reaches_past_a_tensor_that_is_written(view_first):
    def fn(x):
        early = x.as_strided((3,), (2,)) if view_first else None
        x.mul_(2)
        return (early if view_first else x.as_strided((3,), (2,))) + 1

    agree(lambda wrap: wrap(fn)(torch.arange(9.0)[1:3]), strict=False)


def test_roll_has_eagers_strides_for_every_shift():
    x = torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last)
    check(lambda x, n: x.roll(n, 0), *((x, n) for n in range(2, 6)))
