"""Each op of `fd.ops` beside the same mathematics in PyTorch."""

import math

import pytest
import torch
import torch.nn.functional as F
from harness import DEVICE

from crossfuse._products import Chooser
from crossfuse.nvfuser import DataType, FusionDefinition
from crossfuse.pytorch.run.target import Target

SPECIAL = torch.tensor([-math.inf, -3.5, -1, -0.5, -0.0, 0, 0.5, 1, 2.5, 9, math.inf, math.nan])


def check(inputs, table, *later_inputs, **tolerance):
    """Each line of `table` is an expression over `fd.ops`, a |, and its equal in PyTorch."""
    rows = [line.strip().split(" | ") for line in table.strip().splitlines()]
    with FusionDefinition() as fd:
        scope = {name: getattr(fd.ops, name) for name in dir(fd.ops)} | dict(DataType.__members__)
        for name, x in inputs.items():
            kind = DataType.Int if isinstance(x, int) else DataType.Double
            scope[name] = fd.from_pytorch(x) if torch.is_tensor(x) else fd.define_scalar(kind)
        for ours, _ in rows:
            fd.add_output(eval(ours, scope))
    for call in (inputs, *later_inputs):
        outputs = fd.execute(list(call.values()), device=DEVICE)
        for got, (ours, theirs) in zip(outputs, rows, strict=True):
            want = eval(theirs, {"torch": torch, "F": F, **call})
            torch.testing.assert_close(
                got, want, equal_nan=True, msg=lambda text, op=ours: f"{op}: {text}", **tolerance
            )


def test_unary_ops():
    names = """abs acos acosh asin asinh atan atanh ceil cos cosh erf erfc exp exp2 expm1 floor frac
        isfinite isinf isnan isneginf isposinf isreal lgamma log log10 log1p log2 logical_not neg
        real reciprocal relu round rsqrt sigmoid sign signbit sin sinh sqrt tan tanh
        trunc""".split()
    table = "".join(f"{name}(x) | torch.{name}(x)\n" for name in names)
    check({"x": SPECIAL}, table + "silu(x) | F.silu(x)\nsegment_set(set(x)) | x")


def test_inverse_error_functions():
    table = """
        erfinv(x) | torch.erfinv(x)
        erfcinv(x) | torch.erfinv(1 - x)
    """
    check({"x": SPECIAL}, table)


def test_binary_ops_on_every_pair_of_special_values():
    names = """add atan2 div eq fmod ge gt le logical_and logical_or lt maximum minimum mul ne pow
        remainder sub""".split()
    pairs = {"x": SPECIAL[:, None], "y": SPECIAL}
    check(pairs, "".join(f"{name}(x, y) | torch.{name}(x, y)\n" for name in names))
    exact = """
        nextafter(x, y) | torch.nextafter(x, y)
        nextafter(cast(x, Double), y) | torch.nextafter(x.double(), y.double())
    """
    check(pairs, exact, rtol=0, atol=0)


def test_integer_ops():
    i = torch.tensor([-9, -1, 0, 7, 2**31 - 1], dtype=torch.int32)[:, None]
    table = """
        div(i, j) | torch.div(i, j, rounding_mode="trunc")
        truediv(i, j) | i / j
        mod(i, j) | torch.fmod(i, j)
        remainder(i, j) | i % j
        bitwise_xor(i & j, bitwise_or(~i, 3)) | (i & j) ^ (~i).bitwise_or(3)
        (i << abs(j)) >> 1 | (i << j.abs()) >> 1
        logical_right_shift(i, abs(j) - 1) | (i.long() % 2**32 >> (j.abs() - 1)).int()
        round(i) | i
        gcd(i, j) | torch.gcd(i, j)
        clamp(i, -2, 2**40) | i.clamp(min=-2)
        add(i > 0, j > 0) | (i > 0) + (j > 0)
    """
    check({"i": i, "j": torch.tensor([-4, 1, 3], dtype=torch.int32)}, table)


def test_ternary_ops_and_operators():
    table = """
        lerp(x, y, s) | torch.lerp(x, y, s)
        where(x < y, x, 0.25) | torch.where(x < y, x, 0.25)
        clamp(x, -0.5, s) | x.clamp(-0.5, s)
        clamp(x, None, 0.1) | x.clamp(max=0.1)
        threshold(x, s, 7.0) | F.threshold(x, s, 7.0)
        addcmul(x, y, y, s) | torch.addcmul(x, y, y, value=s)
        add_alpha(x, sub_alpha(x, y, 3.0), s) | x + s * (x - 3 * y)
        (2 - x) ** 3.0 / (1 + y * y) | (2 - x) ** 3 / (1 + y * y)
        x * reciprocal(s + 1) | x / (s + 1)
        (x == x) != (y >= 0) | (x == x) != (y >= 0)
        triu(x, -1) | x.triu(-1)
    """
    inputs = {"x": torch.randn(4, 5), "y": torch.randn(5), "s": 0.3}
    check(inputs, table, inputs | {"s": 0.9})


def test_promotion():
    inputs = {
        "h": torch.randn(6).half(),
        "b": torch.randn(6).bfloat16(),
        "i": torch.arange(6, dtype=torch.int32),
        "d": torch.tensor(0.1, dtype=torch.float64),
    }
    table = """
        h + h | h.float() + h.float()
        -b | -b.float()
        h * b | h.float() * b.float()
        abs(h) | h.abs()
        where(i > 2, h, 0.1) | torch.where(i > 2, h, 0.1)
        where(i > 2, 1, 0) | torch.where(i > 2, 1, 0)
        h * d | h.float() * d.float()
        i * d | i * d
        i + 1 | i + 1
        i + 0.5 | i.double() + 0.5
        sqrt(i) | i.sqrt()
        (i > 2) + 1 | (i > 2) + 1
        sum(i, 0) | i.sum()
        cast(h * 1.001, Half) | (h.float() * 1.001).half()
    """
    check(inputs, table)


def test_reductions_and_scans():
    table = """
        sum(x) | x.sum()
        sum(x, Double) | x.double().sum()
        sum(x, dims=[2, 0], keepdim=True, dtype=Null) | x.sum((0, 2), keepdim=True)
        sum(x, axes=[-1]) | x.sum(-1)
        sum(x > 0, dim=1) | (x > 0).sum(1)
        prod(x, 0) | x.prod(0)
        max(x, [1]) - min(x, [1]) | x.amax(1) - x.amin(1)
        var(x, [0, 1]) | x.var((0, 1))
        add(*var_mean(x, [2], 0, True)) | torch.add(*torch.var_mean(x, 2, False, True))
        truediv(*welford(x, [1])[1:]) | x.var(1, correction=0)
        cumsum(x, -1) | x.cumsum(-1)
        cumprod(x, 0) | x.cumprod(0)
        cummin(x, 1, -0.5) | x.cummin(1).values.clamp(max=-0.5)
        cummax(x, 1) | x.cummax(1).values
    """
    check({"x": torch.randn(3, 4, 5)}, table, {"x": torch.randn(6, 2, 9)})


def test_views_at_several_sizes():
    table = """
        broadcast(x, [True, False, True, False]) | x[None, :, None]
        broadcast_in_dim(x, [n, -1, x.size(1)], [1, 2]) | x.expand(n, -1, -1)
        expand(sum(x, 1, True), x.shape()) | x.sum(1, keepdim=True).expand_as(x)
        reshape(x, [-1, 2]) | x.reshape(-1, 2)
        reshape(x, [at(shape(x), 0) * 2, div(size(x, -1), 2)]) | x.reshape(len(x) * 2, -1)
        permute(x, [-1, 0]) | x.T
        squeeze(broadcast(x, [False, True, False]), [1]) | x
        squeeze(broadcast_in_dim(x, [3, -1, -1], [1, 2]), [0], True) | x
        slice(x, [1, n], [99, -1], [1, 2]) | x[1:99, n:-1:2]
        slice(x, [0, -n], [where(n > 2, 1, 2), 99]) | x[: 1 if n > 2 else 2, -n:]
        pad(x, [n, -1], 1.5) | F.pad(x, (n, -1), value=1.5)
        pad(x, [0, 1, 2, 0]) | F.pad(x, (0, 1, 2, 0))
        cat([x, -x], -1) | torch.cat([x, -x], -1)
        cat([pad(x, [0, 0, 0, x.size(0)]), pad(x, [0, 0, x.size(0), 0])], 0, True) | x.repeat(2, 1)
        full([n, 2], 0.5, Half) | torch.full((n, 2), 0.5).half()
        iota(n + 1, 5, -2, Int32) | torch.arange(5, 3 - 2 * n, -2).int()
    """
    calls = [(3, 4, 2), (5, 8, 3), (7, 12, 5), (1, 2, 1)]
    first, *later = ({"x": torch.randn(rows, columns), "n": n} for rows, columns, n in calls)
    check(first, table, *later)


def test_indexing():
    inputs = {"x": torch.randn(5, 4), "i": torch.tensor([3, 0, 3]), "j": torch.rand(5, 4).argsort()}
    table = """
        index_select(x, i, 1) | x[:, i]
        index_select(x, broadcast(i, [False, True]), 0) | x[i]
        select(x, 2, -1) | x[:, 2]
        gather(x, slice(j, [0, 0], [2, 3]), 1) | x.gather(1, j[:2, :3])
        take_along_axis(x, broadcast(i - 4, [True, False]), 1) | x[:, i]
        scatter(x, slice(j, [0, 0], [4, 2]), -x, 1) | x.scatter(1, j[:4, :2], -x)
        scatter(x, slice(j, [0, 0], [5, 1]), 9.0, 1) | x.scatter(1, j[:, :1], 9.0)
        index_put_accumulate(x, i, index_select(x, i, 0)) | x.index_add(0, i, x[i])
        embedding_fwd(j, x) | x[j]
        argsort(x, 0, True) | x.argsort(0, True)
        topk(x, 2, -1, False)[0] | x.topk(2, largest=False).values
        topk(x, 3, 0)[1] | x.topk(3, 0).indices
    """
    check(inputs, table)


@pytest.mark.parametrize("order", [2.0, 1.0, math.inf])
def test_embedding_with_max_norm_shortens_the_rows_that_it_reads(order):
    rows, weight = torch.tensor([[4, 0], [4, 2]]), torch.randn(6, 5) * torch.rand(6, 1) * 2
    with FusionDefinition() as fd:
        handles = map(fd.from_pytorch, (rows, weight))
        fd.add_output(fd.ops.embedding_fwd(*handles, None, 0.9, order))
    shortened = weight.clone()
    want = F.embedding(rows, shortened, max_norm=0.9, norm_type=order)
    torch.testing.assert_close(
        [*fd.execute([rows, weight], device=DEVICE), weight], [want, shortened]
    )


def test_complex_numbers():
    inputs = {
        "z": torch.randn(3, 4, dtype=torch.cfloat),
        "w": torch.randn(4, dtype=torch.cfloat).conj(),
        "x": torch.randn(4),
    }
    table = """
        z * w + x | z * w + x
        exp(z) / (w - 2j) | z.exp() / (w - 2j)
        abs(z) + imag(w) * real(z) | z.abs() + w.imag * z.real
        sum(permute(z, [1, 0]), 1) | z.sum(0)
        where(x > 0, w, x) | torch.where(x > 0, w, x)
        pad(cat([z, z], 0), [1, 0], 1j) | torch.cat([torch.full((6, 1), 1j), z.repeat(2, 1)], 1)
        cast(x, ComplexDouble) | x.cdouble()
        z == w | z == w
    """
    check(inputs, table)


def test_float8():
    inputs = {"x": torch.randn(4, 6) * 20, "q": torch.randn(4, 6).to(torch.float8_e5m2)}
    table = """
        cast(x, Float8_e4m3fn) | x.to(torch.float8_e4m3fn)
        q * x | q.float() * x
        permute(q, [1, 0]) | q.T
    """
    check(inputs, table, rtol=0, atol=0)


@pytest.mark.parametrize("causal", [False, True])
def test_attention_and_its_gradients(causal):
    inputs = [torch.randn(2, 3, 9, 8) for _ in range(4)]
    with FusionDefinition() as fd:
        grad, *operands = map(fd.from_pytorch, inputs)
        result, sums, *state = fd.ops.sdpfa_fwd(*operands, is_causal=causal)
        gradients = fd.ops.sdpfa_bwd(grad, *operands, result, sums, None, causal, *state)
        for x in (result, *gradients):
            fd.add_output(x)
    got = fd.execute(inputs, device=DEVICE)
    leaves = [x.requires_grad_() for x in inputs[1:]]
    want = F.scaled_dot_product_attention(*leaves, is_causal=causal)
    torch.testing.assert_close(got, [want, *torch.autograd.grad(want, leaves, inputs[0])])


def test_attention_drops_the_same_weights_in_its_backward():
    """With the identity as values, the output is the weights, and their gradient its transpose."""
    eye = torch.eye(32).expand(2, 32, 32)
    inputs = [eye, torch.randn(2, 32, 32), torch.randn(2, 32, 32), eye]
    with FusionDefinition() as fd:
        grad, *operands = map(fd.from_pytorch, inputs)
        result, sums, *state = fd.ops.sdpfa_fwd(*operands, dropout_p=0.25)
        fd.add_output(result)
        fd.add_output(fd.ops.sdpfa_bwd(grad, *operands, result, sums, 0.25, None, *state)[2])
    weights, of_values = fd.execute(inputs, device=DEVICE)
    assert (weights == 0).float().mean().item() == pytest.approx(0.25, abs=0.05)
    torch.testing.assert_close(of_values, weights.mT)


@pytest.mark.parametrize("preference", ["generated", "library"])
def test_matmul_and_linear(preference, monkeypatch):
    monkeypatch.setattr(Target, "products", lambda _: Chooser(preference=preference))

    def inputs(rows):
        return {"x": torch.randn(2, rows, 4), "w": torch.randn(5, 4), "v": torch.randn(4)}

    table = """
        relu(linear(x, w)) | F.linear(x, w).relu()
        linear(x * 2.0, w, sum(w, 1)) | F.linear(x * 2, w, w.sum(1))
        matmul(x, permute(w, [1, 0])) | x @ w.T
        matmul(x, permute(x, [0, 2, 1])) | x @ x.mT
        matmul(x, v) | x @ v
        matmul(v, permute(x, [0, 2, 1])) | v @ x.mT
        matmul(v, v) | v @ v
        matmul(w, permute(x, [0, 2, 1])) | w @ x.mT
        matmul(broadcast(x, [False, True, False, False]), permute(x, [0, 2, 1])) | x[:, None] @ x.mT
        linear(x, v) | F.linear(x, v)
    """
    check(inputs(3), table, inputs(7))


@pytest.mark.parametrize("training", [True, False])
def test_batch_norm(training):
    x, (weight, bias, mean, var) = torch.randn(4, 3, 5), (torch.rand(3) + 0.5 for _ in range(4))
    with FusionDefinition() as fd:
        handles = [fd.from_pytorch(t) for t in (x, weight, bias, mean, var)]
        fd.add_output(fd.ops.batch_norm(*handles, 0.1, 1e-5, training)[0])
    statistics = [mean.clone(), var.clone()]
    want = F.batch_norm(x, *statistics, weight, bias, training)
    got = fd.execute([x, weight, bias, mean, var], device=DEVICE)
    torch.testing.assert_close([*got, mean, var], [want, *statistics])


def test_random_ops_follow_their_seeds():
    with FusionDefinition() as fd:
        seed, offset = fd.define_scalar(DataType.Int), fd.define_scalar(DataType.Int)
        drawn = fd.ops.uniform(2.0, 4.0, [20000], DataType.BFloat16)
        fd.add_output(drawn)
        fd.add_output(fd.ops.normal(1.0, 3.0, [20000], dtype=DataType.Float))
        fd.add_output(fd.ops.rand_like(drawn))
        fd.add_output(fd.ops.uniform(0.0, 1.0, [64], rng_seed=seed, rng_offset=offset))

    def run(generator, *keys):
        torch.manual_seed(generator)
        return fd.execute(keys, device=DEVICE)

    uniform, normal, unit, keyed = first = run(0, 5, 8)
    assert (uniform.min(), uniform.max() < 4) == (2, True)
    assert [normal.mean().item(), normal.std().item()] == pytest.approx([1, 3], abs=0.1)
    assert torch.stack([uniform, unit]).float().corrcoef()[0, 1].abs() < 0.05
    assert list(map(torch.equal, first, run(0, 6, 7))) == [True, True, True, False]
    assert list(map(torch.equal, first, run(1, 5, 8))) == [False, False, False, True]
    assert not torch.equal(keyed, run(0, 5, 9)[3])
