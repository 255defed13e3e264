"""Living in a long job: forks, signals, exit, a second process, and memory that stays bounded."""

import concurrent.futures
import gc
import os
import resource
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from harness import compiled

from crossfuse import _native

pytestmark = pytest.mark.cpu

# One process does it all, since starting PyTorch takes longer than any of these.
JOB = """
import gc, os, signal, threading, traceback, torch
from crossfuse import _native

def layer(x):
    return (x * 2).softmax(-1)

def loaded(batch):
    return fn(batch[0]), fn(batch[0].double())  # The second is compiled in the worker.

torch.set_num_threads(2)
fn, x = torch.compile(layer, backend="crossfuse"), torch.randn(256, 1024)
fn(x)
print("compiled", _native.kernels_compiled())

loader = torch.utils.data.DataLoader(
    [x, x], num_workers=1, collate_fn=loaded, multiprocessing_context="fork", timeout=200
)
torch.testing.assert_close(list(loader), [(layer(x), layer(x.double()))] * 2)
print("forked")

def press_ctrl_c():
    threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT)).start()

# Dynamo drops what is raised in its guards, and Python what is raised in a finalizer. Anywhere
# else, one interrupt must be enough.
def interrupt(number, frame):
    if not any("_dynamo/guards" in f.f_code.co_filename for f, _ in traceback.walk_stack(frame)):
        raise KeyboardInterrupt
    press_ctrl_c()

gc.collect()
signal.signal(signal.SIGINT, interrupt)
try:
    press_ctrl_c()
    for _ in range(200_000):
        fn(x)
except KeyboardInterrupt:
    torch.set_grad_enabled(True)  # PyTorch's own wrappers may have been cut short.
    torch.testing.assert_close(fn(x), layer(x))
    print("interrupted")

# PyTorch itself aborts if Python exits while a daemon thread frees a tensor, so these make none.
@torch.compile(backend="crossfuse")
def churn(x):
    x.sin_()

churn(x)

def forever(started):
    while True:
        churn(x)
        started.set()

for started in (threading.Event(), threading.Event()):
    threading.Thread(target=forever, args=(started,), daemon=True).start()
    started.wait()
"""


def run_job(cache):
    environment = {**os.environ, "CROSSFUSE_CACHE_DIR": str(cache)}
    result = subprocess.run(
        [sys.executable, "-c", JOB],
        env=environment,
        capture_output=True,
        text=True,
        check=False,
        timeout=300,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout.split()


def test_a_job_forks_is_interrupted_and_exits_under_running_threads(tmp_path):
    assert run_job(tmp_path) == ["compiled", "1", "forked", "interrupted"]


@pytest.mark.full
def test_a_second_process_compiles_nothing(tmp_path):
    assert [run_job(tmp_path)[1] for _ in range(2)] == ["1", "0"]


def resident_megabytes():
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 2**20


@pytest.mark.full
def test_warm_calls_from_four_threads_leave_memory_bounded():
    def fn(x, w, total):
        total += x.sum()
        return (x.sin() @ w).softmax(-1).t()

    run, w = compiled(fn, dynamic=True), torch.randn(7, 5)

    def work(count):
        inputs, total = [torch.ones(8 + n, 7) for n in range(10)], torch.zeros(())
        for i in range(count):
            run(inputs[i % 10], w, total)
        return total.item()

    work(10)
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(work, [1000] * 4))
        before = resident_megabytes()
        assert list(pool.map(work, [25_000] * 4)) == [25_000 * 12.5 * 7] * 4
    print(f"grew by {(growth := resident_megabytes() - before):.2f} MB")
    assert growth < 2


@pytest.mark.full
def test_compiling_and_dropping_leaves_memory_bounded(tmp_path, monkeypatch):
    """Dynamo keeps something of each function for ever, so this starts from an ATen graph."""
    from torch.fx.experimental.proxy_tensor import make_fx

    from crossfuse.pytorch.compiler import compile_aten
    from crossfuse.pytorch.options import Options

    monkeypatch.setenv("CROSSFUSE_CACHE_DIR", str(tmp_path))
    x = torch.ones(4, 4)
    module = make_fx(lambda x: (x @ x) + 0.5, tracing_mode="fake")(x)
    (addition,) = module.graph.find_nodes(op="call_function", target=torch.ops.aten.add.Tensor)

    def cycle(constants):
        for constant in constants:
            addition.update_arg(1, constant + 0.5)
            assert compile_aten(module, Options()).function([x])[0, 0] == constant + 4.5

    cycle(range(400))  # Fills the cache of recent kernels.
    before, kernels = resident_megabytes(), _native.kernels_compiled()
    cycle(range(400, 2400))
    assert _native.kernels_compiled() - kernels == 2000
    print(f"grew by {(growth := resident_megabytes() - before):.2f} MB")
    assert growth < 8
