#!/usr/bin/env python3
"""Compares the peak memory of a warm step on the CPU with eager PyTorch's and TorchInductor's.

Each figure is the most that PyTorch's allocator holds at once, beyond what it held before the step.
All three take their results and temporaries from that allocator.
"""

from __future__ import annotations

import argparse
import gc
import inspect
import itertools
import json
import os
import re
import warnings
from pathlib import Path

import torch
from bench import Step, find_workloads, make_step

from crossfuse import _native


def peak_bytes(step: Step) -> int:
    step()
    gc.collect()
    _native.release_spare_arenas()  # So that the step is charged for them.
    with torch.profiler.profile(profile_memory=True) as profile:
        step()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return int(max(itertools.accumulate(event.nbytes() for event in events)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    default = [Path(__file__).with_name(name) for name in ("models.py", "losses.py")]
    parser.add_argument("paths", nargs="*", type=Path, default=default, help="files of workloads")
    parser.add_argument("-k", default="", help="run the workloads whose name matches this pattern")
    parser.add_argument("--json", type=Path, help="also write every figure here")
    parser.add_argument("--commit", help="the commit that is measured, for the JSON to record")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # The profiler logs each start and stop.

    names = ("eager", "inductor", "crossfuse")
    print(f"{'MiB':40}", *(f"{name:>10}" for name in names))
    rows = {}
    for label, load in find_workloads(args.paths):
        if not re.search(args.k, label):
            continue
        low = [torch.float32] if "low" in inspect.signature(load).parameters else []
        torch._dynamo.reset()
        peaks = rows[label] = {}
        for name in names:
            torch.manual_seed(0)
            fn, inputs = load(1, *low)
            if name != "eager":
                fn = torch.compile(fn, backend=name, fullgraph=True, dynamic=False)
            peaks[name] = peak_bytes(make_step(fn, inputs)[0]) / 2**20
        print(f"{label:40}", *(f"{peak:10.2f}" for peak in peaks.values()), flush=True)
    if args.json:
        args.json.write_text(json.dumps({"commit": args.commit, "peak_mib": rows}, indent=1) + "\n")


if __name__ == "__main__":
    main()
