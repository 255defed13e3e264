"""The package's public names, options and errors."""

import concurrent.futures
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from harness import TENSORS, check, compiled, leaf

import crossfuse
from crossfuse import _native, _torch_devices, errors
from crossfuse._devices import PREFIX


def python(code, **environment):
    command = [sys.executable, "-c", code]
    result = subprocess.run(
        command, env={**os.environ, **environment}, capture_output=True, text=True, check=False
    )
    assert result.returncode == 0, result.stderr
    return result


def test_the_public_names_are_the_documented_ones():
    from crossfuse import nvfuser

    names = (
        "Comparison Copy Device Error Explanation Fallback Launch Model ModelState Product Profile"
    )
    names += " compare devices explain load load_plugin profile save"
    assert set(crossfuse.__all__) == {*names.split(), "register_torch_device", "__version__"}
    assert {"DataType", "FusionDefinition"} <= set(nvfuser.__all__)
    assert [x for x in dir(crossfuse.Device) if x[0] != "_"] == "id name simulated target".split()


def test_devices_need_no_pytorch():
    code = "import sys, crossfuse; print(*crossfuse.devices(), 'torch' in sys.modules)"
    words = python(code).stdout.split()
    assert "cpu:0" in words
    assert words[-1] == "False"


def test_ops_that_pytorch_defines_late_are_translated():
    code = "from crossfuse.pytorch.translate.ops import TRANSLATIONS; print(*TRANSLATIONS)"
    assert "prims.fma.default" in python(code).stdout.split()


@pytest.mark.cpu
def test_the_console_script_runs_the_command():
    command = [Path(sys.executable).with_name("crossfuse"), "devices"]
    assert "cpu:0" in subprocess.run(command, capture_output=True, text=True, check=True).stdout


def test_load_plugin(tmp_path):
    devices = crossfuse.load_plugin(PREFIX / "lib/crossfuse/plugins/crossfuse_cpu.so")
    assert [device.id for device in devices] == ["cpu:0"]
    (tmp_path / "text.so").write_text("no library")
    with pytest.raises(crossfuse.Error, match=r"text\.so"):
        crossfuse.load_plugin(tmp_path / "text.so")


def test_packages_declare_plugins(tmp_path):
    info = tmp_path / "vendor-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: vendor\nVersion: 1\n")
    (info / "entry_points.txt").write_text(
        "[crossfuse.plugins]\na = vendor:PATH\nb = absent:PATH\n"
    )
    (tmp_path / "vendor.py").write_text(f"PATH = {str(tmp_path / 'crossfuse_vendor.so')!r}")
    (tmp_path / "crossfuse_vendor.so").write_text("no library")
    result = python(
        f"import sys; sys.path.append({str(tmp_path)!r}); import crossfuse._devices as d\n"
        "try: d.find_device('vendor')\nexcept RuntimeError as error: print(error)"
    )
    assert str(tmp_path / "crossfuse_vendor.so") in result.stdout
    assert "skipping the plugin b" in result.stderr

    result = python(
        f"import sys; sys.path.append({str(tmp_path)!r}); import crossfuse\n"
        "for device in 'cpu', 'vendor':\n"
        "    try: crossfuse.load('absent.xfm', device)\n"
        "    except Exception as error: print('vendor' in sys.modules, error)"
    )
    own, vendors = result.stdout.splitlines()
    assert own.startswith("False") and "absent.xfm" in own
    assert vendors.startswith("True") and "crossfuse_vendor.so" in vendors


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stric": True}, "unknown option 'stric'.*device, strict, numerics"),
        ({"numerics": "loose"}, '"eager" or "fast"'),
        ({"strict": "no"}, "True or False"),
        ({"check": True, "numerics": "fast"}, "no error bounds"),
        ({"device": "abacus:0"}, "abacus"),
        ({"device": "cpu:7"}, "cpu:7"),
        ({"check": True, "cuda_graphs": True}, "cannot see a replay"),
    ],
)
def test_a_bad_option_is_named(options, message):
    with pytest.raises(Exception, match=message):
        torch.compile(torch.sin, backend="crossfuse", options=options)(torch.ones(2))


def test_modes_and_fast_numerics_are_accepted():
    x = torch.randn(5)
    fn = torch.compile(torch.cos, backend="crossfuse", mode="max-autotune")
    torch.testing.assert_close(fn(x), x.cos())
    check(lambda x: x * x + 1, (x,), numerics="fast")


def test_check_passes_a_correct_device():
    def fn(x, w, total):
        total += x.detach().sum(0)
        return (x.softmax(1) @ w).tanh()

    check(fn, (leaf(6, 20), leaf(20, 3), torch.zeros(20)), check=True)


@pytest.mark.cpu
def test_check_saves_a_mismatch_as_a_case_that_repeats_it(tmp_path, monkeypatch):
    plugin = (PREFIX / "lib").resolve().parent / "tests/conformance/libfaulty_plugin.so"
    if not plugin.exists():
        pytest.skip("the C++ tests were not built")
    monkeypatch.setenv("FAULT", "rough_exp")
    fn = compiled(torch.exp, device=crossfuse.load_plugin(plugin)[0], check=tmp_path)
    with pytest.raises(errors.MismatchError, match="faulty:0 differs") as raised:
        fn(torch.randn(50))
    assert raised.value.case.parent == tmp_path

    repeat = [PREFIX / "bin/crossfuse", "run", raised.value.case]
    assert subprocess.run(repeat, capture_output=True, check=False).returncode == 0
    faulty = subprocess.run([*repeat, "--plugin", plugin], capture_output=True, text=True)
    assert faulty.returncode == 1, faulty.stdout + faulty.stderr


def test_profiles_nest_and_end():
    fn, x = compiled(torch.sin), torch.ones(3)
    with crossfuse.profile() as outer:
        fn(x)
        with crossfuse.profile() as inner:
            fn(x)
    fn(x)
    assert (len(outer.launches), len(inner.launches)) == (2, 1)


def test_explain():
    report = str(crossfuse.explain(lambda x: x.exp().igamma(x), torch.ones(4)))
    assert f"on {TENSORS}:0: reads 16 bytes" in report
    assert "aten.igamma.default: it has no translation" in report


def test_threads_share_a_compiled_function():
    fn = compiled(lambda x: (x * 2).softmax(-1), dynamic=True)
    inputs = [torch.randn(300, 100 + 37 * i) for i in range(16)]
    fn(inputs[0])
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        torch.testing.assert_close(
            list(pool.map(fn, inputs)), [(x * 2).softmax(-1) for x in inputs]
        )


def test_tensors_can_be_read_without_dlpack(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "__dlpack_c_exchange_api__", None)
    check(lambda x: (x.t() * 2) @ x, (torch.randn(9, 8)[1:, ::2],))


@pytest.mark.cpu
def test_a_registered_device_supplies_memory_streams_and_rounding(monkeypatch):
    monkeypatch.setitem(_torch_devices.REGISTERED, "cpu", None)
    requests = []

    def allocate(sizes, strides, dtype, device):
        requests.append(sizes)
        return torch.empty_strided(sizes, strides, dtype=dtype, device=device)

    def current_stream(index):
        requests.append(index)
        return 0

    crossfuse.register_torch_device(
        "cpu", "cpu", allocate=allocate, current_stream=current_stream, rounding="cuda"
    )
    x = torch.randn(500).bfloat16()
    total, quotient = compiled(lambda x: (x + 0.3, x.float() / 0.3))(x)
    assert requests == [0, (500,), (500,)]
    assert torch.equal(total, (x.float() + 0.3).bfloat16())
    assert torch.equal(quotient, x.float() * (1 / 0.3))


@pytest.mark.cpu
def test_a_stream_that_cannot_be_lent_is_waited_for_before_kernels(monkeypatch):
    monkeypatch.setitem(_torch_devices.REGISTERED, "cpu", None)
    waits = []
    crossfuse.register_torch_device("cpu", "cpu", current_stream=waits.append, rounding="cpu")
    x = torch.ones(4, 4)
    result = compiled(lambda x: ((x + 1) @ x).relu() @ x - 1, products="library")(x)
    assert waits == [0, 0, 0]  # At the start, and after each matmul.
    assert torch.equal(result, torch.full((4, 4), 31.0))


def test_a_mistake_in_a_graph_raises_and_leaves_it_usable():
    g = _native.Graph()
    a, b = g.input(_native.DType.f32, [2], "a"), g.input(_native.DType.f32, [3], "b")
    with pytest.raises(errors.InvalidArgumentError, match=r"f32\[3\]"):
        g.apply("add", a, b)
    g.output(g.apply("mul", a, 2))
    assert "mul" in str(g)
