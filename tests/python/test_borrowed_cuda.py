"""Plans on memory and streams that PyTorch borrows from the CUDA simulator.

The simulator runs a stream's work only when something waits for it, so a launch on the wrong stream
or a needless wait shows every time. test_simulated_cuda.py runs these in a process of their own.
"""

import sys
import threading

import pytest
import torch
import torch.nn.functional as F
from harness import check, compiled, leaf

import crossfuse

pytestmark = pytest.mark.skipif("simulated_torch" not in sys.modules, reason="needs the simulator")


def late(values):
    """A tensor that gets these values only when the current stream's work is done."""
    x = torch.zeros(values.shape, device="cuda")
    torch.cuda.synchronize()
    return x.copy_(values, non_blocking=True)


def test_a_call_goes_on_the_current_stream_and_does_not_wait():
    fn, values = compiled(lambda x: (x - x.mean()).abs()), torch.randn(70_000, device="cpu")
    fn(late(values))
    with torch.cuda.stream(torch.cuda.Stream()):
        x = late(values)
        before = torch.cuda.memory_allocated()
        y = fn(x)
        assert 0 <= torch.cuda.memory_allocated() - before - y.nbytes < 512
        assert torch.cuda.default_stream().query()
        assert not torch.cuda.current_stream().query()
        torch.testing.assert_close(y.cpu(), (values - values.mean()).abs())


def test_queued_calls_share_freed_memory_in_the_order_of_their_stream():
    fn = compiled(lambda x: x - x.sum(0) / 4096)
    inputs = [torch.randn(4096, 8) + i for i in range(3)]
    fn(inputs[0])
    torch.cuda.synchronize()
    results = []
    for stream, x in zip([torch.cuda.Stream(), torch.cuda.Stream()] * 3, inputs * 2, strict=True):
        with torch.cuda.stream(stream):
            results.append(fn(fn(x)))
    torch.cuda.synchronize()
    torch.testing.assert_close(results, [x - x.mean(0) for x in inputs] * 2)


def test_a_thread_with_no_context_can_call():
    fn, x, results = compiled(lambda x: x.sin()), torch.randn(100), []
    fn(x)
    thread = threading.Thread(target=lambda: results.append(fn(x)))
    thread.start()
    thread.join()
    torch.testing.assert_close(results, [x.sin()])


def test_a_training_step_with_a_library_call():
    def fn(x, weight, gain, target):
        return F.cross_entropy(F.layer_norm(x @ weight, (33,), gain), target)

    with torch.cuda.stream(torch.cuda.Stream()):
        args = leaf(20, 16), leaf(16, 33), leaf(33), torch.randint(0, 33, (20,))
        profile = check(fn, args, rtol=1e-4, atol=1e-5)
    assert {(launch.device, launch.simulated) for launch in profile.launches} == {("cuda:0", True)}


def test_cpu_scalars_are_read_when_the_call_is_made():
    fn, x = compiled(lambda x, s: x * s), torch.ones(5)
    scale = torch.tensor(0.0, device="cpu")
    results = [fn(x, scale.fill_(i)) for i in range(3)]
    assert [y[0].item() for y in results] == [0, 1, 2]


def test_scalars_follow_cudas_rounding():
    def fn(x, low, scale):
        return x / 1.7, low + 0.3, low * scale

    x, scale = torch.randn(999, device="cpu"), torch.tensor(0.3, device="cpu")
    low = x.bfloat16()
    got = [y.cpu() for y in compiled(fn)(x.cuda(), low.cuda(), scale)]
    # A division is a multiplication, and a scalar is not rounded to the tensor's type first.
    want = [x * (1 / 1.7), (low.float() + 0.3).bfloat16(), (low.float() * scale).bfloat16()]
    torch.testing.assert_close(got, want, rtol=0, atol=0)
    assert not torch.equal(got[0], x / 1.7)


def test_a_graph_replays_on_new_values():
    fn, x = compiled(lambda x: (x - x.amax(0)).exp()), torch.randn(3000, 8)
    fn(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = fn(x)
    for _ in range(2):
        x.copy_(torch.randn(3000, 8))
        graph.replay()
        torch.testing.assert_close(y, (x - x.amax(0)).exp())


def test_reduce_overhead_replays():
    fn = torch.compile(lambda x: x.softmax(-1), backend="crossfuse", mode="reduce-overhead")
    for x in torch.randn(4, 8, 16):
        with crossfuse.profile() as profile:
            y = fn(x)
        torch.testing.assert_close(y, x.softmax(-1))
    assert not profile.launches


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_floor_division_rounds_once_as_on_a_gpu(dtype):
    x, y = torch.randn(2, 4096, device="cpu").to(dtype)
    y /= 100
    want = (x.double() // y.double()).to(dtype)
    assert not torch.equal(x // y, want)  # The CPU rounds each step.
    assert torch.equal(compiled(lambda x, y: x // y)(x.cuda(), y.cuda()).cpu(), want)


def test_a_saved_model_takes_and_gives_tensors_on_the_device(tmp_path):
    values, path = torch.randn(3, 8, device="cpu"), tmp_path / "model.xfm"
    with torch.device("cpu"):
        layer = torch.nn.LayerNorm(8)
        crossfuse.save(torch.export.export(layer, (values,)), path, devices=())
        want = layer(values).detach()
    model = crossfuse.load(path, "cuda:0")
    with torch.cuda.stream(torch.cuda.Stream()):  # The model's stream must wait for this one.
        (y,) = model(late(values))
    assert y.__dlpack_device__() == (2, 0)
    torch.testing.assert_close(torch.from_dlpack(y).cpu(), want)
    assert torch.from_dlpack(model(y)[0]).is_cuda
    assert torch.from_dlpack(model(values)[0]).is_cpu
    with pytest.raises(
        crossfuse.Error, match="input 0: it is neither in host memory nor on cuda:0"
    ):
        model(values.to("cuda:1"))
    with pytest.raises(crossfuse.Error, match="input 0: it is not in host memory"):
        crossfuse.load(path, "cpu")(values.cuda())


def test_explain_times_nothing_on_a_simulator_and_changes_no_result():
    def fn(x, total):
        total += (x.sin() @ x).tanh().sum()

    x, total = torch.randn(40, 40), torch.zeros(())
    report = crossfuse.explain(fn, x, total, options={"products": "library"})
    assert [(k.launch.device, k.seconds) for k in report.kernels] == [("cuda:0", None)] * 2
    assert [call.op for call in report.calls] == ["aten.mm.default"]
    assert "simulated, so nothing is timed" in report.html()
    x = x.cpu()
    torch.testing.assert_close(total.cpu(), (x.sin() @ x).tanh().sum(), atol=1e-3, rtol=1e-3)
