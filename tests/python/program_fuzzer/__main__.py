"""Usage, in tests/python: python -m program_fuzzer [FIRST_SEED [COUNT]]"""

import argparse
import logging
import sys

import torch

import crossfuse
from program_fuzzer import disagreement, generate

parser = argparse.ArgumentParser(description="Compares seeded programs with eager.")
parser.add_argument("first", type=int, nargs="?", default=0)
parser.add_argument("count", type=int, nargs="?", default=1)
parser.add_argument("--device", help="the `device` option")
parser.add_argument("--verbose", action="store_true", help="say why graphs ran in PyTorch")
args = parser.parse_args()
logging.disable(logging.ERROR)  # PyTorch logs each error that tracing meets.
torch.set_num_threads(1)

failures = launched = fell_back = 0
for seed in range(args.first, args.first + args.count):
    scenario = generate(seed)
    with crossfuse.profile() as profile:
        problem = disagreement(scenario, options={"device": args.device})
    launched += bool(profile.launches)
    whole = {fallback.reason for fallback in profile.fallbacks if fallback.op == "the whole graph"}
    fell_back += bool(whole)
    if args.verbose:
        print(seed, *whole, sep=": ")
    if problem:
        failures += 1
        print(f"{scenario}{problem}\n", flush=True)
print(
    f"{args.count - failures} of {args.count} programs agree with eager; {launched} launched "
    f"kernels, and {fell_back} gave a whole graph to PyTorch in some call"
)
sys.exit(bool(failures))
