"""Two gloo ranks on this machine, which share one empty kernel cache."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn

import crossfuse


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        # Each layer fills a bucket, so that DDP cuts the graph.
        self.up, self.down = nn.Linear(512, 600), nn.Linear(600, 512)

    def forward(self, x):
        return self.down(self.up(x).sin()).tanh()


def train(model, inputs):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    losses = []
    for x in inputs:
        optimizer.zero_grad()
        losses.append(model(x).square().mean())
        losses[-1].backward()
        optimizer.step()
    return losses


def compare_on_one_rank(rank, store):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import parallel

    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    mesh = init_device_mesh("cpu", (2,))
    torch.manual_seed(0)
    model = Mlp()
    batches = torch.randn(2, 2, 4, 512)
    plan = {"up": parallel.ColwiseParallel(), "down": parallel.RowwiseParallel()}
    for wrap, inputs in (
        (lambda m: nn.parallel.DistributedDataParallel(m, bucket_cap_mb=1), batches[rank]),
        (lambda m: fully_shard(m, mesh=mesh), batches[rank]),
        (lambda m: parallel.parallelize_module(m, mesh, plan), batches[0]),
    ):
        torch.compiler.reset()
        want = train(wrap(copy.deepcopy(model)), inputs)
        with crossfuse.profile() as profile:
            got = train(torch.compile(wrap(copy.deepcopy(model)), backend="crossfuse"), inputs)
        torch.testing.assert_close(got, want)
        assert profile.launches
        assert all("c10d" in fallback.op for fallback in profile.fallbacks), profile.fallbacks
    dist.destroy_process_group()


@pytest.mark.full
@pytest.mark.skipif(not dist.is_available(), reason="this PyTorch has no distributed package")
@pytest.mark.cpu
def test_ddp_fsdp_and_tensor_parallelism_follow_eager(tmp_path, monkeypatch):
    monkeypatch.setenv("CROSSFUSE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(compare_on_one_rank, (tmp_path / "store",), nprocs=2)
