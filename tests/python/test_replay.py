"""The option `replay`, on a GPU or on the simulator: nothing tells it from plain launches."""

import sys

import pytest
import torch
import torch.nn.functional as F
from harness import TENSORS, check, compiled, leaf

import crossfuse

pytestmark = pytest.mark.skipif(TENSORS != "cuda", reason="needs CUDA tensors")
SIMULATED = "simulated_torch" in sys.modules


def chain(x, steps=10):
    for axis in range(steps):
        x = (x - x.mean(axis % 2, keepdim=True)).sin()
    return x


def test_a_replay_is_one_launch_and_its_outputs_are_fresh():
    fn, inputs = compiled(chain, replay=True), torch.randn(6, 8, 16)
    outputs = [fn(x) for x in inputs[:5]]
    with crossfuse.profile() as profile:
        outputs.append(fn(inputs[5]))
    assert [(x.name, x.device_kernels >= 4) for x in profile.launches] == [("replay", True)]
    torch.testing.assert_close(outputs, [chain(x) for x in inputs])


def test_a_replay_draws_the_random_numbers_that_plain_launches_do():
    results = []
    for replay in (False, True):
        fn = compiled(lambda x: F.dropout(chain(F.dropout(x))), replay=replay)
        torch.manual_seed(0)
        results.append([fn(torch.ones(8, 16)) for _ in range(4)])
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert not torch.equal(*results[1][2:])


def test_a_training_step_replays():
    profile = check(chain, (leaf(8, 16),), replay=True, rtol=1e-4, atol=1e-5)
    assert [x.name for x in profile.launches] == ["replay"]


def test_generated_products_use_tf32_only_where_the_flags_allow_it():
    exact, rounded = 1 + 2**-11 + 2**-12, 1 + 2**-10
    x, w = torch.full((32, 64), exact, device="cuda"), torch.ones(64, 32, device="cuda")
    product = compiled(lambda x, w: x @ w, products="generated")
    before = torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32
    try:
        torch.backends.cudnn.allow_tf32 = True
        for allowed in (False, True, False):
            torch.backends.cuda.matmul.allow_tf32 = allowed
            assert product(x, w).cpu().unique().item() == 64 * (rounded if allowed else exact)
    finally:
        torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32 = before


# Kernels that overlap would read stale data here, since each reuses the memory of the last but one.
@pytest.mark.parametrize("shape", [(8, 16)] if SIMULATED else [(8, 16), (300, 1000), (4096, 4096)])
def test_queued_replays_give_the_bits_of_plain_launches(shape):
    def step(x, total, scale):
        total += x * scale
        return chain(total)

    results = []
    for replay in (False, True):
        torch.manual_seed(0)
        fn, inputs, total = (
            compiled(step, replay=replay),
            torch.randn(3, *shape),
            torch.zeros(shape),
        )
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            calls = range(8 if SIMULATED else 100)
            scales = [torch.tensor(i / 7, device="cpu") for i in calls]
            results.append([fn(inputs[i % 3], total, scales[i]) for i in calls][-8:])
        torch.cuda.synchronize()
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_chained_kernels_can_be_captured():
    fn, x = compiled(chain, replay=True), torch.randn(8, 16)
    for _ in range(2):
        fn(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = fn(x)
    x.copy_(torch.randn(8, 16))
    graph.replay()
    torch.testing.assert_close(y, chain(x))
