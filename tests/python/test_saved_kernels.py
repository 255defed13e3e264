"""What saving does ahead of time: it folds and packs weights, and compiles for all sizes."""

import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim, export

import crossfuse

pytestmark = pytest.mark.cpu
ROOT = Path(__file__).parents[2]
ALONE = """
import pickle, sys
sys.modules["torch"] = None
import crossfuse, numpy
model = crossfuse.load(sys.argv[1], sys.argv[2])
calls = pickle.load(sys.stdin.buffer)
results = [numpy.from_dlpack(model(x.swapaxes(0, -1))[0]).copy() for x in calls]
pickle.dump((results, crossfuse._native.kernels_compiled()), sys.stdout.buffer)
"""


def wrapper(device):
    return [] if device == "cpu" else [ROOT / "scripts/simulate", device]


def command(*arguments, device="cpu"):
    line = [*wrapper(device), ROOT / "build/dev/bin/crossfuse", *arguments]
    return subprocess.check_output(line, text=True)


def check_alone(path, module, inputs, device="cpu"):
    """Compares with eager in another process, whose inputs are strided. Gives its compilations."""
    output = subprocess.check_output(
        [*wrapper(device), sys.executable, "-c", ALONE, path, device],
        input=pickle.dumps([x.numpy().swapaxes(0, -1).copy() for x in inputs]),
        env={**os.environ, "CROSSFUSE_CACHE_DIR": ""},
    )
    results, compiled = pickle.loads(output)
    for x, y in zip(inputs, results, strict=True):
        torch.testing.assert_close(torch.from_numpy(y), module(x).detach(), rtol=1e-4, atol=1e-4)
    return compiled


class Rows(nn.Module):
    def forward(self, x):
        return x.softmax(-1) + x.sum(0)


class Pooled(nn.Module):
    def forward(self, x):
        return F.avg_pool1d(x, 2).sum(-1) + F.avg_pool1d(x, 3).amax(-1)


def test_sizes_that_were_never_sampled_compile_nothing(tmp_path):
    path, any_size = tmp_path / "model.xfm", Dim.DYNAMIC
    program = export(Rows(), (torch.ones(4, 64),), dynamic_shapes=({0: any_size, 1: any_size},))
    crossfuse.save(program, path)
    shapes = (1, 1), (7, 1), (1, 9001), (40_000, 7), (20_000, 16), (333, 1027)
    assert check_alone(path, Rows(), [torch.randn(shape) for shape in shapes]) == 0


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_sizes_that_divide_in_other_ways_compile_nothing(tmp_path, device):
    path, length = tmp_path / "model.xfm", Dim.DYNAMIC(min=3300)
    program = export(Pooled(), (torch.ones(2, 3600),), dynamic_shapes=({1: length},))
    crossfuse.save(program, path, devices=())
    command("compile", path, "-d", device, device=device)
    inputs = [torch.randn(2, size) for size in (3301, 3302, 3303, 3306, 9999)]
    assert check_alone(path, Pooled(), inputs, device) == 0


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(16, 48, 3, padding=1), nn.BatchNorm2d(48)
        self.norm.running_var.uniform_(1, 2)
        self.heads, self.odd = nn.Linear(48, 96), nn.Linear(96, 20)
        self.table, self.tied = nn.Embedding(32, 20), nn.Linear(20, 32)
        self.tied.weight = self.table.weight
        self.both_ways = nn.Parameter(torch.randn(32, 32) / 6)
        self.pooled = nn.Linear(32, 32)

    def forward(self, x):
        x = self.norm(self.conv(x)).relu().flatten(2).mT
        x = self.heads(x).unflatten(-1, (4, 24)).transpose(1, 2).softmax(-1)
        x = self.odd(x.transpose(1, 2).flatten(2)) + self.table(torch.arange(x.shape[2]) % 32)
        return self.pooled((self.tied(x) @ self.both_ways @ self.both_ways.T).mean(1))


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_weights_are_packed_and_folded_and_any_device_reads_them(tmp_path, device):
    path, module, x = tmp_path / "model.xfm", Mixed().eval(), torch.randn(2, 16, 5, 7)
    crossfuse.save(export(module, (x,)), path)
    weights = [line for line in command("explain", path).splitlines() if line.startswith("weight")]
    packed = {line.split()[1].split(".")[0] for line in weights if "packed" in line}
    assert packed - {"table"} | {"tied"} == {"conv", "heads", "tied"}
    assert len(packed) == 3
    assert any("(folded)" in line for line in weights)
    assert not any("running_var:" in line for line in weights)
    check_alone(path, module, [x], device)


def test_a_large_weight_is_folded_only_if_it_does_not_grow(tmp_path):
    class Scaled(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("narrow", torch.randint(-9, 9, (128, 128), dtype=torch.int8))
            self.register_buffer("wide", torch.randn(128, 128))

        def forward(self, x):
            return x @ (self.narrow * 0.25) @ self.wide.tanh()

    path, module, x = tmp_path / "model.xfm", Scaled(), torch.randn(1, 128) / 50
    crossfuse.save(export(module, (x,)), path, devices=())
    explained = command("explain", path)
    assert "narrow: i8[128, 128]" in explained
    assert "wide (folded): f32[128, 128]" in explained
    check_alone(path, module, [x])
