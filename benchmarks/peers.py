#!/usr/bin/env python3
"""Times whole models, or single layers, beside everything that a user might pick instead.

A workload is a function `load_NAME(n)` that returns a module and its inputs, in float32; n is 1 on
a CPU and 8 on a GPU. Names that end in `_train` time forward and backward, under autocast for
bfloat16. The others run in `eval()` without gradients, cast to the type. Each figure is a median,
the contestants take turns in one process, and "x best" is against the fastest peer of that row.
ONNX Runtime and OpenVINO take part if `onnxruntime`, `onnxscript` and `openvino` are installed.
`--backend saved` times `crossfuse.load` of a saved model, and leaves training out.
"""

from __future__ import annotations

import argparse
import contextlib
import importlib.util
import json
import os
import statistics
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from bench import (
    describe_machine,
    find_workloads,
    keep_freed_memory,
    relative_error,
    require_vectorized_inductor,
    seconds,
    tensors,
)

Step = Callable[[], list[torch.Tensor]]
PEERS = "eager,inductor,frozen,onnxruntime,openvino"
INDUCTOR = {
    "inductor": {},
    "frozen": {"freezing": True},
    "tuned": {"freezing": True, "max_autotune": True},
}


def build(load: Any, dtype: torch.dtype, device: str) -> tuple[torch.nn.Module, tuple[Any, ...]]:
    torch.manual_seed(0)
    module, inputs = load(8 if device == "cuda" else 1)
    training = load.__name__.endswith("_train")
    dtype = torch.float32 if training else dtype
    inputs = tuple(x.to(device, dtype if x.is_floating_point() else None) for x in inputs)
    return module.to(device, dtype).train(training), inputs


def torch_step(name: str, load: Any, dtype: torch.dtype, args: argparse.Namespace) -> Step | None:
    module, inputs = build(load, dtype, args.tensors)
    settings = INDUCTOR.get(name, {})
    if module.training and settings.get("freezing"):
        return None
    fn: Any = module
    dynamic = args.dynamic and name != "static"
    if dynamic:
        for x in inputs:
            for dim in range(1 if x.is_floating_point() else x.dim()):
                torch._dynamo.maybe_mark_dynamic(x, dim)
    if name != "eager":
        if name in INDUCTOR:  # Its options also keep Dynamo from reusing another variant's code.
            modes = torch._inductor.list_mode_options(args.mode or "default")
            how = {"backend": "inductor", "options": {**modes, **settings}}
        elif args.options:
            how = {"backend": args.backend, "options": args.options}
        else:
            how = {"backend": args.backend, "mode": args.mode}
        fn = torch.compile(module, fullgraph=True, dynamic=None if dynamic else False, **how)
    weights = [p for p in module.parameters() if p.requires_grad]

    def step() -> list[torch.Tensor]:
        if not module.training:
            with torch.no_grad():
                return tensors(fn(*inputs))
        with torch.autocast(args.tensors, dtype, enabled=dtype != torch.float32):
            loss = fn(*inputs)
        return [loss, *torch.autograd.grad(loss, weights)]

    with torch._inductor.config.patch(settings):
        step()
    return step


def onnx_step(name: str, load: Any, dtype: torch.dtype, folder: Path) -> Step | None:
    """These runtimes take a float32 file. OpenVINO lowers it to bfloat16 itself."""
    module, inputs = build(load, torch.float32, "cpu")
    low = dtype != torch.float32
    if module.training or getattr(module, "stateful", False) or (low and name == "onnxruntime"):
        return None
    if not importlib.util.find_spec(name):
        return None
    path = folder / f"{load.__name__}.onnx"
    if not path.exists():
        with contextlib.redirect_stdout(None):
            torch.onnx.export(module, inputs, path, dynamo=True)
    arrays, threads = [x.numpy() for x in inputs], torch.get_num_threads()
    if name == "onnxruntime":
        import onnxruntime

        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        feed = {port.name: array for port, array in zip(session.get_inputs(), arrays, strict=True)}
        return lambda: [torch.from_numpy(y) for y in session.run(None, feed)]
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    import openvino

    config = {
        "INFERENCE_PRECISION_HINT": "bf16" if low else "f32",
        "INFERENCE_NUM_THREADS": threads,
    }
    request = openvino.Core().compile_model(path, "CPU", config).create_infer_request()
    share = {"share_inputs": True, "share_outputs": True}
    return lambda: [torch.from_numpy(y) for y in request.infer(arrays, **share).values()]


def saved_step(load: Any, dtype: torch.dtype, folder: Path) -> Step:
    import crossfuse

    module, inputs = build(load, dtype, "cpu")
    path = folder / f"{load.__name__}.{dtype}.xfm"
    crossfuse.save(torch.export.export(module, inputs), path)
    model = crossfuse.load(path)
    return lambda: [torch.from_dlpack(y) for y in model(*inputs)]


def joined(results: list[torch.Tensor]) -> list[torch.Tensor]:
    """The output, and all gradients as one vector, since some are pure rounding noise."""
    rest = [x.detach().flatten().float() for x in results[1:]]
    return [results[0], torch.cat(rest)] if rest else results


def measure(
    load: Any, dtype: torch.dtype, args: argparse.Namespace, folder: Path
) -> dict[str, Any]:
    torch._dynamo.reset()
    exact = torch_step("eager", load, torch.float32, args)
    assert exact
    want = joined(exact())
    del exact
    steps, first_call, errors = {}, {}, {}
    for name in dict.fromkeys(["eager", *args.peers.split(","), args.backend]):
        start = time.perf_counter()
        try:
            if name in ("onnxruntime", "openvino"):
                step = onnx_step(name, load, dtype, folder) if args.tensors == "cpu" else None
            elif name == "saved":
                step = saved_step(load, dtype, folder)
            else:
                step = torch_step(name, load, dtype, args)
            if step:
                errors[name] = relative_error(joined(step()), want)
                steps[name], first_call[name] = step, time.perf_counter() - start
        except Exception as error:
            if name == args.backend:
                raise
            print(f"  {name} failed: {' '.join(str(error).split())[:120]}")
    allowed = max(2 * errors["eager"], 5e-3 if load.__name__.endswith("_train") else 1e-4)
    if not errors[args.backend] <= allowed:
        sys.exit(f"{args.backend} is wrong on {load.__name__}: {errors}")
    calls = max(1, min(200, round(0.1 / seconds(steps[args.backend], args.tensors, 1))))
    laps: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(args.rounds):
        for name, step in steps.items():
            time.sleep(0.03)  # The last contestant's threads stop spinning.
            if calls > 1:
                step()
            laps[name].append(seconds(step, args.tensors, calls))
    times = {name: statistics.median(lap) for name, lap in laps.items()}
    return {"seconds": times, "first_call": first_call, "error": errors}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "paths", nargs="*", type=Path, default=[Path(__file__).parent / "whole_models.py"]
    )
    parser.add_argument("--backend", default="crossfuse")
    parser.add_argument("--options", type=json.loads, help="the backend's options, as JSON")
    parser.add_argument("--mode", help="torch.compile's mode, for the backend and for Inductor")
    parser.add_argument("--peers", default=PEERS, help=f"out of {PEERS},tuned,static")
    parser.add_argument(
        "--dynamic",
        action="store_true",
        help="compile for any batch and number of tokens; the peer `static` is the backend without",
    )
    parser.add_argument("--tensors", default="cpu", choices=("cpu", "cuda"))
    parser.add_argument("--dtypes", default="float32,bfloat16")
    parser.add_argument("-k", default="", help="run the workloads whose name holds this text")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--json", type=Path, help="also write every figure here")
    parser.add_argument("--commit", help="the commit that is measured, for the JSON to record")
    args = parser.parse_args()

    if args.tensors != "cpu" and "saved" in (args.backend, *args.peers.split(",")):
        parser.error("saved models are timed only on the CPU")
    warnings.simplefilter("ignore")
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    keep_freed_memory()
    if args.tensors == "cpu":
        require_vectorized_inductor()
    import torch._inductor.config

    torch._dynamo.config.recompile_limit = 64
    columns = [*dict.fromkeys(["eager", *args.peers.split(",")]), "best"]
    print(f"{'workload':36}{'ms':>9}" + "".join(f"{'x ' + name:>14}" for name in columns))
    report = {"commit": args.commit, "machine": describe_machine(args.tensors)}
    rows: dict[str, Any] = {}
    ratios: dict[str, list[float]] = {name: [] for name in columns}
    for name, load in find_workloads(args.paths):
        if args.k not in name or (args.backend == "saved" and name.endswith("_train")):
            continue
        with tempfile.TemporaryDirectory() as folder:
            for dtype in args.dtypes.split(","):
                label = f"{name} {dtype}"
                rows[label] = measure(load, getattr(torch, dtype), args, Path(folder))
                times = dict(rows[label]["seconds"])
                ours = times.pop(args.backend)
                times["best"] = min(times.values())
                for peer, taken in times.items():
                    ratios[peer].append(taken / ours)
                cells = [
                    f"{times[c] / ours:14.2f}" if c in times else f"{'-':>14}" for c in columns
                ]
                print(f"{label:36}{ours * 1e3:9.2f}{''.join(cells)}", flush=True)
                if args.json:
                    args.json.write_text(json.dumps(report | {"workloads": rows}, indent=1) + "\n")
    if not rows:
        sys.exit("no workload matches")
    means = ", ".join(f"{statistics.geometric_mean(r):.2f}x {c}" for c, r in ratios.items() if r)
    print(f"geomean: {means}; worst {min(ratios['best']):.2f}x best")


if __name__ == "__main__":
    main()
