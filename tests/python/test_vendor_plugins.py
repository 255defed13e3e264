"""The HIP and Level Zero plugins under PyTorch, as far as a PyTorch without those GPUs allows."""

import inspect
import json
import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from conftest import ROOT
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._pytree import tree_leaves

from crossfuse._devices import PREFIX
from crossfuse.errors import UnavailableError
from crossfuse.pytorch import backend
from crossfuse.pytorch.graphs import Compiled, Untranslatable
from crossfuse.pytorch.run import target
from crossfuse.pytorch.translate.walk import translate

sys.path.insert(0, str(ROOT / "benchmarks"))
import workloads

WORKLOADS = [name for name in vars(workloads) if name.startswith("load_")]
# scripts/test-vendors sets it: PLUGIN:TARGET, separated by spaces.
TARGETS = os.environ.get("CROSSFUSE_TEST_TARGETS", "hip:gfx90a level_zero:pvc").split()


def test_rocm_tensors_go_to_the_hip_plugin(monkeypatch):
    def only_the_second(name):
        if name != "hip:1":
            raise UnavailableError(f"there is no device {name}")

    monkeypatch.setattr(target, "find_device", only_the_second)
    assert target._own_device(torch.device("cuda:1"), "cuda") == "cuda:1"
    monkeypatch.setattr(torch.version, "hip", "6.3")
    assert target._own_device(torch.device("cuda:1"), "cuda") == "hip:1"
    with pytest.raises(Untranslatable, match="no device hip:0"):
        target._own_device(torch.device("cuda:0"), "cuda")


def test_xpu_tensors_are_shared_only_if_the_driver_agrees(monkeypatch):
    answers = iter("10")
    device = SimpleNamespace(_query=lambda key: next(answers))
    monkeypatch.setattr(target, "find_device", lambda name: device)
    assert target._own_device(torch.device("cpu"), "level_zero") == "level_zero:0"
    with pytest.raises(Untranslatable, match="offload with the option device='level_zero:0'"):
        target._own_device(torch.device("cpu"), "level_zero")


def graphs_of(load, arguments, monkeypatch):
    """The workload's graphs as cases, with their inputs' strides. No tensor gets memory."""
    cases = []

    def record(module, options, donated):
        lines = [str(translate(module, torch.device("cpu"), "cuda").graph)]
        for node in module.graph.find_nodes(op="placeholder"):
            traced = node.meta["val"]
            if f"\n{node.name} = input" in lines[0] and traced.dim():
                strides = ",".join(map(str, traced.stride()))
                lines.append(f"#! input {node.name} strides={strides} fill=values:0")
        cases.append("\n".join(lines) + "\n")
        return Compiled(module, lambda inputs: module(*inputs), [])

    monkeypatch.setattr(backend, "compile_aten", record)
    with FakeTensorMode(allow_non_fake_inputs=True):
        fn, inputs = load(*arguments)
        options = {"shortcuts": False}
        results = torch.compile(fn, backend="crossfuse", fullgraph=True, options=options)(*inputs)
        if trained := [x for x in tree_leaves(results) if x.requires_grad]:
            torch.autograd.backward(trained, [torch.empty_like(x) for x in trained])
    return cases


@pytest.mark.full
@pytest.mark.cpu
@pytest.mark.parametrize("name", WORKLOADS)
def test_the_benchmarks_do_not_spill(name, monkeypatch, tmp_path):
    load = getattr(workloads, name)
    lows = [(torch.float32,), (torch.bfloat16,)]
    reports = {}
    for low in lows if "low" in inspect.signature(load).parameters else [()]:
        for number, case in enumerate(graphs_of(load, (8, *low), monkeypatch)):
            (tmp_path / "case.xf").write_text(case)
            for plugin, gpu in (entry.split(":") for entry in TARGETS):
                command = [PREFIX / "bin/crossfuse", "compile", "case.xf", "--json", "out.json"]
                command += ["--device", plugin, "--target", gpu]
                subprocess.run(command, cwd=tmp_path, check=True, stdout=subprocess.DEVNULL)
                for i, launch in enumerate(
                    json.loads((tmp_path / "out.json").read_text())["launches"]
                ):
                    reports[gpu, *low, number, i, launch["name"]] = launch["report"]
    assert reports
    assert not {key: report for key, report in reports.items() if "spill_bytes=0\n" not in report}


def disassemble(plugin, gpu, binary):
    def output(*command, **settings):
        return subprocess.run(
            command, check=True, capture_output=True, text=True, **settings
        ).stdout

    if plugin == "hip":
        return output("llvm-objdump-19", "--disassemble", f"--mcpu={gpu}", binary)
    # ocloc opens its disassembler by a name that Debian does not install.
    folder = binary.with_suffix("")
    folder.mkdir()
    (folder / "libiga64.so").symlink_to(next(Path("/usr/lib").glob("*/libiga64.so.1")))
    settings = {"cwd": folder, "env": os.environ | {"LD_LIBRARY_PATH": str(folder)}}
    build = ["-spirv_input", "-options", "-ze-opt-large-register-file", "-output_no_suffix"]
    build += ["--format", "patchtokens", "-output", "native"]
    output("ocloc", "compile", "-file", binary, "-device", gpu, *build, **settings)
    output("ocloc", "disasm", "-file", "native", "-device", gpu, "-dump", "dump", **settings)
    return "".join(file.read_text() for file in folder.glob("dump/*.asm"))


@pytest.mark.full
@pytest.mark.cpu
@pytest.mark.parametrize("entry", TARGETS)
def test_contractions_use_the_matrix_units_and_do_not_spill(entry, tmp_path):
    plugin, gpu = entry.split(":")

    def crossfuse(*arguments):
        command = [PREFIX / "bin/crossfuse", *arguments]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout

    cases = ["conformance", ROOT / "tests/plugins/real_sizes.xf"]
    instruction = {"gfx9": "v_mfma_", "gfx1": "v_wmma_"}.get(gpu[:4], "dpas")
    faults = []
    for number, name in enumerate(crossfuse(*cases, "--list").split()):
        if gpu.startswith("acm") and "T=f64" in name:
            continue
        case, folder = tmp_path / "case.xf", tmp_path / str(number)
        case.write_text(crossfuse(*cases, "--print", "--case", name))
        report = crossfuse("compile", case, "--device", plugin, "--target", gpu, "-o", folder)
        if max(map(int, re.findall(r"spill_bytes=(\d+)", report))) > 0:
            faults.append(f"{name} spills")
        for source in folder.glob("*.source"):
            # Only CDNA has units for wide floats. XMX does not suit a GEMV.
            is_gemv = "; gemv" in source.read_text()
            uses_fmas = (is_gemv and plugin != "hip") or ("wide" in name and gpu[:4] != "gfx9")
            if (instruction in disassemble(plugin, gpu, source.with_suffix(".bin"))) == uses_fmas:
                faults.append(f"{name} {'has' if uses_fmas else 'lacks'} {instruction}")
    assert not faults
