"""Checks that architectures from transformers, timm and diffusers run whole in Crossfuse.

    python benchmarks/census.py [--record FILE] [PATTERN...]

Each must compile for inference with no fallback, and give eager's results. It is then saved, and
run in a process without PyTorch. The exit status is 1 if one does not compile or is wrong, or if
fewer than five in six can be saved.
"""

import argparse
import json
import os
import pickle
import re
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path

import torch
from architectures import ARCHITECTURES, Arguments, build
from torch.utils._pytree import tree_leaves

import crossfuse

TOLERANCE = 2e-4  # Of a result's largest element.
WITHOUT_PYTORCH = """
import pickle, sys
sys.modules["torch"] = None
import crossfuse, numpy
results = crossfuse.load(sys.argv[1], device=sys.argv[2])(*pickle.load(sys.stdin.buffer))
pickle.dump([numpy.from_dlpack(y).copy() for y in results], sys.stdout.buffer)
"""


class Flat(torch.nn.Module):
    """A model as a function from its tensors to a list of tensors."""

    def __init__(self, model: torch.nn.Module, arguments: Arguments) -> None:
        super().__init__()
        self.model = model
        self.names = [name for name, x in arguments.items() if isinstance(x, torch.Tensor)]
        self.settings = {name: x for name, x in arguments.items() if name not in self.names}

    def forward(self, *tensors: torch.Tensor) -> list[torch.Tensor]:
        results = self.model(**dict(zip(self.names, tensors, strict=True)), **self.settings)
        return [y for y in tree_leaves(results) if isinstance(y, torch.Tensor)]


def compare(results: list[torch.Tensor], expected: list[torch.Tensor]) -> None:
    for got, want in zip(results, expected, strict=True):
        scale = want.nan_to_num(0, 0, 0).abs().max().item() if want.is_floating_point() else 0
        torch.testing.assert_close(got, want, rtol=0, atol=TOLERANCE * scale)


def run_compiled(model: Flat, inputs: list[torch.Tensor], device: str) -> list[torch.Tensor]:
    torch.compiler.reset()
    options = {"strict": True, "device": device}
    with crossfuse.profile() as profile:
        results = torch.compile(model, backend="crossfuse", options=options)(*inputs)
    if not profile.launches:
        raise RuntimeError("nothing was compiled")
    return results


def run_saved(model: Flat, inputs: list[torch.Tensor], device: str) -> list[torch.Tensor]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.xfm")
        crossfuse.save(torch.export.export(model, tuple(inputs)), path, devices=[device])
        child = subprocess.run(
            [sys.executable, "-c", WITHOUT_PYTORCH, path, device],
            input=pickle.dumps([x.numpy() for x in inputs]),
            capture_output=True,
        )
    if child.returncode:
        raise RuntimeError(child.stderr.decode()[-300:])
    return [torch.from_numpy(y) for y in pickle.loads(child.stdout)]


def outcome(check: Callable[[], None]) -> str:
    try:
        check()
    except Exception as error:
        return f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"
    return "ok"


def examine(name: str, device: str) -> dict[str, str]:
    module, arguments = build(name)
    model = Flat(module, arguments)
    inputs = [arguments[name] for name in model.names]
    expected = model(*inputs)
    return {
        "compiled": outcome(lambda: compare(run_compiled(model, inputs, device), expected)),
        "saved": outcome(lambda: compare(run_saved(model, inputs, device), expected)),
    }


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("patterns", nargs="*", help="run the names in which one of these is found")
    parser.add_argument("--device", default="cpu:0")
    parser.add_argument("--record", type=Path, help="keep outcomes here, and skip what has passed")
    args = parser.parse_args()
    names = [name for name in ARCHITECTURES if re.search("|".join(args.patterns), name, re.I)]
    if not names:
        parser.error("no architecture has such a name")

    os.environ["HF_HUB_OFFLINE"] = "1"
    warnings.simplefilter("ignore")
    torch.set_grad_enabled(False)
    record = json.loads(args.record.read_text()) if args.record and args.record.exists() else {}
    for name in names:
        if record.get(name) == {"compiled": "ok", "saved": "ok"}:
            continue
        try:
            record[name] = examine(name, args.device)
        except Exception as error:
            record[name] = {"eager": f"{type(error).__name__}: {error}"[:400]}
        print(f"{name:50}", *(f"{step}: {x}" for step, x in record[name].items()), flush=True)
        if args.record:
            args.record.write_text(json.dumps(record, indent=1) + "\n")
    compiled, saved = (
        sum(record[name].get(step) == "ok" for name in names) for step in ("compiled", "saved")
    )
    print(f"Of {len(names)}, {compiled} compile with no fallback, and {saved} run when saved.")
    wrong = any(record[name].get("saved", "").startswith("AssertionError") for name in names)
    return int(wrong or compiled < len(names) or 6 * saved < 5 * len(names))


if __name__ == "__main__":
    sys.exit(main())
