#!/usr/bin/env python3
"""Compiles graphs of 2,000 and 20,000 nodes, and compares their processor time and peak memory.

Every layer has a constant of its own, so that no kernel is found in a cache. Each figure is for
the whole `crossfuse bench` process, less that for a graph of one layer.
"""

from __future__ import annotations

import argparse
import os
import random
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

Generator = Callable[[int], Iterator[str]]


def chain(nodes: int) -> Iterator[str]:
    yield "v0 = input f32[64, 64]"
    for i in range(layers := nodes // 4):
        yield f"v{i + 1} = add(mul(v{i}, {1 + i / nodes}), v{i})"
    yield f"output v{layers}"


def norms(nodes: int) -> Iterator[str]:
    yield "v0 = input f32[64, 64]"
    for i in range(layers := nodes // 10):
        yield f"s{i} = rsqrt(add(reduce(sum, mul(v{i}, v{i}), [1]), {i + 1}))"
        yield f"v{i + 1} = permute(add(v{i}, mul(v{i}, broadcast(s{i}, [64, 64], [0]))), [1, 0])"
    yield f"output v{layers}"


def updates(nodes: int) -> Iterator[str]:
    yield "rate = input f32[]"
    for i in range(nodes // 10):
        yield f"w{i} = input f32[{100 + i}]"
        yield f"g{i} = input f32[{100 + i}]"
        yield f"update w{i} = sub(mul(w{i}, 0.99), mul(div(g{i}, abs(g{i})), rate))"


def tangle(nodes: int) -> Iterator[str]:
    draw = random.Random(0)
    yield "v0 = input f32[64, 64]"
    for i in range(layers := nodes // 2):
        other = f"v{draw.randint(max(i - 50, 0), i)}"
        total = f"broadcast(reduce(max, {other}, [{i % 2}]), [64, 64], [{1 - i % 2}])"
        operand = draw.choice((other, f"abs({other})", f"permute({other}, [1, 0])", total))
        yield f"v{i + 1} = {draw.choice(('add', 'min'))}(v{i}, {operand})"
    yield f"output v{layers}"


def measure(command: str, generate: Generator, nodes: int) -> tuple[float, float]:
    """Seconds and megabytes."""
    with tempfile.NamedTemporaryFile("w", suffix=".xf") as file:
        print("crossfuse 1", *generate(nodes), sep="\n", file=file, flush=True)
        child = subprocess.Popen(
            [command, "bench", file.name, "--seconds", "0.001"],
            stdout=subprocess.DEVNULL,
            env={**os.environ, "CROSSFUSE_CACHE_DIR": ""},
        )
        _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit(f"{command} failed on {generate.__name__} with {nodes} nodes")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--command", default=str(Path(sys.executable).with_name("crossfuse")))
    args = parser.parse_args()
    print(f"{'graph':10}{'seconds':>16}{'ratio':>7}{'megabytes':>16}{'ratio':>7}")
    for generate in (chain, norms, updates, tangle):
        figures = [measure(args.command, generate, nodes) for nodes in (10, 2000, 20_000)]
        print(f"{generate.__name__:10}", end="")
        for base, small, large in zip(*figures, strict=True):
            small, large = small - base, large - base
            print(f"{small:8.2f}{large:8.2f}{large / small:7.1f}", end="")
        print(flush=True)


if __name__ == "__main__":
    main()
