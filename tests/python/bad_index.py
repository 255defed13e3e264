"""Meets a bad index on a GPU in each of the ways that the arguments name, and prints what it saw.

That leaves a GPU unusable, so way number N takes GPU N, and this runs in a process of its own.
"""

import os
import sys

if "cuda" in os.environ.get("CROSSFUSE_SIMULATE", ""):
    import simulated_torch  # noqa: F401

import torch


def lookup(x, i):
    return x[i] * 2


def last_call(x, i):
    fn = torch.compile(lookup, backend="crossfuse")
    fn(x, i)
    return lambda: fn(x, i)


def cuda_graphs(x, i):
    fn = torch.compile(lookup, backend="crossfuse", mode="reduce-overhead")
    for _ in range(3):
        fn(x, i)
    return lambda: fn(x, i)


def replay(x, i):
    def many(x, i):
        x = lookup(x, i).expand(2, 2)
        for axis in range(10):
            x = (x - x.mean(axis % 2, keepdim=True)).sin()
        return x

    fn = torch.compile(many, backend="crossfuse", options={"replay": True})
    for _ in range(3):
        fn(x, i)
    return lambda: fn(x, i)


def own_graph(x, i):
    call, graph = last_call(x, i), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.Stream()):
        call()
    return graph.replay


if __name__ == "__main__":
    kept = []
    for gpu, way in enumerate(sys.argv[1:]):
        torch.cuda.set_device(gpu)
        x, i = torch.randn(8).cuda(), torch.tensor([1, 2]).cuda()
        kept.append(globals()[way](x, i))
        i.copy_(torch.tensor([1, -9 - gpu]))
        torch.cuda.synchronize()
        kept.append(kept[-1]())
        try:
            torch.cuda.synchronize()
        except RuntimeError:
            print(f"{way} raised", flush=True)
    os._exit(0)  # PyTorch's own cleaning up would fail too.
