#!/usr/bin/env python3
"""Times a model's first compiled call in a new process, once every disk cache is warm.

The time runs from `torch.compile` to the first result, or to the end of the first backward. It
includes Dynamo's tracing, which no backend can avoid. Each figure is the least of the rounds.
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

BACKENDS = "inductor", "crossfuse"


def first_call(model: str, backend: str) -> dict[str, float]:
    import torch
    import whole_models
    from torch._dynamo.utils import counters

    torch.manual_seed(0)
    module, inputs = getattr(whole_models, f"load_{model}")(1)
    training = model.endswith("_train")
    start = time.perf_counter()
    with torch.set_grad_enabled(training):
        result = torch.compile(module.train(training), backend=backend)(*inputs)
    if training:
        result.backward()
    seconds = time.perf_counter() - start
    return {"seconds": seconds, "hits": counters["aot_autograd"]["autograd_cache_hit"]}


def in_new_process(model: str, backend: str, caches: Path) -> dict[str, float]:
    folders = {
        "CROSSFUSE_CACHE_DIR": str(caches / "crossfuse"),
        "TORCHINDUCTOR_CACHE_DIR": str(caches / "inductor"),
    }
    command = [sys.executable, __file__, model, "--only", backend]
    printed = subprocess.check_output(command, env=os.environ | folders, text=True)
    return dict(json.loads(printed.splitlines()[-1]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    defaults = ["minilm_query", "decode", "resnet", "bert_train"]
    parser.add_argument("models", nargs="*", default=defaults, help="from whole_models.py")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--caches", type=Path, help="a folder to keep them in; by default none")
    parser.add_argument("--json", type=Path)
    parser.add_argument("--only", choices=BACKENDS, help="time one call, in this process")
    args = parser.parse_args()
    if args.only:
        print(json.dumps(first_call(args.models[0], args.only)))
        return

    print(f"{'model':16}{'Inductor':>10}{'Crossfuse':>11}{'x Inductor':>12}")
    rows = {}
    with tempfile.TemporaryDirectory() as scratch:
        for model in args.models:
            laps: dict[str, list[float]] = {backend: [] for backend in BACKENDS}
            for _ in range(args.rounds):
                for backend in BACKENDS:
                    for _ in range(2):  # The first may only fill the caches.
                        lap = in_new_process(model, backend, args.caches or Path(scratch))
                        if lap["hits"]:
                            break
                    laps[backend].append(lap["seconds"])
            rows[model] = {backend: min(seconds) for backend, seconds in laps.items()}
            theirs, ours = rows[model].values()
            print(f"{model:16}{theirs:9.2f}s{ours:10.2f}s{theirs / ours:12.2f}", flush=True)
    if args.json:
        args.json.write_text(json.dumps(rows, indent=2) + "\n")


if __name__ == "__main__":
    main()
