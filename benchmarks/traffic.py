#!/usr/bin/env python3
"""Counts what each workload's kernels would move on an H100, on the CUDA simulator.

    scripts/simulate cuda .venv/bin/python benchmarks/traffic.py

The workloads are compiled from CUDA tensors of their GPU size, and each kernel is counted on a
sample of its blocks. Nothing is timed. docs/internals/simulators.md explains the columns. The exit
status is 1 if a pass misses a target.
"""

import argparse
import json
import os
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "simulators/cuda/runtime"))
# The counters tell tensors apart by their allocations.
os.environ["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"

import simulated_torch  # noqa: F401
import torch
import workloads
from torch.utils._pytree import tree_leaves, tree_map_only

GPU_SCALE = 8
MAX_TRAFFIC, MIN_EFFICIENT, MIN_IN_FLIGHT = 1.1, 0.9, 32 * 1024
# A kernel that moves less than this share of its pass's bytes is bound by its launch.
MINOR_SHARE = 0.05

# The passes whose statistics span more than the chip holds, so that they read some inputs twice:
# for each, those inputs as positions in what the pass reads, and why.
_CHANNELS = "each channel's statistics come from the whole batch"
SECOND_READS = {
    ("batch_norm_relu_train", "forward"): ([0], _CHANNELS),
    ("batch_norm_relu_train", "backward"): ([0, 1], _CHANNELS),
    ("batch_norm_relu_channels_last_train", "forward"): ([0], _CHANNELS),
    ("batch_norm_relu_channels_last_train", "backward"): ([0, 1], _CHANNELS),
    ("column_log_softmax_sum", "forward"): ([0], "each column's sum comes from all the rows"),
    ("upsample_norm_backward", "forward"): ([0, 1, 2], _CHANNELS),
}


def tensors(tree):
    return [x for x in tree_leaves(tree) if isinstance(x, torch.Tensor)]


def size(x):
    """In bytes, counting an expanded element once."""
    steps = zip(x.shape, x.stride(), strict=True)
    return torch.Size(n for n, stride in steps if stride).numel() * x.element_size()


def on_gpu(x):
    empty = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="cuda")
    return empty.requires_grad_(x.requires_grad)


def counted(profile, run):
    """What `run` returns, and the record of each kernel that it launches."""
    profile.write_text("")
    result = run()
    torch.cuda.synchronize()
    return result, [json.loads(line) for line in profile.read_text().splitlines()]


def passes(make, profile):
    """Yields each pass's name, its kernels, and the tensors that it must read and write."""
    with torch.device("meta"):
        takes_type = "low" in make.__code__.co_varnames[: make.__code__.co_argcount]
        fn, inputs = make(GPU_SCALE, *[torch.bfloat16] * takes_type)
    inputs = tree_map_only(torch.Tensor, on_gpu, inputs)
    given = tensors(inputs)
    versions = [x._version for x in given]
    compiled = torch.compile(fn, backend="crossfuse", fullgraph=True, options={"strict": True})
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        outputs, kernels = counted(profile, lambda: tensors(compiled(*inputs)))
    updated = [x for x, version in zip(given, versions, strict=True) if x._version != version]
    yield "forward", kernels, given, outputs + updated

    if roots := [y for y in outputs if y.requires_grad]:
        seeds = [on_gpu(y.detach()) for y in roots]
        leaves = [x for x in given if x.requires_grad]
        gradients, kernels = counted(profile, lambda: torch.autograd.grad(roots, leaves, seeds))
        # What the forward pass saved counts only up to the size of its own inputs.
        needed = min(given, saved, key=lambda xs: sum(map(size, xs)))
        yield (
            "backward",
            kernels,
            seeds + needed,
            list({x.data_ptr(): x for x in gradients}.values()),
        )


def traffic(kernel):
    return kernel["read"]["traffic_bytes"] + kernel["written"]["traffic_bytes"]


def summarize(workload, name, kernels, reads, writes):
    def total(counter):
        return sum(k[side][counter] for k in kernels for side in ("read", "written"))

    twice, why = SECOND_READS.get((workload, name), ([], None))
    largest = sorted(map(size, reads), reverse=True)
    least = sum(map(size, reads + writes))
    moved = total("traffic_bytes")
    major = [k for k in kernels if traffic(k) >= MINOR_SHARE * moved and k["read"]["sectors"]]
    row = {
        "workload": workload,
        "pass": name,
        "least_bytes": least,
        "traffic": moved / least,
        "allowed_traffic": MAX_TRAFFIC * (least + sum(largest[i] for i in twice)) / least,
        "second_read": why,
        "efficient": total("efficient_sectors") / total("sectors"),
        "bank_conflicts": sum(k["bank_conflicts"] for k in kernels),
        "bytes_in_flight_per_sm": min(k["bytes_in_flight_per_sm"] for k in major),
        "registers": max(k["registers"] for k in kernels),
        "stack_bytes": max(k["stack_bytes"] for k in kernels),
        "occupancy_percent": min(k["occupancy_percent"] for k in major),
        "instructions_per_byte": 32 * sum(k["instructions"] for k in kernels) / moved,
        "kernels": kernels,
    }
    shared = sum(k["shared_requests"] for k in kernels)
    # A reduction's few exchanges may conflict. A tile, which all the data crosses, may not.
    tiled = shared > total("requests") / 4
    missed = {
        "traffic": row["traffic"] > row["allowed_traffic"],
        "width": row["efficient"] < MIN_EFFICIENT,
        "conflicts": tiled and row["bank_conflicts"] > 0,
        "in flight": row["bytes_in_flight_per_sm"] < MIN_IN_FLIGHT,
        "spills": row["stack_bytes"] > 0,
    }
    return row | {"misses": [target for target, miss in missed.items() if miss]}


COLUMNS = {
    "workload": lambda r: r["workload"],
    "pass": lambda r: r["pass"],
    "kernels": lambda r: len(r["kernels"]),
    "least MB": lambda r: f"{r['least_bytes'] / 1e6:.0f}",
    "traffic": lambda r: f"{r['traffic']:.2f}x",
    "allowed": lambda r: f"{r['allowed_traffic']:.2f}x",
    "efficient": lambda r: f"{r['efficient']:.0%}",
    "conflicts": lambda r: r["bank_conflicts"],
    "KB in flight": lambda r: r["bytes_in_flight_per_sm"] // 1024,
    "registers": lambda r: r["registers"],
    "spills": lambda r: r["stack_bytes"],
    "occupancy": lambda r: f"{r['occupancy_percent']}%",
    "instr/byte": lambda r: f"{r['instructions_per_byte']:.1f}",
    "misses": lambda r: ", ".join(r["misses"]),
}


def print_row(cells):
    widths = [35, 8, *map(len, list(COLUMNS)[2:])]
    padded = (f"{cell!s:{width}}" for cell, width in zip(cells, widths, strict=True))
    print("|", " | ".join(padded), "|", flush=True)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("-k", default="", help="count the workloads whose name holds this text")
    parser.add_argument("--sample", type=int, default=500_000, help="instructions for each kernel")
    parser.add_argument(
        "--json", type=Path, help="also write the rows, with each kernel's counters"
    )
    args = parser.parse_args()
    chosen = {
        name.removeprefix("load_"): make
        for name, make in vars(workloads).items()
        if name.startswith("load_") and args.k in name
    }
    if not chosen:
        parser.error(f"no workload's name holds {args.k!r}")

    rows = []
    with tempfile.NamedTemporaryFile() as profile:
        os.environ["CROSSFUSE_SIMULATE_PROFILE"] = profile.name
        os.environ["CROSSFUSE_SIMULATE_SAMPLE"] = str(args.sample)
        print(f"{torch.cuda.get_device_name()}: counts on a sample of blocks, and no times\n")
        print_row(COLUMNS)
        print_row("---" for _ in COLUMNS)
        for workload, make in chosen.items():
            torch.compiler.reset()
            for each in passes(make, Path(profile.name)):
                rows.append(summarize(workload, *each))
                print_row(cell(rows[-1]) for cell in COLUMNS.values())
    print()
    for row in rows:
        if row["second_read"]:
            print(f"{row['workload']} {row['pass']} reads twice: {row['second_read']}.")
    if args.json:
        args.json.write_text(json.dumps({"version": 1, "rows": rows}, indent=1))
    return any(row["misses"] for row in rows)


if __name__ == "__main__":
    sys.exit(main())
