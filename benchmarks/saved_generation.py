#!/usr/bin/env python3
"""Times the saved SmolLM2-135M of examples/generate, beside llama.cpp and a plain read.

A C program runs it on the small run time of build/dev, with a prompt of 256 tokens. The plain
read sums as many bytes as a token's products have weights, in the faster of eager and Crossfuse.
generation.py says how llama.cpp is run. Rates are a second's, each the best of its rounds.
A virtual machine's memory changes speed between rounds, so each round's own ratio is kept too.
"""

from __future__ import annotations

import argparse
import json
import re
import runpy
import shutil
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path
from typing import Any

import torch
import transformers as hf
from bench import describe_machine, seconds
from generation import MODEL, NEW, PROMPT, llama_cpp, prompt_ids

ROOT = Path(__file__).resolve().parents[1]
EXAMPLE = runpy.run_path(str(ROOT / "examples/generate/save.py"))
LENGTH = PROMPT + NEW


def build_program(folder: Path) -> Path:
    install = ["cmake", "--install", str(ROOT / "build/dev"), "--prefix", str(folder)]
    subprocess.run(install, check=True, stdout=subprocess.DEVNULL)
    runtime, program = folder / "lib/crossfuse/runtime", folder / "generate"
    flags = f"-I{runtime}/include", f"-L{runtime}", f"-Wl,-rpath,{runtime}", "-lcrossfuse_c"
    subprocess.run(["cc", Path(__file__).with_suffix(".c"), *flags, "-o", program], check=True)
    return program


def peak_bytes(process: int) -> int:
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{process}/status").read_text())[0])


def weight_bytes(model: torch.nn.Module) -> int:
    """Those of the linear layers, in the type that they are stored in."""
    weights = [m.weight for m in model.modules() if isinstance(m, torch.nn.Linear)]
    return sum(getattr(weight, "qdata", weight).nbytes for weight in weights)


def measure(weights: str, rounds: int, program: Path, path: Path) -> dict[str, Any]:
    model, ids = EXAMPLE["load"](MODEL, weights), prompt_ids()
    want = model.generate(ids, min_new_tokens=8, max_new_tokens=8, do_sample=False)[0, PROMPT:]
    EXAMPLE["save"](model, LENGTH, path)
    c, read = model.config, weight_bytes(model)
    cache = 2 * c.num_hidden_layers * c.num_key_value_heads * LENGTH * c.head_dim
    held = path.stat().st_size + cache * model.dtype.itemsize
    block = torch.ones(read // 4)
    sums = [torch.sum, torch.compile(torch.sum, backend="crossfuse", dynamic=False)]
    command = [program, path, *map(str, [NEW, *ids[0].tolist()])]
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    laps = []
    with subprocess.Popen(command, **pipes) as child:
        for _ in range(rounds + 1):
            plain = min(seconds(lambda f=f: f(block), "cpu", NEW - 1) for f in sums)
            print(file=child.stdin, flush=True)
            *tokens, prompt, decode = map(json.loads, child.stdout.readline().split())
            laps.append((plain, prompt, decode / (NEW - 1)))
        peak = peak_bytes(child.pid)
    if tokens[:8] != want.tolist():
        sys.exit(f"the saved model generates {tokens[:8]}, and eager {want.tolist()}")
    ratios = sorted(plain / decode for plain, _, decode in laps[1:])
    plain, prompt, decode = map(min, zip(*laps, strict=True))
    row = {"prompt": PROMPT / prompt, "decode": 1 / decode, "of_plain_read": plain / decode}
    row |= {"of_plain_read_by_round": ratios, "plain_bytes_a_second": read / plain}
    row |= {"file_bytes": path.stat().st_size, "peak_of_file_and_cache": peak / held}
    return row | ({"llama.cpp": llama_cpp(weights, rounds)} if shutil.which("llama-bench") else {})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--weights", default="float32,bfloat16,int8")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--json", type=Path, help="also write every figure here")
    parser.add_argument("--commit", help="the commit that is measured, for the JSON to record")
    args = parser.parse_args()

    warnings.simplefilter("ignore")
    hf.logging.set_verbosity_error()
    hf.logging.disable_progress_bar()
    report = {"commit": args.commit, "machine": describe_machine("cpu")}
    rows = {}
    with tempfile.TemporaryDirectory() as folder:
        program = build_program(Path(folder))
        for weights in args.weights.split(","):
            rows[weights] = measure(weights, args.rounds, program, Path(folder, "model.xfm"))
            print(weights, json.dumps(rows[weights], indent=1), flush=True)
            if args.json:
                args.json.write_text(json.dumps(report | {"weights": rows}, indent=1) + "\n")


if __name__ == "__main__":
    main()
