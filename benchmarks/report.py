#!/usr/bin/env python3
"""Writes the performance page, its chart and the README's headline from benchmarks/results.

With --measure it first runs the CPU's suites. A GPU's results are the JSON of
`bench.py --tensors cuda`, copied to results/gpu/workloads.json.
"""

import argparse
import hashlib
import json
import re
import statistics
import subprocess
import sys
from pathlib import Path

import jinja2

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent
RESULTS = HERE / "results"
CHART = ROOT / "docs/reference/performance.svg"
HEADLINE = re.compile(r"(?s)(?<=<!-- benchmarks/report.py writes this\. -->\n).*?(?=<!-- end -->)")

SUITES = {
    "whole_models": "benchmarks/peers.py --dtypes float32",
    "bfloat16": "benchmarks/peers.py --dtypes bfloat16 --peers eager,inductor,frozen",
    "layers": "benchmarks/peers.py benchmarks/layers.py --dtypes float32",
    "generation": "benchmarks/generation.py",
    "saved": "benchmarks/peers.py --backend saved --dtypes float32",
    "saved_generation": "benchmarks/saved_generation.py",
    "workloads": "benchmarks/bench.py --cold",
    "varied": "benchmarks/bench.py benchmarks/varied.py",
    "sorting": "benchmarks/bench.py benchmarks/sorting.py",
    "dynamic": "benchmarks/bench.py --dynamic --rounds 21",
    "models": "benchmarks/bench.py benchmarks/models.py --cold --rounds 21",
    "products": "benchmarks/products.py",
    "memory": "benchmarks/memory.py",
}


def measure(suites):
    commit = subprocess.check_output(["git", "rev-parse", "--short", "HEAD"], cwd=ROOT, text=True)
    for suite in suites:
        options = ["--commit", commit.strip(), "--json", RESULTS / "cpu" / f"{suite}.json"]
        if subprocess.call([sys.executable, *SUITES[suite].split(), *options], cwd=ROOT):
            sys.exit(f"the suite {suite} failed; the results of those before it are saved")


def load(device):
    """Each suite's results, which name the machine that they are from."""
    return {x.stem: json.loads(x.read_text()) for x in sorted(RESULTS.glob(f"{device}/*.json"))}


def subset(suite, training):
    """The workloads that time a backward too, or those that do not."""
    rows = suite["workloads"].items()
    return {label: row for label, row in rows if label.split()[0].endswith("_train") == training}


def kernels(rows):
    """The figures of a GPU's kernels alone, where they were measured."""
    return {label: row["kernels"] for label, row in rows.items() if "kernels" in row}


def speedups(rows, over):
    return [row["speedup"][over] for row in rows.values() if over in row["speedup"]]


def against_peers(suite):
    """Each workload's time, and its speedup over each peer that ran it and over the best one."""
    rows = {}
    for label, row in suite["workloads"].items():
        peers = dict(row["seconds"])
        ours = peers.pop("crossfuse" if "crossfuse" in peers else "saved")
        speedup = {name: taken / ours for name, taken in peers.items()}
        rows[label.split()[0]] = {
            "ms": ours * 1e3,
            "speedup": speedup | {"best": min(speedup.values())},
        }
    return rows


def pages():
    """The text that each generated file should have."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(HERE),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {
        "against_peers": against_peers,
        "subset": subset,
        "kernels": kernels,
        "speedups": speedups,
        "geomean": statistics.geometric_mean,
        "median": statistics.median,
        "fixed": lambda x, digits=2: f"{x:.{digits}f}",
    }
    data = {"cpu": load("cpu"), "gpu": load("gpu"), "commands": SUITES}
    page = environment.get_template("performance.md.jinja").make_module(data)
    readme = ROOT / "README.md"
    return {
        ROOT / "docs/reference/performance.md": str(page),
        readme: HEADLINE.sub(lambda _: page.headline(), readme.read_text()),
    }


def panels():
    """What the chart shows: for each machine, the workloads without a backward and then with."""
    suites = (load(device)["workloads"] for device in ("cpu", "gpu"))
    return {
        suite["machine"]["name"]: {
            label: row["speedup"]
            for training in (False, True)
            for label, row in subset(suite, training).items()
        }
        for suite in suites
    }


def fingerprint():
    """The chart holds this, so that a stale one can be told without drawing it."""
    return hashlib.sha256(json.dumps(panels()).encode()).hexdigest()[:16]


def main():
    import chart  # It needs matplotlib, which `scripts/setup --full` installs.

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--measure", nargs="*", choices=SUITES, help="first run these suites; by default all"
    )
    args = parser.parse_args()
    if args.measure is not None:
        measure(args.measure or SUITES)
    for path, text in pages().items():
        path.write_text(text)
    chart.draw(panels(), CHART, identifier=fingerprint())


if __name__ == "__main__":
    main()
