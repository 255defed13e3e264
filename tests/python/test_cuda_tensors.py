"""What only real CUDA tensors can show: PyTorch's memory, streams, graphs and rounding."""

import copy
import functools
import subprocess
import sys
import threading
from pathlib import Path

import harness
import pytest
import torch
import torch.nn.functional as F
from harness import expressions
from torch.utils.checkpoint import checkpoint

import crossfuse
from crossfuse.nvfuser import DataType, FusionDefinition

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

GPU = "cuda:0"
check = functools.partial(harness.check, device=None)
check_each = functools.partial(harness.check_each, device=None)
compiled = functools.partial(harness.compiled, device=None)
leaf = functools.partial(harness.leaf, device=GPU)
randn = functools.partial(torch.randn, device=GPU)
on_cpu = functools.partial(torch.tensor, device="cpu")

SCALAR_RULES = """
    x + 0.3; 0.3 - x; x * 0.3; x / 0.3; x / 1.7; x / 127; 0.3 / x; x // 0.3; x % 0.3; x.fmod(0.3)
    x.add(y, alpha=0.3); x.sub(0.7, alpha=0.3); x.div(0.3, rounding_mode="trunc")
    x + s; s - x; s * x; x * s; x / s; s / x; x < s; x.maximum(s)
    x + t; x * t; t * x; x / t; x < t
    x == 0.3; x >= 0.3; x.clamp(-0.3, 0.3); x.where(y > 0, 0.3); x.masked_fill(y > 0, 0.3)
    x**2; x**3; x**-1; x**-2; x.abs() ** 0.5; x / y; x // y; x % y; x.div(y, rounding_mode="trunc")
    x.lerp(y, 0.3); x.lerp(y, 0.7); F.leaky_relu(x, 0.3); x.round(decimals=1)
    torch.arange(0.1, 50, 0.3, dtype=x.dtype, device=x.device)
"""


@pytest.fixture(autouse=True)
def no_default_device():
    """Dynamo cannot trace `item` while one is set."""
    torch.set_default_device(None)
    yield
    if harness.TENSORS != "cpu":
        torch.set_default_device(harness.TENSORS)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_scalars_round_as_in_eager(dtype):
    x, y = randn(2, 4099).to(dtype)
    scalars = torch.tensor(0.3, dtype=torch.float64, device="cpu"), torch.tensor(0.3, device=GPU)
    check_each(expressions("x, y, s, t", SCALAR_RULES), (x, y, *scalars), exact=True)


def test_numbers_and_cpu_scalars_are_never_stale():
    def fn(x, scale, count, step):
        step += 1
        return x * scale / count + step, x / step

    calls = [(randn(n, 33), 0.1 * n, n + 2, on_cpu(float(n))) for n in (5, 9, 70)]
    profile = check(fn, *calls, dynamic=True, exact=True)
    assert {launch.device for launch in profile.launches} == {GPU}


def test_a_transformer_block_under_autocast():
    def fn(ids, table, qkv, gain):
        with torch.autocast("cuda", torch.bfloat16):
            x = F.layer_norm(F.embedding(ids, table), (64,), gain)
            q, k, v = (x @ qkv / 8).view(2, 24, 3, 2, 32).permute(2, 0, 3, 1, 4)
            mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
            x = F.rms_norm(x + mixed.transpose(1, 2).flatten(2), (64,), gain)
            return F.cross_entropy((F.gelu(x) @ table.t() / 8).flatten(0, 1), ids.flatten())

    ids = torch.randint(0, 101, (2, 24), device=GPU)
    check(fn, (ids, leaf(101, 64), leaf(64, 192), leaf(64)), rtol=3e-2, atol=3e-2)


def test_masked_attention_keeps_what_its_library_saves():
    def fn(q, k, v, mask):
        return F.scaled_dot_product_attention(q * 2, k, v, mask > -1).tanh()

    check(fn, (*(leaf(2, 2, 13, 16) for _ in "qkv"), randn(13, 13)), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("training", [True, False])
def test_batch_norm_is_fused_where_eager_calls_cudnn(training):
    def fn(x, gain, bias, mean, var):
        return F.batch_norm(x, mean, var, gain, bias, training).relu()

    with torch.inference_mode(not training):
        make = leaf if training else randn
        args = make(4, 8, 9, 9), make(8), make(8), randn(8), randn(8).abs()
        check(fn, args, rtol=1e-3, atol=1e-3)


def test_views_at_any_offset_and_writes_to_them():
    def fn(x, cache, position):
        cache.index_copy_(0, position, x[:1] * 2)
        return x.t() + 1, x[1]

    base, position = randn(1000).half(), torch.tensor([3], device=GPU)
    calls = [(base[i : i + 64].view(4, 16), randn(9, 16).half(), position) for i in (0, 1, 4)]
    check(fn, *calls, exact=True)


def test_transfers_fallbacks_and_empty_tensors():
    def fn(x, host, empty):
        y = torch.linalg.qr(x + host.to(x.device)[None]).R * 2
        return y.cpu() + 1, y.sum().item(), empty.sum(0) + 1

    check(fn, (randn(50), randn(50).cpu(), randn(0, 3)), strict=False, rtol=1e-5, atol=1e-4)


def test_items_are_numbers_and_sizes():
    def fn(x, count):
        n = count.item()
        torch._check(n >= 0)
        torch._check(n < x.shape[0])
        return x[torch.arange(n, device=GPU)].exp(), x * x.max().item()

    check(fn, *[(randn(9), torch.tensor(n, device=GPU)) for n in (4, 0)])


def test_both_directions_run_on_the_current_stream_of_any_thread():
    fn = compiled(lambda x: (x * 3).sin())
    x = leaf(1 << 16)
    fn(x).sum().backward()
    torch.cuda.synchronize()
    found = []

    def work():
        with torch.cuda.stream(torch.cuda.Stream()):
            late = torch.zeros(1 << 16, device=GPU)
            torch.cuda._sleep(50_000_000)  # A kernel on any other stream would see the zeros.
            y = fn(late.copy_(x.detach()).requires_grad_())
            torch.cuda._sleep(50_000_000)
            (gradient,) = torch.autograd.grad(y, late, torch.ones_like(y))
            found.extend([y.detach().cpu(), gradient.cpu()])

    thread = threading.Thread(target=work)
    thread.start()
    thread.join()
    scaled = x.detach().cpu() * 3
    torch.testing.assert_close(found, [scaled.sin(), 3 * scaled.cos()])


def test_a_warm_call_never_waits_and_its_memory_is_pytorchs():
    fn, x = compiled(lambda x: F.dropout(x - x.mean(), 0.5)), randn(1 << 20)
    fn(x)
    torch.cuda.synchronize()
    before = torch.cuda.memory_allocated()
    torch.cuda._sleep(500_000_000)
    y = fn(x)
    assert not torch.cuda.current_stream().query()
    assert torch.cuda.memory_allocated() - before == y.nbytes


@pytest.mark.parametrize("way", ["last_call", "own_graph", "cuda_graphs", "replay"])
def test_a_bad_index_fails_the_next_synchronization_and_is_printed(way):
    command = [sys.executable, Path(__file__).with_name("bad_index.py"), way]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert f"{way} raised" in result.stdout
    assert "index: index -9 is out of range for size 8, at bad_index.py:" in result.stderr


def test_a_captured_graph_draws_fresh_numbers_on_each_replay():
    fn, x = compiled(lambda x: F.dropout(x + 1, 0.5)), torch.zeros(4096, device=GPU)
    fn(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = fn(x)

    def replay():
        graph.replay()
        return y.clone()

    torch.manual_seed(3)
    plain = [fn(x), fn(x)]
    torch.manual_seed(3)
    replayed = [replay(), replay()]
    assert not torch.equal(*replayed)
    torch.testing.assert_close(replayed, plain, rtol=0, atol=0)
    x.fill_(2)
    assert replay().unique().tolist() == [0, 6]


def test_reduce_overhead_replays_inference():
    fn = torch.compile(
        lambda x, w: (x @ w).softmax(-1), backend="crossfuse", mode="reduce-overhead"
    )
    w = randn(16, 16)
    for rows in (8, 8, 8, 8, 5, 5, 5, 5):
        x = randn(rows, 16)
        with crossfuse.profile() as profile:
            y = fn(x, w)
        torch.testing.assert_close(y, (x @ w).softmax(-1))
    assert not profile.launches


def test_reduce_overhead_replays_training():
    layers = [torch.nn.Linear(16, 32), torch.nn.BatchNorm1d(32), torch.nn.GELU()]
    eager = torch.nn.Sequential(*layers, torch.nn.Linear(32, 1)).to(GPU)
    model = copy.deepcopy(eager)
    runs = [eager, torch.compile(model, backend="crossfuse", mode="reduce-overhead")]
    optimizers = [torch.optim.SGD(m.parameters(), 0.05) for m in (eager, model)]
    for x in randn(6, 20, 16):
        for run, optimizer in zip(runs, optimizers, strict=True):
            with crossfuse.profile() as profile:
                run(x).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    torch.testing.assert_close(model.state_dict(), eager.state_dict(), rtol=1e-3, atol=1e-4)
    assert not profile.launches


def test_reduce_overhead_keeps_random_numbers_and_cpu_scalars_fresh():
    options = {"backend": "crossfuse", "mode": "reduce-overhead"}
    drop = torch.compile(lambda x: F.dropout(x, 0.5), **options)
    scale = torch.compile(lambda x, s: x * s, **options)
    x = torch.ones(4096, device=GPU)
    assert len({tuple(drop(x).tolist()) for _ in range(5)}) == 5
    assert [scale(x, on_cpu(float(i)))[0].item() for i in range(5)] == [0, 1, 2, 3, 4]


def test_checkpointing_replays_dropout():
    def fn(x):
        return checkpoint(lambda t: F.dropout(t, 0.5).square(), x, use_reentrant=False)

    x = torch.ones(300, device=GPU, requires_grad=True)
    y = compiled(fn)(x)
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], 2 * y)


def test_a_compiled_optimizer_follows_eager():
    models = [torch.nn.Linear(5, 3).to(GPU)]
    models.append(copy.deepcopy(models[0]))
    steps = [torch.optim.AdamW(m.parameters(), 0.1).step for m in models]
    steps[1] = torch.compile(steps[1], backend="crossfuse", options={"strict": True})
    for x in randn(3, 4, 5):
        for model, step in zip(models, steps, strict=True):
            model.zero_grad()
            model(x).square().sum().backward()
            step()
    torch.testing.assert_close(*(list(m.parameters()) for m in models), rtol=1e-4, atol=1e-5)


def test_a_fusion_definition_runs_and_is_captured():
    with FusionDefinition() as fd:
        t = fd.define_tensor(shape=[-1, -1], contiguity=[True, True], dtype=DataType.Float)
        fd.add_output(fd.ops.sum(fd.ops.mul(t, t), [1]))
        fd.add_output(fd.ops.rand_like(t))
    x = randn(7, 300)
    fd.validate([x])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        total, noise = fd.execute([x])
    graph.replay()
    first = noise.clone()
    graph.replay()
    torch.testing.assert_close(total, (x * x).sum(1))
    assert not torch.equal(noise, first)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_kernels_and_results_go_to_the_tensors_gpu_whichever_is_current():
    for device in ("cuda:1", "cuda:0"):
        profile = check(lambda x: F.gelu(x).sum(1), (harness.leaf(9, 70, device=device),))
        assert {launch.device for launch in profile.launches} == {device}
        assert torch.cuda.current_device() == 0
