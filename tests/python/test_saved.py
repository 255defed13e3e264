"""Saved models: eager's results from one file, with no PyTorch in the process."""

import copy
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim, export

import crossfuse
from crossfuse.errors import InvalidArgumentError, OutOfRangeError, UnsupportedError

pytestmark = pytest.mark.cpu
ROOT = Path(__file__).parents[2]
BIN = ROOT / "build/dev/bin"
ROWS = ({0: Dim.DYNAMIC},)


class Function(nn.Module):
    def __init__(self, function, **buffers):
        super().__init__()
        self.function = function
        for name, value in buffers.items():
            self.register_buffer(name, value)

    def forward(self, x):
        return self.function(self, x)


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.mix = nn.Embedding(50, 32), nn.Linear(32, 96)
        self.head = nn.Linear(32, 50, bias=False)
        self.head.weight = self.embed.weight
        self.register_buffer("cache", torch.zeros(2, 1, 2, 12, 16))

    def forward(self, ids, positions):
        q, k, v = self.mix(self.embed(ids)).view(1, -1, 3, 2, 16).permute(2, 0, 3, 1, 4)
        self.cache[0].index_copy_(2, positions, k)
        self.cache[1].index_copy_(2, positions, v)
        mask = torch.arange(12) <= positions[:, None]
        y = F.scaled_dot_product_attention(q, self.cache[0], self.cache[1], mask)
        return self.head(y.transpose(1, 2).flatten(2))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.xfm"


def saved(path, program):
    crossfuse.save(program, path, devices=())
    return crossfuse.load(path)


def tensors(results):
    return [torch.from_dlpack(y) for y in results]


def command(*arguments, status=0):
    done = subprocess.run(
        [BIN / "crossfuse", *arguments], capture_output=True, text=True, check=False
    )
    assert done.returncode == status, done.stderr
    return done.stdout + done.stderr


@torch.no_grad()
def test_entry_points_share_weights_and_state(path):
    eager = Decoder()
    module, length = copy.deepcopy(eager), Dim("length", max=12)
    prompt, token = (torch.tensor([3, 1, 4]), torch.arange(3)), (torch.tensor([9]),) * 2
    programs = {
        "prompt": export(module, prompt, dynamic_shapes=({0: length},) * 2),
        "decode": export(module, (token[0], token[1].clone())),
    }
    model = saved(path, programs)
    assert path.read_bytes().count(module.embed.weight.numpy().tobytes()) == 1
    calls = [("prompt", torch.tensor([7, 2, 8, 1, 8]), torch.arange(5))]
    calls += [("decode", torch.tensor([i]), torch.tensor([i])) for i in (5, 6)]
    for entry, ids, positions in calls:
        (y,) = tensors(model.run(entry, ids, positions=positions))
        torch.testing.assert_close(y, eager(ids, positions), rtol=1e-4, atol=1e-4)
    model.state.reset()
    eager.cache.zero_()
    torch.testing.assert_close(tensors(model(*token))[0], eager(*token), rtol=1e-4, atol=1e-4)
    with pytest.raises(OutOfRangeError, match="index 50"):
        model.run("decode", torch.tensor([50]), torch.tensor([0]))
    with pytest.raises(InvalidArgumentError, match="at most 12"):
        model(torch.arange(13), torch.arange(13))


def test_a_buffer_may_be_updated_under_another_name(path):
    held = [torch.zeros(2)]
    module = Function(lambda _, x: held[0].add_(x) * 2, total=held[0])
    model, x = saved(path, export(module, (torch.ones(2),))), torch.ones(2)
    assert [tensors(model(x))[0].tolist() for _ in range(2)] == [[2, 2], [4, 4]]


def test_results_are_fresh_and_updates_come_last(path):
    def swap(self, x):
        old = self.a.clone()
        self.a.copy_(self.b)
        self.b.copy_(old + x)
        return x, x, self.a, self.w.T, None, x * torch.tensor([1.0, 2.0])

    eager = Function(swap, a=torch.ones(2), b=torch.zeros(2), w=torch.randn(2, 3).bfloat16())
    x = torch.randn(2)
    program = export(copy.deepcopy(eager), (x,))
    for form in (program, program.run_decompositions({})):
        model, twin = saved(path, form), copy.deepcopy(eager)
        for _ in range(3):
            got = tensors(model(x))
            torch.testing.assert_close(got, [y for y in twin(x) if y is not None])
            assert all(y.is_contiguous() for y in got)
            assert len({y.data_ptr() for y in (x, *got)}) == 6
            for y in got:
                y.fill_(7)


@pytest.mark.parametrize("through_a_file", [False, True])
def test_what_the_export_assumed_is_checked(path, through_a_file):
    module = Function(lambda _, x: x + 1 if x.shape[0] % 3 == 0 else x - 1)
    program = export(module, (torch.ones(6),), dynamic_shapes=({0: Dim.AUTO},))
    if through_a_file:
        torch.export.save(program, path.with_suffix(".pt2"))
        program = torch.export.load(path.with_suffix(".pt2"))
    model = saved(path, program)
    assert tensors(model(torch.ones(9)))[0].tolist() == [2] * 9
    with pytest.raises(InvalidArgumentError, match="exported for sizes with"):
        model(torch.ones(8))


def test_a_size_of_one_is_refused_where_a_squeeze_would_drop_it(path):
    module = Function(lambda _, x: x.squeeze().sum(0))
    model = saved(path, export(module, (torch.ones(3, 4),), dynamic_shapes=ROWS))
    assert tensors(model(torch.ones(2, 4)))[0].tolist() == [2] * 4
    with pytest.raises(InvalidArgumentError, match=r"Ne\(s0, 1\)"):
        model(torch.ones(1, 4))


def test_bad_inputs_are_named(path):
    model = saved(path, export(nn.Linear(4, 2), (torch.ones(3, 4),), dynamic_shapes=ROWS))
    x = numpy.ones((2, 4), numpy.float32)
    for inputs, message in [
        ((x.astype(numpy.float64),), r"input 0 \(input\) must be f32\[s0, 4\], not f64"),
        ((x[::-1],), "must not be negative"),
        ((x.tolist(),), "input 0 is a list"),
        ((x, x), r"forward takes \(input: f32\[s0, 4\]\), and was given 2"),
    ]:
        with pytest.raises(InvalidArgumentError, match=message):
            model(*inputs)


def test_what_needs_pytorch_is_listed_and_nothing_is_written(path):
    path.write_text("old")
    module = Function(lambda _, x: torch.linalg.det(x) + torch.linalg.cholesky_ex(x)[0])
    with pytest.raises(UnsupportedError, match=r"(?s)det.*cholesky"):
        crossfuse.save(export(module, (torch.eye(3),)), path)
    with pytest.raises(UnsupportedError, match="updates its input x"):
        crossfuse.save(export(Function(lambda _, x: x.add_(1)), (torch.eye(3),)), path)
    counter = Function(lambda self, x: self.n.add_(x), n=torch.zeros(1))
    twins = {name: export(copy.deepcopy(counter), (torch.ones(1),)) for name in "ab"}
    with pytest.raises(InvalidArgumentError, match="different buffers called n"):
        crossfuse.save(twins, path)
    assert [x.read_text() for x in path.parent.iterdir()] == ["old"]


def test_quantized_weights_stay_quantized(path):
    quantization = pytest.importorskip("torchao.quantization")
    module, x = nn.Sequential(nn.Linear(256, 256, bias=False)), torch.randn(2, 256)
    quantization.quantize_(module, quantization.Int8WeightOnlyConfig())
    model = saved(path, export(module, (x,)))
    torch.testing.assert_close(tensors(model(x))[0], module(x), rtol=1e-4, atol=1e-4)
    assert path.stat().st_size < 1.2 * 256 * 256


ALONE = """
import sys
sys.modules["torch"] = None
import crossfuse, numpy
model = crossfuse.load(sys.argv[1], sys.argv[2], use_kernels=sys.argv[3] == "use")
for rows in (1, 7, 19):
    (y,) = model(numpy.zeros((rows, 4), numpy.float32))
    assert numpy.from_dlpack(y).tolist() == [[0.25] * 4] * rows
print(crossfuse._native.kernels_compiled())
"""


def test_saved_kernels_serve_new_sizes_and_may_be_ignored(path):
    def compiled_alone(device, kernels, *wrapper):
        child = [*wrapper, sys.executable, "-c", ALONE, path, device, kernels]
        return int(subprocess.check_output(child, env={**os.environ, "CROSSFUSE_CACHE_DIR": ""}))

    rows = ({0: Dim("rows", max=20)},)
    crossfuse.save(export(nn.Softmax(-1), (torch.ones(3, 4),), dynamic_shapes=rows), path)
    assert compiled_alone("cpu", "use") == 0
    assert compiled_alone("cpu", "ignore") > 0
    assert compiled_alone("cuda:0", "use", ROOT / "scripts/simulate", "cuda") > 0
    path.write_bytes(path.read_bytes().replace(b"\x7fELF", b"\x7fELG"))
    assert compiled_alone("cpu", "use") > 0


def test_the_command_and_a_c_program_take_a_model(path, tmp_path):
    module = Function(lambda self, x: x * self.w, w=torch.tensor([2.0, 3.0]))
    crossfuse.save(export(module, (torch.ones(2),)), path, devices=())
    assert "target     cuda sm_90: 2 kernels" in command(
        "compile", path, "-d", "cuda", "--target", "sm_90"
    )
    explained = command("explain", path)
    assert all(x in explained for x in ("x: f32[2]", "weight     w: f32[2]", "cuda sm_90"))
    numpy.save(tmp_path / "x.npy", numpy.float32([5, 7]))
    command("run", path, "-i", tmp_path / "x.npy", "-o", tmp_path / "y.npy")
    assert numpy.load(tmp_path / "y.npy").tolist() == [10, 21]
    assert "no --input gives 'x'" in command("run", path, status=2)
    assert "holds a model" in command("devices", "--json", path, status=2)
    assert "forward" in command("bench", path, "--seconds", "0")
    printed = subprocess.check_output([BIN / "run_model_example", path, "5", "7"], text=True)
    assert printed.split() == ["10", "21"]


def test_the_command_reports_on_a_model_in_json(path, tmp_path):
    def report(*arguments):
        command(*arguments, "--json", tmp_path / "report.json")
        return json.loads((tmp_path / "report.json").read_text())

    module, rows = Function(lambda self, x: x * self.w, w=torch.rand(4)), {0: Dim("rows", max=9)}
    crossfuse.save(export(module, (torch.ones(3, 4),), dynamic_shapes=(rows,)), path, devices=())
    added = [report("compile", path, "--target", target) for target in ("avx2", "avx512")]
    assert all(x["plugin"] == "cpu" and x["artifact_bytes"] > x["kernels"] > 0 for x in added)

    explained = report("explain", path)
    assert [x["target"] for x in explained["targets"]] == ["avx2", "avx512"]
    assert explained["entries"] == [
        {
            "name": "forward",
            "inputs": [{"name": "x", "type": "f32[s0, 4]"}],
            "outputs": [{"type": "f32[s0, 4]"}],
            "symbols": [{"name": "s0", "min": 1, "max": 9, "example": 3}],
        }
    ]
    assert [(x["name"], x["sizes"], x["state"]) for x in explained["tensors"]] == [
        ("w", [4], False)
    ]

    numpy.save(tmp_path / "x.npy", numpy.ones((2, 4), numpy.float32))
    ran = report("run", path, "-i", tmp_path / "x.npy")
    assert (ran["entry"], [x["bytes_written"] for x in ran["launches"]]) == ("forward", [32])
    (timed,) = report("bench", path, "--seconds", "0", "--let", "s0=7")["runs"]
    assert (timed["symbols"], timed["launches"][0]["bytes_written"]) == ({"s0": 7}, 112)
    assert timed["warm_call_seconds"] > 0
    assert "s0 is 10, above 9" in command("bench", path, "--let", "s0=10", status=2)
    assert "holds a model" in command(
        "explain", path, "--json", shutil.copy(path, tmp_path / "b"), status=2
    )

    bench = [BIN / "crossfuse", "bench", path, "-d", "cuda:0", "--json", tmp_path / "report.json"]
    subprocess.run([ROOT / "scripts/simulate", "cuda", *bench], check=True, capture_output=True)
    (counted,) = json.loads((tmp_path / "report.json").read_text())["runs"]
    assert counted["counters"]
    assert "warm_call_seconds" not in counted
