"""`compare` finds wrong results, names their op, and raises no false alarm."""

import copy
import subprocess

import pytest
import torch
import torch.nn.functional as F
from harness import leaf
from torch import nn

import crossfuse
from crossfuse._devices import PREFIX
from crossfuse.pytorch.inspection.stretches import narrow
from crossfuse.pytorch.translate.context import TRANSLATIONS, Translation

pytestmark = pytest.mark.cpu
PLUGIN = (PREFIX / "lib").resolve().parent / "tests/conformance/libfaulty_plugin.so"


class Layer(nn.Module):
    def __init__(self, activation=F.gelu, dropout=0.0):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(16), nn.Linear(16, 32), nn.Linear(32, 16)
        self.activation, self.dropout = activation, dropout

    def forward(self, x):
        hidden = self.activation(self.up(self.norm(x)))
        return x + F.dropout(self.down(hidden), self.dropout)


def mistranslate(monkeypatch, op, as_op):
    translation = Translation(lambda cx, x: cx.g.apply(as_op, x.value), view=False)
    monkeypatch.setitem(TRANSLATIONS, op, translation)


@pytest.mark.parametrize("layers", [3, pytest.param(12, marks=pytest.mark.full)])
def test_a_wrong_kernel_is_named_and_its_case_fails(layers, tmp_path, monkeypatch):
    if not PLUGIN.exists():
        pytest.skip("the C++ tests were not built")
    monkeypatch.setenv("FAULT", "sine_is_off_after_a_product")
    monkeypatch.setenv("CROSSFUSE_CACHE_DIR", "")  # Its key knows nothing of the fault.
    first = layers // 2
    activations = [torch.sin if i in (first, layers - 1) else F.gelu for i in range(layers)]
    model = nn.Sequential(*map(Layer, activations))
    options = {"device": crossfuse.load_plugin(PLUGIN)[0], "products": "generated"}
    with torch.no_grad():
        report = crossfuse.compare(model, torch.randn(8, 16), options=options, case_folder=tmp_path)
    found = report.divergence
    assert not report.agrees
    assert (found.ops, found.place.module, found.is_wrong_kernel) == (
        ["linear", "sin"],
        str(first),
        True,
    )
    assert found.place.code == "hidden = self.activation(self.up(self.norm(x)))"
    assert found.case.parent == tmp_path
    assert found.case.stat().st_size < 8000
    assert f"crossfuse run {found.case} --device faulty:0" in str(report)

    replay = [PREFIX / "bin/crossfuse", "run", found.case]
    assert subprocess.run(replay, capture_output=True).returncode == 0
    faulty = subprocess.run([*replay, "--plugin", PLUGIN], capture_output=True, text=True)
    assert (faulty.returncode, "DISAGREES" in faulty.stdout) == (1, True)


def test_a_wrong_translation_in_the_backward_is_named(tmp_path, monkeypatch):
    mistranslate(monkeypatch, torch.ops.aten.cos.default, "tanh")
    report = crossfuse.compare(lambda x: (x * 2).sin().exp(), leaf(5), case_folder=tmp_path)
    found = report.divergence
    assert [(x.name, x.agrees) for x in report.results] == [
        ("result 0", True),
        ("the gradient of x", False),
    ]
    assert (found.ops, found.is_wrong_kernel) == (["sin"], False)
    assert "tanh" in found.case.read_text()
    replay = subprocess.run([PREFIX / "bin/crossfuse", "run", found.case], capture_output=True)
    assert replay.returncode == 0


def test_an_op_is_found_inside_blocks_and_after_writes_breaks_and_dropout(tmp_path, monkeypatch):
    def fn(x, *, total):
        x = F.dropout(x.exp(), 0.01)
        torch._dynamo.graph_break()
        with torch.autocast("cpu"), torch.no_grad():
            total += F.dropout(x @ x, 0.01).relu_().cos().sum()
        return total

    mistranslate(monkeypatch, torch.ops.aten.cos.default, "sin")
    report = crossfuse.compare(fn, leaf(4, 4), total=torch.zeros(()), case_folder=tmp_path)
    assert (report.graphs, report.random_ops, report.divergence.op) == (2, ["dropout"] * 2, "cos")


@pytest.mark.parametrize(
    "dtype",
    [
        torch.float32,
        *(pytest.param(x, marks=pytest.mark.full) for x in (torch.bfloat16, torch.float64)),
    ],
)
def test_a_right_model_agrees_and_is_called_once_as_in_eager(dtype):
    model = nn.Sequential(Layer(), nn.BatchNorm1d(16)).to(dtype)
    twin, x = copy.deepcopy(model), torch.randn(8, 16, dtype=dtype)
    report = crossfuse.compare(lambda x: model(x).float().sum(), x)
    assert report.agrees, report
    names = {x.name for x in report.results}
    assert {"the gradient of model.0.up.weight", "the update of model.1.running_var"} <= names
    assert all(x.eager_error is not None for x in report.results)
    twin(x)
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=0)
    assert all(x.grad is None for x in model.parameters())


def test_the_judge_sees_eagers_own_error_through_casts():
    report = crossfuse.compare(lambda x: (x.half() + 1000).float() - 1000, torch.rand(99))
    assert report.agrees
    assert report.results[0].eager_error > 0.1


def test_a_graph_with_no_float64_run_is_held_to_eager():
    report = crossfuse.compare(lambda x: (x.view(torch.int32) + 1, x / 0), torch.arange(3.0))
    assert [(x.agrees, x.eager_error) for x in report.results] == [(True, None)] * 2


def test_the_generator_advances_as_in_eager_and_nothing_compared_is_no_agreement():
    report = crossfuse.compare(lambda: torch.rand(3))
    after = torch.rand(3)
    torch.manual_seed(0)
    torch.rand(3)
    assert torch.equal(after, torch.rand(3))
    assert (report.agrees, str(report).startswith("nothing was compared")) == (False, True)


@pytest.mark.parametrize("length", [1, 2, 5])
def test_narrowing_ends_at_the_first_fault(length):
    for first in range(30):
        faults = range(first, first + length), range(50, 50 + length)
        found = narrow(range(61), lambda x, faults=faults: any({*f} <= {*x} for f in faults))
        assert found == faults[0]
