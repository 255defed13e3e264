"""Writes to part of an input, as to a cache of keys and values."""

import random

import pytest
import torch
from harness import check, compiled

import crossfuse

LAYERS, HEADS, LENGTH, WIDTH = 3, 2, 512, 8
ROW_BYTES = HEADS * WIDTH * 4


def by_index(cache, layer, at, row):
    cache[layer].index_copy_(1, at, row)


def by_bracket(cache, layer, at, row):
    cache[layer, :, at] = row


def by_slice(cache, layer, at, row):
    cache[layer, :, 7:8] = row


def by_select(cache, layer, at, row):
    cache[layer][:, 7].copy_(row[:, 0])


def by_transpose(cache, layer, at, row):
    cache.transpose(1, 2)[layer].index_put_((at,), row.transpose(0, 1))


def by_pages(cache, layer, at, row):
    slots = torch.cat([at, at + LENGTH])
    cache[layer].view(-1, WIDTH)[slots] = row[:, 0]


def by_unbind(cache, layer, at, row):
    cache.unbind()[layer].index_add_(1, at, row)


def by_accumulating(cache, layer, at, row):
    cache[layer, :, at] += row


def step_arguments():
    cache = torch.randn(LAYERS, HEADS, LENGTH, WIDTH)
    return cache, torch.tensor([5]), torch.randn(HEADS, 1, WIDTH)


def written(profile):
    return sum(launch.bytes_written for launch in profile.launches)


@pytest.mark.parametrize(
    "write",
    [by_index, by_bracket, by_slice, by_select, by_transpose, by_pages, by_unbind, by_accumulating],
)
def test_each_layer_writes_only_its_rows_of_a_stacked_cache(write):
    def fn(cache, at, row):
        for layer in range(LAYERS):
            write(cache, layer, at, row * 2)
            row = cache[layer].amax(1, keepdim=True) - row
        return row

    assert written(check(fn, step_arguments(), exact=True)) < LAYERS * 8 * ROW_BYTES


def test_a_call_reads_the_cache_where_it_lies():
    def fn(cache, at, row):
        for layer in range(LAYERS):
            by_index(cache, layer, at, row)
            row = cache[layer].median(1, keepdim=True).values * 2
        return row

    profile = check(fn, step_arguments(), exact=True, strict=False)
    assert written(profile) < LAYERS * 8 * ROW_BYTES


def test_old_rows_are_saved_and_not_the_whole_cache():
    def fn(cache, at, row):
        old = cache[1, :, at]
        cache[1, :, at] = cache[1, :, at + 1]
        cache[1, :, at + 1] = row
        return old + cache[1, :, at]

    assert written(check(fn, step_arguments(), exact=True)) < 8 * ROW_BYTES


@pytest.mark.parametrize("dtype", [torch.complex64, torch.uint64], ids=str)
def test_a_view_that_pytorch_holds_does_not_see_later_writes(dtype):
    def fn(cache, at, row):
        by_index(cache, 0, at, row)
        held = cache.clone().view(dtype)
        by_index(cache, 0, at + 1, held[0, :, :1].view(cache.dtype) * 2)
        return held, held.clone()

    check(fn, step_arguments(), strict=False)


def test_a_bad_position_raises_and_changes_no_other_layer():
    cache, _, row = step_arguments()
    before = cache.clone()
    if not cache.is_cpu:
        pytest.skip("a failed check stops the device")
    with pytest.raises(IndexError, match=f"index {LENGTH} is out of range for size {LENGTH}"):
        compiled(by_index)(cache, 1, torch.tensor([LENGTH]), row)
    assert torch.equal(cache, before)


def test_sizes_and_positions_may_change():
    def fn(cache, rows, start):
        for layer in range(2):
            cache[layer, :, start : start + rows.shape[1]] = rows
            rows = rows + cache[layer].amax(1, keepdim=True)
        return rows

    calls = [(torch.randn(2, 3, n, 8), torch.randn(3, m, 8), m + 2) for n, m in [(99, 4), (300, 5)]]
    assert written(check(fn, *calls, exact=True, dynamic=True)) < 8 * calls[-1][1].nbytes


def random_program(seed):
    """Writes through views, among reads whose results are used at any later time."""
    draw = random.Random(seed)
    views = """c[{i}]; c[:, {i}]; c[:, :, {i}]; c[{i}].t(); c.view(16, 4)[{i}::4];
        c.view(8, 8)[{i}:{i} + 4, 1::2]; c.permute(2, 0, 1)[{i}]; c.unbind(1)[{i}]""".split(";")
    reads = """{v}.clone(); {v} * 2; {v}[at.repeat(2)]; {v}.cumsum(0); {v}.sort().values;
        {v}.flip(0) + {x}; {v}.amax(0).expand(4, 4) - {x}; c.clone()[{i}]""".split(";")
    writes = """{v}.copy_({x}); {v}.add_({x}); {v}.index_copy_(1, at, {x}[:, :2]);
        {v}[at] = {x}[2:]; {v}[at] += 1; {v}[1:3] = {x}[:2]; {v}.index_add_(0, at // 4, {x}[:2]);
        {v}[:, at] = {v}[:, at - 1]; other.copy_({x}); other[at] = {v}[:2]""".split(";")
    lines, count = ["def fn(c, other, at, x0):"], 1
    for _ in range(12):
        view = draw.choice(views).strip().format(i=draw.randrange(4))
        parts = {"v": view, "x": f"x{draw.randrange(count)}", "i": draw.randrange(4)}
        if draw.random() < 0.5:
            lines.append(draw.choice(writes).strip().format(**parts))
        else:
            lines.append(f"x{count} = " + draw.choice(reads).strip().format(**parts))
            count += 1
    lines.append(f"return x{draw.randrange(count)} + x{count - 1}, x{draw.randrange(count)}, c[1]")
    return "\n    ".join(lines)


@pytest.mark.parametrize(
    "seed", [*range(6), *(pytest.param(n, marks=pytest.mark.full) for n in range(6, 200))]
)
def test_reads_see_the_writes_that_came_before_them(seed):
    exec(random_program(seed), scope := {})
    cache, other, x = (torch.randint(99, (4,) * rank).float() for rank in (3, 2, 2))
    check(scope["fn"], (cache, other, torch.tensor([3, 1]), x), exact=True, strict=False)


def test_a_static_cache_of_transformers_is_not_copied():
    hf = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 32, "vocab_size": 32, "num_hidden_layers": 1}
    config = hf.LlamaConfig(**sizes, num_attention_heads=2, num_key_value_heads=2)
    model, tokens = hf.LlamaForCausalLM(config).eval(), torch.tensor([[1, 2, 3]])
    results = []
    for step in (model, compiled(model)):
        cache = hf.StaticCache(config=config, max_cache_len=2048)
        with torch.no_grad(), crossfuse.profile() as profile:
            model(tokens, past_key_values=cache)
            logits = step(tokens[:, :1], past_key_values=cache).logits
        results.append((logits, cache.layers[0].keys, cache.layers[0].values))
    torch.testing.assert_close(*results)
    assert 0 < written(profile) < cache.layers[0].keys.nbytes / 4
