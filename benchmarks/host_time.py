#!/usr/bin/env python3
"""Times the host's share of a call, against a CUDA driver that does nothing.

    scripts/simulate cuda .venv/bin/python benchmarks/host_time.py --before OTHER/.venv/bin/python

The driver is the simulator with its launches switched off, so results are garbage, and nothing here
is a GPU's time or a real driver's. Each contestant has a process of its own, and they take turns.
`floor` is PyTorch's own share: Dynamo's guards and autograd's engine around a graph that does
nothing. Without the simulator, a real GPU or `--tensors cpu` runs the kernels, on tiny tensors.
"""

from __future__ import annotations

import argparse
import ctypes
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

LAP_SECONDS = 0.02
SIMULATED = "cuda" in os.environ.get("CROSSFUSE_SIMULATE", "")
WORKLOADS = "call", "graph_of_200", "layer_norm_train", "library_calls"


def load(name: str, device: str) -> tuple[Callable[..., Any], list[Any]]:
    import torch
    import torch.nn.functional as F

    def make(*shape: int, leaf: bool = False) -> Any:
        x = torch.empty(shape, device=device)
        return (x.normal_() if x.is_cpu else x).requires_grad_(leaf)

    def chain(x: Any, gain: Any) -> Any:
        for axis in range(398):  # A kernel reduces along each axis once at most.
            x = (x - x.amax(axis % 2, keepdim=True)) * gain
        return x

    def layers(x: Any, weight: Any, bias: Any) -> Any:
        for _ in range(10):
            x = F.linear(x, weight, bias).tanh().view(2, 8, 8)
            x = (x @ x.mT).softmax(-1).view(8, 16) @ weight
        return x

    def norm(x: Any, gain: Any, bias: Any) -> Any:
        return F.layer_norm(x, (64,), gain, bias)

    return {
        "call": (lambda x, y: (x * y).relu() + 1, [make(64), make(64)]),
        "graph_of_200": (chain, [make(16, 16), make(16)]),
        "layer_norm_train": (norm, [make(*s, leaf=True) for s in ((16, 64), (64,), (64,))]),
        "library_calls": (layers, [make(8, 16), make(16, 16), make(16)]),
    }[name]


def doing_nothing(module: Any, examples: list[Any]) -> Callable[..., Any]:
    """A backend that returns results which it made beforehand."""
    import torch

    traced = [x.meta["example_value"] for x in module.graph.output_node().args[0]]
    results = [torch.empty(x.shape, device=x.device) for x in traced]
    if not any(x.requires_grad for x in examples):
        return lambda *_: results
    gradients = tuple(torch.empty_like(x) for x in examples)

    class Nothing(torch.autograd.Function):  # type: ignore[misc]
        forward = staticmethod(lambda *_: tuple(x.detach() for x in results))
        backward = staticmethod(lambda *_: gradients)

    apply: Callable[..., Any] = super(torch.autograd.Function, Nothing).apply
    return apply


def make_step(name: str, device: str, options: dict[str, Any] | None) -> Callable[[], Any]:
    import torch

    fn, inputs = load(name, device)
    fn.__code__ = fn.__code__.replace()  # So that Dynamo has no other contestant's entry to try.
    if options is None:
        fn = torch.compile(fn, backend=doing_nothing, dynamic=False)
    else:
        products = {"products": "library"} if name == "library_calls" else {}
        fn = torch.compile(fn, backend="crossfuse", dynamic=False, options=options | products)
    if not inputs[0].requires_grad:
        return lambda: fn(*inputs)
    seed = torch.empty_like(inputs[0])
    return lambda: torch.autograd.grad(fn(*inputs), inputs, seed)


def serve(tensors: str, names: list[str], contestants: dict[str, Any]) -> None:
    """Answers each line of its input, a workload and a contestant, with the seconds of a step."""
    if tensors == "cuda" and SIMULATED:
        ctypes.CDLL("libcudart_simulated.so", ctypes.RTLD_GLOBAL)
    import torch

    import crossfuse

    torch.set_num_threads(1)
    if tensors == "cuda" and SIMULATED:
        # As NVIDIA's runtime does on each thread that has used a device.
        driver, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
        x = torch.empty(1, device="cuda", requires_grad=True)
        driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
        driver.cuCtxSetCurrent(context)
        y = x.view(1)
        y.register_hook(lambda _: driver.cuCtxSetCurrent(context) or None)
        torch.autograd.grad(y, x, x.detach())
    steps, launches = {}, {}
    for name in names:
        for contestant, options in contestants.items():
            step = steps[name, contestant] = make_step(name, tensors, options)
            for _ in range(4):
                with crossfuse.profile() as profile:
                    step()
            launches[name] = max(launches.get(name, 0), len(profile.launches))
    print(json.dumps(launches), flush=True)
    for line in sys.stdin:
        step, calls, start = steps[tuple(line.split())], 0, time.perf_counter()
        while (elapsed := time.perf_counter() - start) < LAP_SECONDS:
            for _ in range(20):
                step()
            calls += 20
        if tensors == "cuda":
            torch.cuda.synchronize()
        print(elapsed / calls, flush=True)


class Worker:
    def __init__(self, python: str, tensors: str, names: list[str], contestants: Any) -> None:
        self.contestants = contestants
        self._process = subprocess.Popen(
            [python, __file__, "--serve", json.dumps([tensors, names, contestants])],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"CROSSFUSE_SIMULATE_CUDA_IDLE": "1"},
            text=True,
        )

    def answer(self, question: str | None = None) -> Any:
        assert self._process.stdin and self._process.stdout
        if question:
            print(question, file=self._process.stdin, flush=True)
        return json.loads(self._process.stdout.readline() or sys.exit("a contestant has failed"))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("-k", default="", help="only the workloads whose names contain this")
    parser.add_argument("--tensors", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--before", help="the Python of another build, to compare with")
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument("--json", type=Path)
    parser.add_argument("--serve", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.serve:
        return serve(*json.loads(args.serve))
    on_cuda = args.tensors == "cuda"
    # PyTorch's own kernels cannot be launched on the simulator.
    names = [
        x for x in WORKLOADS if args.k in x and not (SIMULATED and on_cuda and x == "library_calls")
    ]
    ours = {"floor": None, "now": {}} | ({"replay": {"replay": True}} if on_cuda else {})
    workers = [Worker(sys.executable, args.tensors, names, ours)]
    if args.before:
        workers.append(Worker(args.before, args.tensors, names, {"before": {}}))
    launches = workers[0].answer()
    for worker in workers[1:]:
        worker.answer()
    rows = {}
    for name in names:
        laps = [
            {x: worker.answer(f"{name} {x}") for worker in workers for x in worker.contestants}
            for _ in range(args.rounds)
        ]
        row = rows[name] = {x: 1e6 * statistics.median(lap[x] for lap in laps) for x in laps[0]}
        cells = [
            f"{x} {us:.1f} us" + (f" ({us / row['before']:.2f})" if args.before else "")
            for x, us in row.items()
        ]
        print(f"{name}, {launches[name]} launches: {', '.join(cells)}", flush=True)
    if args.json:
        report = {"tensors": args.tensors, "idle_driver": SIMULATED and on_cuda}
        report |= {"launches": launches, "microseconds": rows}
        args.json.write_text(json.dumps(report, indent=1))


if __name__ == "__main__":
    main()
