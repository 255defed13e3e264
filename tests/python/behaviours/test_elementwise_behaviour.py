"""Elementwise programs: types, special values, scalars and broadcasting."""

import itertools
import math
import random

import pytest
import torch
import torch.nn.functional as F
from harness import check, check_each, expressions

SPECIAL = [-math.inf, -12, -math.pi, -1, -0.5, -0.0, 0, 0.5, 1, math.e, 12, math.inf, math.nan]
INTEGERS = [torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64]
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


def sample(dtype, *, shuffled=False):
    """Special values, for a type that has them, and then random ones."""
    values = torch.cat([torch.tensor(SPECIAL), torch.randn(51) * 5])
    if not dtype.is_floating_point:
        values = values.nan_to_num(3, 100, -100).long()
    return (values[torch.randperm(64)] if shuffled else values).to(dtype)


def in_tiers(cases, quick):
    return [pytest.param(c, id=str(c), marks=() if c in quick else pytest.mark.full) for c in cases]


def accepted_by_eager(table, *args):
    kept = {}
    for name, fn in table.items():
        try:
            fn(*args)
        except (RuntimeError, TypeError):
            continue
        kept[name] = fn
    return kept


@pytest.mark.parametrize("dtype", in_tiers(INTEGERS + FLOATS, [torch.int16, torch.bfloat16]))
def test_unary_ops_after_a_product(dtype):
    names = """abs acos asin atan bitwise_not ceil cos cosh erf erfc exp expm1 floor frac lgamma log
        log10 log1p log2 neg reciprocal relu round rsqrt sigmoid sin sinh sqrt tan tanh trunc"""
    ops = [getattr(torch, name) for name in names.split()] + [F.gelu, F.silu, F.softplus]
    table = {op.__name__: lambda x, one, op=op: op(x * one) for op in ops}
    args = sample(dtype), torch.ones(1, dtype=dtype)
    table = accepted_by_eager(table, *args)
    assert len(table) >= 30
    # Eager's own gelu of infinity is infinity or NaN, according to the library behind it.
    table.pop("gelu", None)
    if dtype.is_floating_point:
        table["gelu"] = lambda x, one: F.gelu((x * one).clamp(max=1e4))
    check_each(table, args)


MIXED = list(itertools.permutations([torch.int32, torch.int64, *FLOATS], 2))


@pytest.mark.parametrize("dtypes", in_tiers(MIXED, [(torch.int32, torch.float64)]))
def test_binary_ops_on_two_types(dtypes):
    names = "atan2 div eq fmod ge gt le lt max min mul ne pow remainder".split()
    table = expressions("x, y, z", ";".join(f"torch.{name}(x, y) + z" for name in names))
    x, y = sample(dtypes[0]), sample(dtypes[1], shuffled=True)
    y = y if y.is_floating_point() else y.masked_fill(y == 0, 1)
    check_each(table, (x, y, torch.tensor([2], dtype=dtypes[0])))


def test_bitwise_chains():
    chains = "~(i + 1); ~(p & q); (p & q) | r; (p & q) ^ r; (i & j) | k; (i & j) ^ k"
    table = expressions("i, j, k, p, q, r", chains + "; (i & j) << k; (i & j) >> k")
    i, j, k = torch.randint(-70, 70, (3, 6, 40))
    profile = check_each(table, (i, j, k, *(torch.rand(3, 6, 40) < 0.5)), exact=True)
    assert len(profile.launches) == 1


def test_narrow_floats_round_after_each_op_and_each_cast():
    def program(*triples):
        results = []
        for x, y, z in triples:
            total = x + y
            results += [total, torch.add(y, z, alpha=0.5), total + z + 2.0]
            results += [(x * 1.7).to(dtype) * 3.0 for dtype in FLOATS[:3]]
            results.append((x < 0.25).type_as(y))
        return results

    triples = tuple(tuple((torch.randn(3, 5, 16) * 40).to(dtype)) for dtype in FLOATS[:3])
    check(program, triples, exact=True)


def test_scalars_and_tensors_of_rank_zero_promote_only_to_a_higher_kind():
    def program(tensors, wide, single, number):
        pairs = [(x, y) for x in tensors for y in (wide, single, number)]
        return [(x + y).abs() for x, y in pairs], (single + 1.0).relu()

    tensors = [sample(dtype) for dtype in (torch.int64, *FLOATS[:3])]
    check(program, (tensors, sample(torch.float64), torch.tensor(2.5).double(), 3.0))


@pytest.mark.parametrize("dtype", in_tiers(FLOATS, [torch.float32]))
def test_ternary_ops_with_scalar_arguments(dtype):
    table = expressions(
        "x, y, z, low, high, count",
        """
        torch.add(x.relu(), y, alpha=high); 2.0 * torch.where(z > 0, x, y)
        2.0 * x.clamp(min=low); 2.0 * x.clamp(low, high); 2.0 * x.clamp(min=count)
        2.0 * x.clamp(low, count); 2.0 * x.clamp(-count, high); 2.0 * x.clamp(-count, count)
        2.0 * F.threshold(x, low, high); 2.0 * F.threshold(x, count, 10)
        2.0 * torch.lerp(y, z, z.sigmoid()); 2.0 * torch.lerp(y, z, high)
        torch.addcmul(x + 0.5, y, z); torch.addcmul(x + 0.5, y, z, value=0.75)
        torch.addcmul(x + 0.5, y, z, value=high)
        """,
    )
    args = sample(dtype), *torch.randn(2, 64).to(dtype), -0.25, 0.75, 3
    assert len(check_each(table, args).launches) == 1


def test_tensor_bounds_and_choices_promote_together():
    def program(triples):
        return [(x.clamp(y, z) + 2, torch.where(x > 0, y, z)) for x, y, z in triples]

    orders = itertools.permutations([torch.float16, torch.float32, torch.float64])
    check(program, ([[sample(d, shuffled=True) for d in order] for order in orders],), exact=True)


@pytest.mark.parametrize(
    "shapes",
    [
        [(3, 5, 6, 8), (6, 8), (1, 6, 8)],
        [(3, 1, 6, 8), (5, 6, 8), (5, 6, 1)],
        [(5, 6, 8), (3, 5, 6, 8), (3, 1, 6, 8)],
    ],
)
def test_a_value_that_is_broadcast_two_ways_needs_one_launch(shapes):
    def program(x, y, z, number):
        shared = x + 12.0
        return (shared + y) + (shared + z.expand(3, 5, 6, 8)) + number

    args = *map(torch.randn, shapes), 2.0
    assert len(check(program, args, exact=True).launches) == 1


def test_halves_of_a_result_fuse_with_what_makes_and_uses_them():
    def program(x, y, scale):
        top, bottom = (x + y).chunk(2)
        return ((top + bottom) * scale).relu()

    args = torch.randn(6, 9), torch.randn(6, 9), torch.randn(3, 9)
    assert len(check(program, args, exact=True).launches) == 1


def test_sizes_ranks_and_scalars_may_change_between_calls():
    shapes = [((3, 4, 9), (4, 9)), ((5, 7, 2), (7, 2)), ((6, 11), (6, 1))]
    calls = [(torch.randn(a), torch.randn(b), 0.5 * len(b) + a[0]) for a, b in shapes]
    profile = check(lambda x, y, number: x + y + number, *calls, dynamic=None, exact=True)
    assert len(profile.launches) == 1


@pytest.mark.parametrize("seed", in_tiers(range(12), [0]))
def test_a_random_graph_of_broadcasting_ops(seed):
    draw = random.Random(seed)
    shapes = [[draw.choice([n, n, 1]) for n in (3, 5, 2, 7)][draw.randrange(4) :] for _ in range(4)]
    unary = [torch.neg, torch.relu, torch.abs, lambda x: x * 0.3]
    binary = [torch.add, torch.sub, torch.mul, torch.minimum]
    steps = [
        (draw.choice(ops), draw.sample(range(count), arity))
        for count in range(4, 28)
        for arity, ops in [draw.choice([(1, unary), (2, binary), (2, binary)])]
    ]

    def program(*inputs):
        values = list(inputs)
        for op, operands in steps:
            values.append(op(*[values[i] for i in operands]))
        return values[8::3]

    check(program, tuple(map(torch.randn, shapes)), rtol=0, atol=0)
