"""The option `freezing`, which computes once what depends only on parameters and buffers."""

import concurrent.futures
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from harness import TENSORS, agree, compiled
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.utils import parametrizations

import crossfuse
from crossfuse.pytorch.freezing import frozen


class Layer(nn.Module):
    """Calls `fn(self, x)`. The parts that are plain tensors become buffers."""

    def __init__(self, fn, **parts):
        super().__init__()
        self.fn = fn
        for name, part in parts.items():
            is_buffer = not isinstance(part, nn.Module | nn.Parameter)
            (self.register_buffer if is_buffer else self.__setattr__)(name, part)

    def forward(self, x):
        return self.fn(self, x)


def parameter(*shape, dtype=torch.float32):
    return nn.Parameter(torch.randn(shape).to(dtype))


def freeze(fn, **options):
    return compiled(fn, freezing=True, **options)


@pytest.fixture(autouse=True)
def kept(monkeypatch):
    """For each time that values were computed, their types, shapes and memory."""
    found, finish = [], frozen._finish

    def recorded(values):
        found.append([(x.dtype, *x.shape, StorageWeakRef(x.untyped_storage())) for x in values])
        return finish(values)

    monkeypatch.setattr(frozen, "_finish", recorded)
    with torch.no_grad():
        yield found


def forms(values):
    return sorted((x[:-1] for x in values), key=str)


def gated(m, x):
    return x * m.w.sigmoid()


def autocast(m, x):
    with torch.autocast(TENSORS, torch.bfloat16):
        return m.a(m.a(x)), m.a.weight[x.argmax(1)]


def int4(m, x):
    codes = torch.stack([m.packed & 15, m.packed >> 4], -1).flatten(-2).to(x.dtype) - 8
    return F.linear(x, (codes * m.scale.exp()).flatten(1))


def rotary(m, x):
    angles = torch.outer(torch.arange(5.0), m.frequency).repeat(1, 2)
    return x * angles.cos() + x.roll(8, -1) * angles.sin()


def codes(*shape):
    return torch.randint(100, shape, dtype=torch.uint8)


f32, bf16 = torch.float32, torch.bfloat16
CASES = {
    "autocast": (lambda: Layer(autocast, a=nn.Linear(16, 16)), [(bf16, 16), (bf16, 16, 16)]),
    "norm_scale": (
        lambda: Layer(lambda m, x: x * (1 + m.w.float()), w=parameter(16, dtype=bf16)),
        [(f32, 16)],
    ),
    "weight_norm": (lambda: parametrizations.weight_norm(nn.Linear(16, 9)), [(f32, 9, 16)]),
    "lora": (
        lambda: Layer(
            lambda m, x: F.linear(x, m.w + m.b @ m.a * 0.5),
            w=parameter(9, 16),
            a=parameter(2, 16),
            b=parameter(9, 2),
        ),
        [(f32, 9, 16)],
    ),
    "rotary": (lambda: Layer(rotary, frequency=torch.rand(8)), [(f32, 5, 16)] * 2),
    "table_of_no_weight": (lambda: Layer(lambda m, x: x + torch.arange(16.0).sin()), [(f32, 16)]),
    "int4": (
        lambda: Layer(int4, packed=codes(9, 2, 4), scale=-torch.rand(9, 2, 1)),
        [(f32, 9, 2, 1)],
    ),
    "int8": (
        lambda: Layer(lambda m, x: x @ (m.w.float() * m.s), w=codes(16, 40), s=torch.rand(40)),
        [],
    ),
    "sums_of_codes": (
        lambda: Layer(lambda m, x: x @ m.w.float() - m.w.sum(0), w=codes(16, 9)),
        [(torch.int64, 9)],
    ),
    "quantized_here": (
        lambda: Layer(lambda m, x: x @ ((m.w * 9).to(torch.int8) / 9), w=parameter(16, 9)),
        [(torch.int8, 16, 9)],
    ),
    "widened": (lambda: Layer(lambda m, x: x @ m.w.float(), w=parameter(16, 9, dtype=bf16)), []),
    "widened_part": (
        lambda: Layer(lambda m, x: x * m.w[:5].float(), w=parameter(99, 16, dtype=bf16)),
        [],
    ),
    "broadcast": (
        lambda: Layer(lambda m, x: x * (m.a + m.b), a=parameter(5, 1), b=parameter(16)),
        [],
    ),
    "mask": (lambda: Layer(lambda m, x: x * torch.ones(5, 16).tril()), []),
    "attribute": (lambda: Layer(lambda m, x: x * CONSTANT.exp()), []),
}
CONSTANT = torch.randn(16)


@pytest.mark.parametrize("name", CASES)
def test_what_is_kept(name, kept):
    make, expected = CASES[name]
    module, x = make(), torch.randn(5, 16)
    # A generated product's order of addition depends on what is fused into it.
    want, run = compiled(module, products="library")(x), freeze(module, products="library")
    for _ in range(3):
        torch.testing.assert_close(run(x), want, rtol=0, atol=0)
    torch.testing.assert_close(want, module(x), rtol=1e-4, atol=1e-3)
    torch.testing.assert_close(freeze(module)(x), want, rtol=1e-4, atol=1e-3)
    assert [*map(forms, kept)] == ([sorted(expected, key=str)] * 2 if expected else [])


def test_a_warm_call_does_not_do_the_work_again():
    run, x = freeze(CASES["weight_norm"][0](), products="library"), torch.randn(5, 16)
    run(x)
    with crossfuse.profile() as profile:
        run(x)
    assert not profile.launches


@pytest.mark.cpu
def test_a_weight_is_packed_along_the_summed_dim(kept):
    module = Layer(lambda m, x: m.linear(x @ m.w), w=parameter(32, 48), linear=nn.Linear(48, 64))
    x = torch.randn(5, 32)
    torch.testing.assert_close(freeze(module)(x), module(x))
    assert forms(kept[0]) == [(f32, 48, 32)]


def test_instances_share_the_code_and_not_the_values(shortcuts, kept):
    modules, x = [Layer(gated, w=parameter(16)) for _ in range(5)], torch.randn(16)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for module in modules * 3:
            torch.testing.assert_close(freeze(module)(x), module(x))
    assert len(kept) == 5


def test_changes_that_pytorch_records_are_followed(kept):
    module, x = Layer(gated, w=parameter(16)), torch.randn(16)
    run = freeze(module)
    changes = [
        lambda: None,
        lambda: setattr(module, "w", parameter(16)),
        lambda: setattr(module.w, "data", torch.randn(16)),
        lambda: [setattr(module.w, "data", module.w + 1) for _ in range(2)],
        lambda: module.load_state_dict({"w": torch.randn(16)}),
        lambda: compiled(lambda: module.w.mul_(2))(),
    ]
    for change in changes:
        change()
        for _ in range(2):
            torch.testing.assert_close(run(x), module(x))
    assert len(kept) == len(changes)
    assert [values[0][-1].expired() for values in kept] == [True] * 5 + [False]


def test_a_freed_module_takes_its_values_along(kept):
    for _ in range(5):
        module = Layer(gated, w=parameter(16))
        freeze(module)(torch.randn(16))
        weight = weakref.ref(module.w)
        del module
        gc.collect()
        assert weight() is None and kept[-1][0][-1].expired()
    assert len(kept) == 5


def reading(m, x):
    return x * m.w.sigmoid() + m.cache.tanh()


def updating(m, x):
    m.cache[:4] += x[:4]
    return reading(m, x)


def replacing(m, x):
    m.cache = reading(m, x)
    return m.cache + 1


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("writer", ["itself", "replacing", "another graph", "eager"])
def test_a_buffer_that_keeps_changing_is_not_frozen(writer, mode, kept):
    def scenario(wrap):
        fn = {"itself": updating, "replacing": replacing}.get(writer, reading)
        module = Layer(fn, w=parameter(16), cache=torch.zeros(16))
        run, write, found = (
            wrap(module),
            wrap(updating) if writer == "another graph" else updating,
            [],
        )
        for _ in range(12):
            found.append(run(x := torch.randn(16)))
            if fn is reading:
                write(module, x)
        return found

    with mode():
        agree(scenario, freezing=True)
    assert 0 < len(kept) <= 5 and forms(kept[-1]) == [(f32, 16)]


def test_a_buffer_of_inference_mode_is_never_trusted():
    usual = Layer(reading, w=parameter(16), cache=torch.zeros(16))
    with torch.inference_mode():
        special, x = Layer(reading, w=usual.w, cache=torch.zeros(16)), torch.randn(16)
        for module in (usual, special, special):
            module.cache += 1
            torch.testing.assert_close(freeze(module)(x), module(x))


def test_results_are_the_callers_to_change(kept):
    def fn(m, x):
        gate = m.w.T.sigmoid()
        return gate, gate[1], m.w.T.sigmoid(), m.w[0], x * gate

    module, x = Layer(fn, w=torch.randn(3, 16)), torch.randn(3)
    run = freeze(module)
    for _ in range(2):
        got, want = run(x), module(x)
        for results in (got, want):
            results[0].zero_()
        torch.testing.assert_close(got, want, check_stride=True)
        assert got[3].data_ptr() == module.w.data_ptr()
    assert len(kept) == 1


def test_random_numbers_are_drawn_on_each_call():
    run = freeze(
        Layer(lambda m, x: x + F.dropout(m.w.exp()) + torch.rand(99).sin(), w=parameter(99))
    )
    x = torch.zeros(99)
    assert (run(x) != run(x)).all()


@pytest.mark.parametrize("fused", [False, True])
def test_training_between_evaluations(fused, kept):
    def scenario(wrap):
        module, x = parametrizations.weight_norm(nn.Linear(16, 9)), torch.randn(5, 16)
        run, optimizer, found = (
            wrap(module),
            torch.optim.SGD(module.parameters(), 0.1, fused=fused),
            [],
        )
        for i in range(5):
            with torch.enable_grad():
                optimizer.zero_grad()
                run(x).square().mean().backward()
            (torch.compile(optimizer.step, backend="eager") if i == 2 else optimizer.step)()
            found += run(x), run(x), [p.grad for p in module.parameters()]
        return found

    agree(scenario, freezing=True, strict=False)
    assert len(kept) == 5


def test_symbolic_sizes_and_graph_breaks(kept):
    def fn(m, x):
        x = gated(m, x) + torch.arange(len(x)).sin()[:, None]
        torch._dynamo.graph_break()
        return x[x[:, 0] > 0] / m.w.exp()

    module = Layer(fn, w=parameter(16))
    run = torch.compile(module, backend="crossfuse", dynamic=True, options={"freezing": True})
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        for rows in (5, 9, 3):
            torch.testing.assert_close(run(x := torch.randn(rows, 16)), module(x))
    assert len(kept) == 2


@pytest.mark.cpu
def test_an_error_in_what_is_frozen_is_raised_by_every_call():
    run = freeze(Layer(lambda m, x: x + m.w[m.at], w=parameter(16), at=torch.tensor([3, 16])))
    for _ in range(2):
        with pytest.raises(IndexError, match="16"):
            run(torch.randn(2))


@pytest.mark.cpu
def test_threads():
    modules, x = [Layer(gated, w=parameter(1 << 16)) for _ in range(4)], torch.randn(1 << 16)
    run = freeze(gated)
    run(modules[0], x)

    def work(module):
        with torch.no_grad():
            torch.testing.assert_close(run(module, x), module(x))

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(work, modules * 8))


def test_it_is_off_by_default(kept):
    module, x = Layer(gated, w=parameter(16)), torch.randn(16)
    (run := compiled(module))(x)
    module.w.data.mul_(2)
    torch.testing.assert_close(run(x), module(x))
    assert not kept


def test_recorded_graphs_read_each_instances_values(kept):
    modules, x = [Layer(gated, w=parameter(16)) for _ in range(2)], torch.randn(16)
    for module in modules * 4:
        torch.testing.assert_close(freeze(module, cuda_graphs=True)(x).clone(), module(x))
    assert len(kept) == 2
