#!/usr/bin/env python3
"""Times a torch.compile backend beside eager PyTorch and TorchInductor, in one process.

The contestants take turns, and each figure is a median. The floor is the time that a plain
copy needs to move as many bytes as the workload's inputs, outputs and gradients hold.
On a GPU the JSON also has the time of the kernels alone, without the waits for the host.
A result that is off from both eager's and float32's ends the run, unless it is Inductor's.
"""

from __future__ import annotations

import argparse
import ctypes
import importlib.util
import inspect
import json
import math
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

Step = Callable[[], list[torch.Tensor]]


def tensors(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def find_workloads(paths: list[Path]) -> Iterator[tuple[str, Any]]:
    for path in paths:
        spec = importlib.util.spec_from_file_location(path.stem, path)
        if not path.is_file() or spec is None or spec.loader is None:
            sys.exit(f"{path} is not a Python file")
        module = sys.modules[path.stem] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        for name, load in list(vars(module).items()):
            if name.startswith("load_"):
                yield name.removeprefix("load_"), load


def keep_freed_memory() -> None:
    """Stops glibc from returning large blocks, so that page faults are in nobody's time."""
    m_trim_threshold, m_mmap_max = -1, -4
    ctypes.CDLL(None).mallopt(m_trim_threshold, 2**31 - 1)
    ctypes.CDLL(None).mallopt(m_mmap_max, 0)


def require_vectorized_inductor() -> None:
    """Inductor quietly emits scalar code when its probe fails, which would flatter any rival."""
    sleef = Path(sys.prefix, "lib", "libsleef.so")  # conda-forge's PyTorch needs it for the probe
    if sleef.exists() and str(sleef) not in os.environ.get("LD_PRELOAD", ""):
        os.environ["LD_PRELOAD"] = f"{sleef} {os.environ.get('LD_PRELOAD', '')}".strip()
        os.execv(sys.executable, [sys.executable, *sys.argv])
    from torch._inductor.cpu_vec_isa import pick_vec_isa

    if not pick_vec_isa():
        sys.exit("Inductor found no vector instructions here, so it is no fair peer")


def seconds(step: Callable[[], Any], device: str, calls: int) -> float:
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    wait()
    start = time.perf_counter()
    for _ in range(calls):
        step()
    wait()
    return (time.perf_counter() - start) / calls


def kernel_seconds(step: Callable[[], Any], wall: float, calls: int = 10) -> float:
    """The GPU's own time for a step. It is kept asleep until the host has queued every call."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    cycles = int(wall * calls * 3e9)
    laps: list[float] = []
    for _ in range(12):
        torch.cuda._sleep(cycles)
        start.record()
        for _ in range(calls):
            step()
        end.record()
        woke_early = start.query()
        end.synchronize()
        if woke_early:  # The host was slow, or the queue is too short for so many calls.
            cycles, calls = cycles * 3 // 2, max(calls // 2, 1)
            continue
        laps.append(start.elapsed_time(end) / 1e3 / calls)
        if len(laps) == 3:
            return statistics.median(laps)
    return wall  # The step itself waits for the GPU.


def race(steps: dict[str, Any], device: str, rounds: int, calls: int) -> dict[str, float]:
    laps = [
        {k: seconds(step, device, calls) for k, step in steps.items()} for _ in range(rounds + 1)
    ]
    return {k: statistics.median(lap[k] for lap in laps[1:]) for k in steps}


def make_step(fn: Callable[..., Any], inputs: tuple[Any, ...]) -> tuple[Step, list[torch.Tensor]]:
    leaves = [x for x in tensors(inputs) if x.requires_grad]
    seeds: list[torch.Tensor] = []

    def step() -> list[torch.Tensor]:
        outputs = tensors(fn(*inputs))
        if not leaves:
            return outputs
        if not seeds:
            torch.manual_seed(1)
            for y in outputs:
                seeds.append(torch.empty_like(y).copy_(torch.randn(y.shape).bfloat16()))
        return [*outputs, *torch.autograd.grad(outputs, leaves, seeds)]

    return step, seeds


def stored_bytes(xs: list[torch.Tensor]) -> int:
    return sum(
        x.element_size() * math.prod(n for n, s in zip(x.shape, x.stride(), strict=True) if s)
        for x in xs
    )


def relative_error(got: list[torch.Tensor], want: list[torch.Tensor]) -> float:
    pairs = [(a.detach().double(), b.detach().double()) for a, b in zip(got, want, strict=True)]
    return max(float(((a - b).norm() / (b.norm() + 1e-30)).nan_to_num(math.inf)) for a, b in pairs)


def results_and_writes(step: Step, inputs: Any) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    versions = [x._version for x in tensors(inputs)]
    results = step()
    return results, [
        x for x, version in zip(tensors(inputs), versions, strict=True) if x._version != version
    ]


def widen(x: torch.Tensor) -> torch.Tensor:
    return x.detach().float().requires_grad_(x.requires_grad) if x.dtype == torch.bfloat16 else x


def compilers(args: argparse.Namespace) -> dict[str, dict[str, Any]]:
    """The arguments of torch.compile for the rival, and then for the backend."""
    rival = {"static": args.backend} if args.dynamic else {"inductor": "inductor"}
    settings = {name: {"backend": backend, "dynamic": False} for name, backend in rival.items()}
    settings[args.backend] = {"backend": args.backend, "dynamic": args.dynamic}
    return {name: own | {"mode": args.mode} for name, own in settings.items()}


def measure(load: Any, low: list[torch.dtype], args: argparse.Namespace) -> dict[str, Any]:
    def build() -> tuple[Any, tuple[Any, ...]]:
        torch.manual_seed(0)
        with torch.device(args.tensors):
            return load(8 if args.tensors == "cuda" else 1, *low)

    fn, inputs = build()
    inputs = tree_map_only(torch.Tensor, widen, inputs)
    references = [tensors(results_and_writes(make_step(fn, inputs)[0], inputs))]
    tolerance = 3e-2 if torch.bfloat16 in low else 5e-3
    steps: dict[str, Any] = {}
    first_call: dict[str, float] = {}
    torch._dynamo.reset()
    for name, settings in {"eager": {}, **compilers(args)}.items():
        fn, inputs = build()
        if settings:
            fn = torch.compile(fn, fullgraph=True, **settings)
        steps[name], seeds = make_step(fn, inputs)
        start = time.perf_counter()
        results, written = results_and_writes(steps[name], inputs)
        first_call[name] = time.perf_counter() - start
        if name == "eager":
            moved = stored_bytes([*tensors(inputs), *written, *seeds, *results])
            references.append([x.detach().clone() for x in results + written])
        elif (error := min(relative_error(results + written, r) for r in references)) > tolerance:
            problem = f"{name} is wrong on {load.__name__}: relative error {error:.2g}"
            if name != "inductor":
                sys.exit(problem)
            print(problem, file=sys.stderr)
    source = torch.randn(moved // 8, device=args.tensors)
    target = torch.empty_like(source)
    steps["floor"] = lambda: target.copy_(source)
    times = race(steps, args.tensors, args.rounds, calls=10 if args.tensors == "cuda" else 2)
    ours, rival = args.backend, next(iter(compilers(args)))
    speedup = {name: times[name] / times[ours] for name in ("eager", rival, "floor")}
    speedup["first_call"] = first_call[rival] / first_call[ours]
    figures = {"ms": times[ours] * 1e3, "speedup": speedup}
    if args.tensors == "cuda":
        busy = {name: kernel_seconds(step, times[name]) for name, step in steps.items()}
        ratios = {name: busy[name] / busy[ours] for name in ("eager", rival, "floor")}
        figures["kernels"] = {"ms": busy[ours] * 1e3, "speedup": ratios}
    return figures | {"seconds": times, "first_call": first_call, "bytes": moved}


def call_overhead(args: argparse.Namespace) -> dict[str, float]:
    """Seconds per call on tensors too small to cost anything. Also warms the compilers up."""
    inputs = torch.randn(3, 4, 64, device=args.tensors).unbind()

    def fn(a: torch.Tensor, b: torch.Tensor, c: torch.Tensor) -> torch.Tensor:
        return torch.softmax(a * b + c, -1) * 2

    fns = {name: torch.compile(fn, **settings) for name, settings in compilers(args).items()}
    steps = {name: lambda f=f: f(*inputs) for name, f in {"eager": fn, **fns}.items()}
    return race(steps, args.tensors, args.rounds, calls=500)


def describe_machine(device: str) -> dict[str, str]:
    software = f"PyTorch {torch.__version__}"
    if device == "cuda":
        name, details = torch.cuda.get_device_name(), f"CUDA {torch.version.cuda}"
    else:
        model = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[:1]
        # A virtual machine's model may not tell its generation. Another process asks, so that
        # this one's first call is still its first use of Crossfuse.
        ask = "from crossfuse._devices import find_device; print(find_device('cpu').target)"
        generation = subprocess.check_output([sys.executable, "-c", ask], text=True).split(":")[1]
        name = " ".join([*model, f"({generation}), {torch.get_num_threads()} threads"])
        details = torch.backends.cpu.get_cpu_capability()
    return {"name": name, "details": f"{details} and {software}"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    default = [Path(__file__).with_name("workloads.py")]
    parser.add_argument("paths", nargs="*", type=Path, default=default, help="files of workloads")
    parser.add_argument("--backend", default="crossfuse")
    parser.add_argument("--mode", help="torch.compile's mode, for the backend and for Inductor")
    parser.add_argument("--tensors", default="cpu", choices=("cpu", "cuda"))
    parser.add_argument("--dtypes", default="float32,bfloat16")
    parser.add_argument("-k", default="", help="run the workloads whose name matches this pattern")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--cold", action="store_true", help="start from empty kernel caches")
    parser.add_argument(
        "--dynamic", action="store_true", help="race symbolic sizes against the backend's static"
    )
    parser.add_argument("--json", type=Path, help="also write every figure here")
    parser.add_argument("--commit", help="the commit that is measured, for the JSON to record")
    args = parser.parse_args()

    warnings.simplefilter("ignore")
    keep_freed_memory()
    scratch = tempfile.TemporaryDirectory()
    if args.cold:
        for variable in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CROSSFUSE_CACHE_DIR"):
            os.environ[variable] = os.path.join(scratch.name, variable)

    if args.tensors == "cpu" and not args.dynamic:
        require_vectorized_inductor()

    rival, overhead = next(iter(compilers(args))), call_overhead(args)
    print("call overhead, us:", ", ".join(f"{k} {t * 1e6:.1f}" for k, t in overhead.items()))
    print(
        f"{'workload':46}{'ms':>8}{'x eager':>9}{'x ' + rival:>12}{'of floor':>10}"
        f"{'x first call':>14}"
    )
    rows = {}
    for name, load in find_workloads(args.paths):
        if not re.search(args.k, name):
            continue
        for dtype in (
            args.dtypes.split(",") if "low" in inspect.signature(load).parameters else [""]
        ):
            label = f"{name} {dtype}".strip()
            row = rows[label] = measure(load, [getattr(torch, dtype)] if dtype else [], args)
            print(f"{label:46}{row['ms']:8.2f}", end="")
            print("{:9.2f}{:12.2f}{:10.2f}{:14.1f}".format(*row["speedup"].values()), flush=True)
    if not rows:
        sys.exit("no workload matches")
    speedups = [row["speedup"] for row in rows.values()]
    mean = {over: statistics.geometric_mean(x[over] for x in speedups) for over in speedups[0]}
    worst = min(x[rival] for x in speedups)
    print(
        f"geomean: {mean['eager']:.2f}x eager, {mean[rival]:.2f}x {rival},",
        f"{mean['floor']:.2f} of floor, {mean['first_call']:.1f}x first call;",
        f"worst {worst:.2f}x {rival}",
    )
    if args.tensors == "cuda":
        for waits_for, is_busy in (("the GPU", True), ("the host", False)):
            own = [x for x in rows.values() if (x["kernels"]["ms"] > 0.8 * x["ms"]) == is_busy]
            if ratios := [x["speedup"][rival] for x in own]:
                gain = statistics.geometric_mean(ratios)
                print(f"{len(own)} rows that wait for {waits_for}: {gain:.2f}x {rival}")
    if args.json:
        report = {"commit": args.commit, "machine": describe_machine(args.tensors)}
        report |= {"overhead": overhead, "geomean": mean, "worst": worst, "workloads": rows}
        args.json.write_text(json.dumps(report, indent=1) + "\n")


if __name__ == "__main__":
    main()
