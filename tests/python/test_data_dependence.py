"""Sizes, branches and loops that depend on data, under torch.compile and in saved models."""

import math

import pytest
import torch
import torch.nn.functional as F
from harness import check, check_each, compiled, expressions, leaf
from torch import nn
from torch._higher_order_ops import map as map_rows
from torch._higher_order_ops import scan
from torch.export import Dim, export

import crossfuse
from crossfuse.errors import InvalidArgumentError, OutOfRangeError

SELECTIONS = """
    x.nonzero(); x[x > 0]; x[:, x[0] > 0].sum(1); x.masked_select(x[0] < 0); x[0, 0].nonzero()
    n.unique(return_inverse=True, return_counts=True); n.unique_consecutive(return_counts=True)
    x.repeat_interleave(n[:, 0], 0); n.flatten().bincount(minlength=2); x.nonzero_static(size=9)
    x.index_put([x > 0], x[x > 0].exp()); x.index_put([n[:, 0] > 0], x[0], accumulate=True)
"""


def selections(rows):
    x, n = torch.randint(-2, 3, (rows, 4)).float(), torch.randint(0, 4, (rows, 4))
    return [(x, n), (x * 0, n * 0), (x.abs() + 1, n + 1)]


def branch(x, w):
    return torch.cond(x.sum() > 0, lambda x: (x @ w).tanh(), torch.cos, (x * 2,)) + 1


def halve_until_small(x, w):
    def step(count, y):
        return count + 1, torch.cond(y.max() > 8, lambda y: y / 4, lambda y: y / 2, (y,))

    count, y = torch.while_loop(lambda _, y: y.abs().max() > 1, step, (0, x @ w))
    return y + count


def recur(x, w):
    def step(state, row):
        return (state @ w + row).tanh(), state * 2

    return scan(step, x[0].clone(), x), map_rows(lambda row: (row @ w).softmax(0), x)


def branch_on_size(x, w):
    return torch.cond(x.shape[0] > 4, lambda x: x[x > 0], lambda x: (x @ w).flatten(), (x,)).sin()


FLOWS = [branch, halve_until_small, recur, branch_on_size]


def flow_calls():
    w = torch.randn(4, 4)
    return [(scale * torch.rand(rows, 4), w) for rows, scale in [(3, 9), (3, -9), (6, 0.01)]]


class Experts(nn.Module):
    """Each token goes to two of eight experts, in one of the three usual ways to write that."""

    def __init__(self, way):
        super().__init__()
        self.way, self.router = way, nn.Linear(32, 8)
        self.up = nn.Parameter(torch.randn(8, 32, 64) / 6)

    def forward(self, x):
        shares, chosen = self.router(x).softmax(-1).topk(2)
        if self.way == "gather":
            y = torch.einsum("td,tedh->teh", x, self.up[chosen])
            return (F.silu(y) * shares[..., None]).sum(1)
        out = x.new_zeros(x.shape[0], 64)
        if self.way == "grouped":
            experts, order = chosen.flatten().sort()
            ends = (experts <= torch.arange(8)[:, None]).sum(1, dtype=torch.int32)
            y = torch._grouped_mm(x[order // 2].bfloat16(), self.up.bfloat16(), ends).float()
            return out.index_add(0, order // 2, F.silu(y) * shares.flatten()[order, None])
        for expert, weight in enumerate(self.up.unbind()):
            tokens, slots = torch.where(chosen == expert)
            y = F.silu(x[tokens] @ weight) * shares[tokens, slots, None]
            out = out.index_add(0, tokens, y)
        return out


@pytest.mark.parametrize("dynamic", [False, True])
def test_selections(dynamic):
    calls = selections(5) + selections(9)[:dynamic]
    check_each(expressions("x, n", SELECTIONS), *calls, dynamic=dynamic)


def test_unique_keeps_each_nan():
    x = torch.tensor([2, math.nan, 2, -math.inf, math.nan])
    check(lambda x: x.unique(return_counts=True, return_inverse=True), (x,))


def test_a_selection_is_fused_beside_an_update():
    def fn(x, total):
        total += x[x > 0].sum()
        return x[x < 0] * 2

    check(fn, (torch.randn(20), torch.ones(1)))


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("x.repeat_interleave(n - 2)", "negative"),
        ("x.repeat_interleave(n, output_size=7)", "size"),
        ("(n - 2).bincount()", "non-negative"),
        ("x.index_put([n > 1], x)", "shape mismatch"),
    ],
)
def test_errors_are_eagers(source, message):
    fn = expressions("x, n", source)[source]
    with pytest.raises(RuntimeError, match=message):
        compiled(fn)(torch.randn(3), torch.tensor([1, 2, 3]))


@pytest.mark.parametrize("fn", FLOWS)
def test_control_flow(fn):
    check(fn, *flow_calls(), dynamic=True)


@pytest.mark.parametrize("fn", [branch, recur])
def test_gradients_through_control_flow(fn):
    check(fn, (leaf(3, 4), leaf(4, 4)), atol=1e-5, rtol=1e-4)


@pytest.mark.cpu
@pytest.mark.parametrize("rows", [3, 40, 700])
def test_a_grouped_product(rows):
    x, w = torch.randn(rows, 16).bfloat16(), torch.randn(5, 24, 16).bfloat16()
    ends = [[0, 0, rows, rows, rows], [1, 1, 2, rows - 1, rows], [0, 0, 0, 0, rows]]
    calls = [(x, w, torch.tensor(own, dtype=torch.int32)) for own in ends]
    check(lambda x, w, ends: torch._grouped_mm(x, w.mT, ends), *calls)


class Function(nn.Module):
    def __init__(self, function, weight=None):
        super().__init__()
        self.function, self.weight = function, weight and nn.Parameter(weight[0], False)

    def forward(self, *inputs):
        return self.function(*inputs, *([] if self.weight is None else [self.weight]))


def saved(path, module, *example, devices=()):
    rows = tuple({0: Dim.DYNAMIC} for _ in example)
    shapes = (rows,) if isinstance(module, Function) else rows
    crossfuse.save(export(module, example, dynamic_shapes=shapes), path / "m.xfm", devices=devices)
    return crossfuse.load(path / "m.xfm")


def expect_eagers(model, module, *inputs, **tolerance):
    with torch.no_grad():
        want = torch.utils._pytree.tree_leaves(module(*inputs))
    torch.testing.assert_close([torch.from_dlpack(y) for y in model(*inputs)], want, **tolerance)


@pytest.mark.cpu
def test_saved_selections(tmp_path):
    table = expressions("x, n", SELECTIONS)
    module = Function(lambda x, n: [fn(x, n) for fn in table.values()])
    model = saved(tmp_path, module, *selections(5)[0])
    for call in selections(5) + selections(9)[:1]:
        expect_eagers(model, module, *call)
    with pytest.raises(InvalidArgumentError, match=r"must be f32\[s0, 4\]"):
        model(torch.ones(5, 3), call[1])


@pytest.mark.cpu
@pytest.mark.parametrize("fn", FLOWS)
def test_saved_control_flow(tmp_path, fn):
    calls = flow_calls()
    module = Function(fn, calls[0][1:])
    model = saved(tmp_path, module, calls[0][0])
    for x, _ in calls:
        expect_eagers(model, module, x)


@pytest.mark.cpu
def test_saved_items_and_state(tmp_path):
    class Window(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("length", torch.tensor(1))

        def forward(self, x):
            length = self.length.item()
            torch._check(length >= 0)
            torch._check(length <= x.shape[0])
            y = x[:length] * (x[0, 0].long().item() - 1)
            self.length += 1
            return y

    module, x = Window(), -3 * torch.ones(3, 2)
    model = saved(tmp_path, module, x)
    for _ in range(3):
        expect_eagers(model, module, x)
    with pytest.raises((InvalidArgumentError, OutOfRangeError), match="exported for sizes"):
        model(x)


@pytest.mark.cpu
@pytest.mark.parametrize("way", ["gather", "grouped", "loop"])
def test_saved_experts_read_only_the_chosen_weights(tmp_path, way):
    module, token = Experts(way), torch.randn(1, 32)
    model = saved(tmp_path, module, torch.randn(3, 32))
    for x in (torch.randn(50, 32), token):
        with crossfuse.profile() as profile:
            expect_eagers(model, module, x, atol=2e-2 if way == "grouped" else 1e-5, rtol=2e-2)
    assert sum(launch.bytes_read for launch in profile.launches) < 0.4 * module.up.nbytes
