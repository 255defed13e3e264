"""What a vendor and a C++ user do: build outside the tree, against an installed Crossfuse."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from conftest import ROOT
from test_docs import blocks

import crossfuse
from crossfuse._devices import PREFIX

BUILD = (PREFIX / "lib").resolve().parent

SAMPLE = "abi", "repros/founding", "ops/faults", "philox", "sum_in_a_wider_type"

pytestmark = [
    pytest.mark.cpu,
    pytest.mark.skipif(not (BUILD / "CMakeCache.txt").exists(), reason="needs a build tree"),
]


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def build(source, prefix, *options):
    folder = source / "build"
    run("cmake", "-S", source, "-B", folder, "-GNinja", f"-DCMAKE_PREFIX_PATH={prefix}", *options)
    run("cmake", "--build", folder)
    return folder


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    """An installation that has been moved."""
    folder = tmp_path_factory.mktemp("kit")
    run("cmake", "--install", BUILD, "--prefix", folder / "first")
    yield (folder / "first").rename(folder / "prefix")
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def plugin(prefix):
    """Optimized by GCC, where Clang builds the kit."""
    source = shutil.copytree(prefix / "share/crossfuse/example", prefix.parent / "example")
    options = "-DCMAKE_CXX_COMPILER=g++", "-DCMAKE_BUILD_TYPE=Release"
    return build(source, prefix, *options) / "crossfuse_example.so"


def test_no_installed_enum_is_narrower_than_int(prefix):
    """GCC and Clang disagree on who extends such an argument."""
    text = "".join(header.read_text() for header in prefix.glob("include/**/*.h"))
    bases = dict(re.findall(r"\benum (?:class |struct )?(\w+) : ([\w: ]+) [{;]", text))
    assert "enum class DType" in text
    assert not {name: base for name, base in bases.items() if not re.search("32|64|^int$", base)}


def test_a_new_project_has_its_name_and_replaces_nothing(prefix, tmp_path):
    def new(name):
        command = [prefix / "bin/crossfuse", "kit", "--new", name]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)

    assert run(prefix / "bin/crossfuse", "kit").strip() == str(prefix)
    assert new("acme").returncode == 0
    files = {x: x.read_text() for x in tmp_path.rglob("*") if x.is_file()}
    assert tmp_path / "acme/crossfuse_acme.expectations" in files
    assert 'return "acme";' in files[tmp_path / "acme/plugin.cc"]
    assert not any(re.search("crossfuse.example", text) for text in files.values())
    refusals = {"acme": "already exists", "cpu": "already has", "../up": "cannot name", "": "needs"}
    for name, reason in refusals.items():
        assert reason in new(name).stderr
    assert files == {x: x.read_text() for x in tmp_path.rglob("*") if x.is_file()}


def test_the_example_exports_one_symbol(plugin):
    assert run("nm", "-D", "--defined-only", "-j", plugin).split() == ["xf_get_plugin"]


@pytest.mark.parametrize(
    "cases",
    [
        ["--quick", *(f"--filter={name}" for name in SAMPLE)],
        pytest.param([], marks=pytest.mark.full),
    ],
    ids=["sample", "all"],
)
def test_the_example_conforms(prefix, plugin, cases):
    report = run(prefix / "bin/crossfuse", "conformance", "--plugin", plugin, *cases)
    assert "example:0" in report
    assert " 0 failed" in report
    assert "no random number generator" in report


def test_torch_compile_runs_on_the_example(plugin):
    def fn(x, weight):
        return torch.nn.functional.layer_norm(x, weight.shape, weight).softmax(0)

    (device,) = crossfuse.load_plugin(plugin)
    args = torch.randn(5, 48), torch.randn(48)
    options = {"device": device.id, "strict": True}
    with crossfuse.profile() as profile:
        result = torch.compile(fn, backend="crossfuse", options=options)(*args)
    torch.testing.assert_close(result, fn(*args))
    assert {launch.device for launch in profile.launches} == {"example:0"}


def test_a_kernel_that_the_plugin_refuses_runs_in_pytorch(plugin):
    def fn(x, count):
        count += 1
        return torch.nn.functional.dropout(x, 0.5)

    (device,) = crossfuse.load_plugin(plugin)
    x, count = torch.ones(64, requires_grad=True), torch.zeros(())
    run = torch.compile(fn, backend="crossfuse", options={"device": device.id})
    for step in (1, 2, 3):
        with crossfuse.profile() as profile:
            y = run(x, count)
            torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], y.detach())
        (fallback,) = profile.fallbacks
        assert "no random number generator" in fallback.reason
        assert (count.item(), len(profile.launches)) == (step, 1)
    strict = torch.compile(fn, backend="crossfuse", options={"device": device.id, "strict": True})
    with pytest.raises(crossfuse.errors.UnsupportedError, match="no random number generator"):
        strict(x, count)


CONSUMER = """
cmake_minimum_required(VERSION 3.25)
project(App LANGUAGES C CXX)
find_package(Crossfuse REQUIRED)
add_executable(app rms_norm.cc)
target_link_libraries(app PRIVATE Crossfuse::core)
add_executable(manual manual.cc)
target_link_libraries(manual PRIVATE Crossfuse::core)
file(WRITE "${CMAKE_BINARY_DIR}/plugins.txt" "${Crossfuse_PLUGIN_DIR}")

file(GLOB_RECURSE headers "${CMAKE_PREFIX_PATH}/include/*.h")
list(TRANSFORM headers REPLACE ".+" "#include \\"\\\\0\\"\\n")
file(WRITE "${CMAKE_BINARY_DIR}/headers.cc" ${headers})
target_sources(app PRIVATE "${CMAKE_BINARY_DIR}/headers.cc")
target_link_libraries(app PRIVATE Crossfuse::tile)
"""


MANUAL = """
#include "crossfuse/device_api/status.h"
#include "crossfuse/ops.h"
#include "crossfuse/program.h"
absl::StatusOr<float> First() {
  EXAMPLES
  return *static_cast<float*>(outputs[0].data());
}
int main() { return First().value() == 1.0f / 768 ? 0 : 1; }
"""


@pytest.mark.full
def test_cpp_programs_build_with_every_installed_header(prefix, tmp_path):
    examples = "".join(blocks("docs/guide/cpp.md", "cpp"))
    (tmp_path / "manual.cc").write_text(MANUAL.replace("EXAMPLES", examples))
    shutil.copy(ROOT / "examples/rms_norm.cc", tmp_path)
    (tmp_path / "CMakeLists.txt").write_text(CONSUMER)
    folder = build(tmp_path, prefix)
    plugins = (folder / "plugins.txt").read_text()
    assert Path(plugins).is_relative_to(prefix)
    for command in ([folder / "app", "cpu:0"], [folder / "manual"]):
        run(*command, env={**os.environ, "CROSSFUSE_PLUGIN_PATH": plugins})


@pytest.mark.full
def test_the_example_wheel_registers_through_its_entry_point(prefix, tmp_path):
    source = shutil.copytree(prefix / "share/crossfuse/example", tmp_path / "source")
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--target", tmp_path / "site"]
    run(*pip, f"-Ccmake.define.CMAKE_PREFIX_PATH={prefix}", source)
    path = os.pathsep.join([str(tmp_path / "site"), str(PREFIX.parent)])
    script = "import crossfuse; print(*(device.id for device in crossfuse.devices()))"
    assert "example:0" in run(sys.executable, "-c", script, env={**os.environ, "PYTHONPATH": path})
