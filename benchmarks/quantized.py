#!/usr/bin/env python3
"""Times an MLP that torchao has quantized, beside eager, Inductor and the MLP in floats.

Each workload is a function `load_NAME(n)` that returns a module and its inputs, in float32. The
number `n` scales the rows of those that have many.
"""

from __future__ import annotations

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torchao import quantization as ao
from torchao.prototype.quantization.int4.inference_workflow import PrototypeInt4WeightOnlyConfig

Workload = tuple[nn.Module, tuple[torch.Tensor]]
WIDTH, HIDDEN = 2048, 5632
GROUPS = ao.PerGroup(128)
CONFIGS = {
    "unquantized": None,
    "int8": ao.Int8WeightOnlyConfig(set_inductor_config=False),
    "int8_dynamic": ao.Int8DynamicActivationInt8WeightConfig(set_inductor_config=False),
    "int4": PrototypeInt4WeightOnlyConfig(set_inductor_config=False),
    "intx": ao.IntxWeightOnlyConfig(torch.int4, GROUPS),
    "intx_dynamic": ao.Int8DynamicActivationIntxWeightConfig(torch.int4, GROUPS),
}


class GatedMlp(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.RMSNorm(WIDTH)
        self.gate, self.up = (nn.Linear(WIDTH, HIDDEN, bias=False) for _ in range(2))
        self.down = nn.Linear(HIDDEN, WIDTH, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        h = self.norm(x)
        return x + self.down(nn.functional.silu(self.gate(h)) * self.up(h))


def workload(config: Any, rows: int) -> Callable[..., Workload]:
    def load(n: int, dtype: torch.dtype = torch.float32) -> Workload:
        module = GatedMlp().to(dtype).requires_grad_(False)
        if config:
            ao.quantize_(module, config)
        return module, (torch.randn(rows * n if rows > 16 else rows, WIDTH, dtype=dtype),)

    return load


WORKLOADS = {
    f"{form}_{rows}_rows": workload(config, rows)
    for rows in (1, 16, 256)
    for form, config in CONFIGS.items()
}
globals().update({f"load_{name}": load for name, load in WORKLOADS.items()})


def measure(module: nn.Module, x: torch.Tensor, peers: list[str], rounds: int) -> dict[str, float]:
    """Median seconds. The contestants take turns."""
    torch.compiler.reset()
    steps = {
        name: module if name == "eager" else torch.compile(module, backend=name, dynamic=False)
        for name in ["crossfuse", *peers]
    }
    want = module(x).float()
    for name, step in steps.items():
        if not (error := (step(x).float() - want).norm() / want.norm()) < 0.02:
            raise SystemExit(f"{name} differs from eager by {error:.3f}")
    laps: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(rounds):
        for name, step in steps.items():
            step(x)
            start = time.perf_counter()
            step(x)
            laps[name].append(time.perf_counter() - start)
    return {name: statistics.median(lap) for name, lap in laps.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-k", default="", help="run the workloads whose name holds this text")
    parser.add_argument("--dtype", default="float32", choices=("float32", "bfloat16"))
    parser.add_argument("--peers", default="eager,inductor")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    peers = args.peers.split(",")
    print(f"{'workload':26}{'ms':>9}" + "".join(f"{'x ' + peer:>12}" for peer in peers))
    for name, load in WORKLOADS.items():
        if args.k in name:
            torch.manual_seed(0)
            module, (x,) = load(1, getattr(torch, args.dtype))
            with torch.no_grad():
                times = measure(module, x, peers, args.rounds)
            ours = times["crossfuse"]
            ratios = "".join(f"{times[peer] / ours:12.2f}" for peer in peers)
            print(f"{name:26}{ours * 1e3:9.2f}{ratios}", flush=True)


if __name__ == "__main__":
    main()
