#!/usr/bin/env python3
"""Times a seeded sweep of matrix products through torch.compile, beside eager PyTorch.

A name such as `odd 3x65x127x33 NT` gives the family, then the batch (if any), M, N and K, and then
how the two operands lie: N by rows and T by columns. So `NT` is a linear layer's forward, `NN` its
input's gradient and `TN` its weight's. The two contestants take turns in one process, each figure
is a median, and a result that is off from float64's ends the run.
"""

from __future__ import annotations

import argparse
import itertools
import json
import math
import random
import re
import statistics
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from bench import describe_machine, keep_freed_memory, race, seconds

DTYPES = "float32", "bfloat16", "float16", "float64", "int8"
LAYOUTS = "NT", "NN", "TN", "TT"
SHORTEST = 0.2e-3  # Below this many seconds, the cost of a call hides that of the product.
Sizes = tuple[int, int, int, int]


class Shape(NamedTuple):
    family: str
    batch: int
    m: int
    n: int
    k: int
    layout: str

    def __str__(self) -> str:
        sizes = self[1:5] if self.batch > 1 else self[2:5]
        return f"{self.family} {'x'.join(map(str, sizes))} {self.layout}"

    @property
    def flops(self) -> int:
        return 2 * self.batch * self.m * self.n * self.k

    @property
    def rough_seconds(self) -> float:
        """On two cores, in float32. It is a formula so that every machine sweeps the same sizes."""
        elements = self.batch * (self.m * self.k + self.k * self.n + self.m * self.n)
        return max(self.flops / 120e9, 4 * elements / 20e9)


def families(draws: random.Random) -> dict[str, Callable[[], Sizes]]:
    """Each draws a batch, M, N and K."""

    def size(low: int, high: int, multiple: int = 1) -> int:
        drawn = math.exp(draws.uniform(math.log(low), math.log(high)))
        return max(1, round(drawn / multiple)) * multiple

    def odd(low: int, high: int) -> int:
        return size(low, high - 1) | 1

    def power(low: int, high: int) -> int:
        return 1 << draws.randint(low.bit_length() - 1, high.bit_length() - 1)

    def width() -> int:
        return size(256, 12288, 64)

    return {
        "few_rows": lambda: (1, size(1, 8), width(), width()),
        "some_rows": lambda: (1, size(9, 128), width(), width()),
        "many_rows": lambda: (1, size(129, 4096), size(64, 4096, 32), size(64, 4096, 32)),
        "odd": lambda: (1, odd(1, 4096), odd(33, 4096), odd(33, 4096)),
        "aliasing": lambda: (1, power(1, 4096), power(256, 8192), power(256, 8192)),
        "narrow": lambda: (1, size(256, 4096), size(1, 48), size(256, 8192)),
        "long_sum": lambda: (1, size(4, 384), size(4, 384), size(4096, 131072)),
        "short_sum": lambda: (1, size(128, 4096), size(128, 8192), size(1, 48)),
        "heads": lambda: (
            size(4, 96),
            *draws.sample([size(16, 1024, 16)] * 2 + [power(32, 128)], 3),
        ),
        "batched": lambda: (size(2, 2048), size(1, 512), size(3, 512), size(3, 512)),
    }


def sweep(seed: int, count: int) -> list[Shape]:
    """The families take turns, and each goes through the layouts, so 40 in a row have all."""
    table = families(random.Random(seed))
    kinds = itertools.cycle(itertools.product(LAYOUTS, table))
    shapes: list[Shape] = []
    for layout, family in itertools.islice(kinds, count):
        drawn = (Shape(family, *table[family](), layout) for _ in itertools.count())
        shapes.append(next(x for x in drawn if 0.3e-3 <= x.rough_seconds <= 25e-3))
    return shapes


def operands(shape: Shape, dtype: torch.dtype) -> list[torch.Tensor]:
    batch = [shape.batch] if shape.batch > 1 else []

    def matrix(rows: int, columns: int, order: str) -> torch.Tensor:
        if order == "T":
            return matrix(columns, rows, "N").mT
        if dtype == torch.int8:
            return torch.randint(-128, 128, (*batch, rows, columns), dtype=dtype)
        return torch.randn(*batch, rows, columns).to(dtype)

    return [matrix(shape.m, shape.k, shape.layout[0]), matrix(shape.k, shape.n, shape.layout[1])]


def product(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return torch._int_mm(a, b) if a.dtype == torch.int8 else a @ b


def wrong_elements(result: torch.Tensor, a: torch.Tensor, b: torch.Tensor) -> int:
    """It allows one rounding of the result, and a sum in any order in at least float32."""
    exact = a.double() @ b.double()
    if not result.is_floating_point():
        return int((result != exact).sum())
    summed_in = torch.promote_types(result.dtype, torch.float32)
    slack = 4 * (a.shape[-1] + 32) * torch.finfo(summed_in).eps
    allowed = exact.abs() * torch.finfo(result.dtype).eps + slack
    return int((~((result - exact).abs() <= allowed)).sum())


def measure(shape: Shape, args: argparse.Namespace) -> dict[str, float]:
    torch.manual_seed(args.seed)
    with torch.device(args.tensors):
        a, b = operands(shape, getattr(torch, args.dtype))
    torch._dynamo.reset()
    compiled = torch.compile(
        product, backend=args.backend, options=args.options, fullgraph=True, dynamic=args.dynamic
    )
    if wrong := wrong_elements(compiled(a, b), a, b):
        sys.exit(f"{args.backend} is wrong on {shape}, in {wrong} elements")
    steps = {"eager": lambda: product(a, b), "compiled": lambda: compiled(a, b)}
    slowest = max(seconds(step, args.tensors, 1) for step in steps.values())
    times = race(steps, args.tensors, args.rounds, calls=max(1, round(0.01 / slowest)))
    return {
        "ms": times["compiled"] * 1e3,
        "eager_ms": times["eager"] * 1e3,
        "speedup": times["eager"] / times["compiled"],
        "gflops": shape.flops / times["compiled"] / 1e9,
        "eager_gflops": shape.flops / times["eager"] / 1e9,
    }


def show(name: str, row: dict[str, float]) -> None:
    figures = "{ms:9.2f}{speedup:9.2f}{gflops:9.1f}{eager_gflops:15.1f}".format(**row)
    print(f"{name:40}{figures}", flush=True)


def summarize(rows: dict[str, dict[str, float]]) -> dict[str, float]:
    counted = {
        name: row for name, row in rows.items() if max(row["ms"], row["eager_ms"]) >= SHORTEST * 1e3
    }
    if not counted:
        return {}
    ranked = sorted(counted, key=lambda name: counted[name]["speedup"])
    print("\nthe worst:")
    for name in ranked[:10]:
        show(name, rows[name])
    groups: dict[str, list[float]] = {}
    for part in (1, -1):
        for name, row in counted.items():
            groups.setdefault(name.split()[part], []).append(row["speedup"])
    print(", ".join(f"{key} {statistics.geometric_mean(x):.2f}" for key, x in groups.items()))
    speedups = [counted[name]["speedup"] for name in ranked]
    mean, slow = statistics.geometric_mean(speedups), sum(x < 0.9 for x in speedups)
    print(
        f"geomean: {mean:.2f}x eager over {len(counted)} shapes of {SHORTEST * 1e3} ms or more;",
        f"worst {speedups[0]:.2f}x, and {slow} under 0.9x",
    )
    return {"geomean": mean, "worst": speedups[0]}


def parse_slice(text: str) -> slice:
    if not re.fullmatch(r"\d*:\d*(:[1-9]\d*)?", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not START:STOP or START:STOP:STEP")
    return slice(*(int(part) if part else None for part in text.split(":")))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="crossfuse")
    parser.add_argument("--options", type=json.loads, help="the backend's options, as JSON")
    parser.add_argument("--tensors", default="cpu", choices=("cpu", "cuda"))
    parser.add_argument("--dtype", default="float32", choices=DTYPES)
    parser.add_argument("--seed", type=int, default=0, help="another seed gives other shapes")
    parser.add_argument("--count", type=int, default=200, help="how many shapes the sweep has")
    parser.add_argument("-k", default="", help="run the shapes whose name matches this pattern")
    parser.add_argument(
        "--slice", type=parse_slice, default=slice(None), help="run those at places such as 40:80"
    )
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--dynamic", action="store_true", help="compile for symbolic sizes")
    parser.add_argument("--list", action="store_true", help="only print the shapes")
    parser.add_argument("--json", type=Path, help="also write every figure here")
    parser.add_argument("--commit", help="the commit that is measured, for the JSON to record")
    args = parser.parse_args()

    numbered = list(enumerate(sweep(args.seed, args.count)))[args.slice]
    shapes = {
        f"{place:3} {shape}": shape
        for place, shape in numbered
        # PyTorch has no batched product of integers.
        if re.search(args.k, str(shape)) and (args.dtype != "int8" or shape.batch == 1)
    }
    if not shapes:
        sys.exit("no shape matches")
    if args.list:
        print(*shapes, sep="\n")
        return

    warnings.simplefilter("ignore")
    keep_freed_memory()
    print(f"{'shape':40}{'ms':>9}{'x eager':>9}{'GFLOP/s':>9}{'eager GFLOP/s':>15}")
    rows = {}
    for name, shape in shapes.items():
        rows[name] = measure(shape, args)
        show(name, rows[name])
    report: dict[str, Any] = summarize(rows)
    if args.json:
        report |= {"commit": args.commit, "machine": describe_machine(args.tensors), "shapes": rows}
        args.json.write_text(json.dumps(report, indent=1) + "\n")


if __name__ == "__main__":
    main()
