"""The wheel and a build from a git URL, installed away from the checkout."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
from conftest import ROOT
from test_docs import blocks, listing

MODEL = """
import torch, crossfuse
layers = torch.nn.Linear(8, 8), torch.nn.LayerNorm(8), torch.nn.Softplus()
model, x = torch.nn.Sequential(*layers), torch.randn(4, 8)
with crossfuse.profile() as profile:
    y = torch.compile(model, backend="crossfuse")(x)
    y.sum().backward()
torch.testing.assert_close(y, model(x))
assert profile.launches and not profile.fallbacks
print(crossfuse.__file__)
"""

LOAD = """
import crossfuse, numpy, sys
(y,) = crossfuse.load("model.xfm")(numpy.arange(8, dtype=numpy.float32))
assert "torch" not in sys.modules
print(*numpy.from_dlpack(y))
"""
SAVE = """
import torch, crossfuse
model = torch.nn.Sequential(torch.nn.Linear(8, 5), torch.nn.Softplus()).eval()
crossfuse.save(torch.export.export(model, (torch.arange(8.0),)), "model.xfm")
print(*model(torch.arange(8.0)).tolist())
"""
SYSTEM = r"lib(c|m|gcc_s|stdc\+\+)\."

pytestmark = [pytest.mark.cpu, pytest.mark.full]


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    command = [ROOT / "scripts/wheel", tmp_path_factory.mktemp("wheel")]
    path = Path(subprocess.check_output(command, text=True).strip())
    assert "-manylinux_2_" in path.name
    return path


@pytest.fixture(params=["wheel", "git"])
def source(request):
    if request.param == "wheel":
        return request.getfixturevalue("wheel")
    if not (ROOT / ".git").exists():
        pytest.skip("needs a repository")
    return f"git+{ROOT.as_uri()}"  # The last commit, with the build's tools from the package index.


class Installation:
    """A fresh virtual environment that has only Crossfuse."""

    def __init__(self, source, folder):
        dropped = ("CROSSFUSE_", "PYTHONPATH", "LD_LIBRARY_PATH", "CC", "CXX", "CMAKE_")
        self.environment = {k: x for k, x in os.environ.items() if not k.startswith(dropped)}
        self.environment["CROSSFUSE_CACHE_DIR"] = str(folder / "cache")
        self.folder, self.home = folder, folder / "environment"
        venv.create(self.home, symlinks=True)
        python = self.home / "bin/python"
        self.run(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", source)
        (self.package,) = self.home.glob("lib/python*/site-packages/crossfuse")

    def run(self, *command):
        options = {"cwd": self.folder, "env": self.environment, "capture_output": True}
        result = subprocess.run(command, text=True, check=False, **options)
        assert result.returncode == 0, result.stdout[-4000:] + result.stderr[-4000:]
        return result.stdout

    def keep_only(self, *programs):
        for name in programs:
            (self.home / "bin" / name).symlink_to(shutil.which(name))
        self.environment["PATH"] = str(self.home / "bin")

    def add_torch(self):
        (self.package.parent / "torch.pth").write_text(sysconfig.get_path("purelib"))


def test_it_needs_nothing_of_the_checkout_or_the_build_machine(source, tmp_path):
    installation = Installation(source, tmp_path)
    run, package = installation.run, installation.package
    # The small run time is copied from the package, so it must need nothing else of that.
    runtime = shutil.copytree(package / "lib/crossfuse/runtime", tmp_path / "runtime")
    for folder in (package, runtime):
        for binary in [*folder.glob("bin/*"), *folder.rglob("*.so")]:
            for name, path in re.findall(r"(\S+) => (\S+)", run("ldd", binary)):
                assert Path(path).resolve().is_relative_to(folder) or re.match(SYSTEM, name)
            assert not re.search(rb"/site-packages/nvidia/cu13\0", binary.read_bytes())
    libraries = f"-L{runtime}", f"-Wl,-rpath,{runtime}", "-lcrossfuse_c"
    run("cc", ROOT / "examples/run_model.c", f"-I{runtime}/include", *libraries, "-o", "run_model")

    # From here on there is no compiler to find, and at first no PyTorch.
    installation.keep_only()
    assert "cpu:0" in run("python", "-c", "import crossfuse; print(*crossfuse.devices())")
    assert " 0 failed" in run("crossfuse", "conformance", "--device", "cpu:0", "--quick")
    installation.add_torch()
    assert run("python", "-c", MODEL).startswith(str(package))
    shown = blocks("README.md", "output")[0]
    assert listing(shown, run("python", "-c", blocks("README.md", "python")[0])) == shown

    want = [*map(float, run("python", "-c", SAVE).split())]
    for command in [("python", "-c", LOAD), ("./run_model", "model.xfm", *"01234567")]:
        assert [*map(float, run(*command).split())] == pytest.approx(want, rel=1e-5, abs=1e-6)


def test_the_guide_leads_a_vendor_to_a_report_and_a_model(wheel, tmp_path):
    installation, guide = Installation(wheel, tmp_path), "docs/guide/plugins.md"
    installation.keep_only("sh", "cmake", "make", "gcc", "g++", "as", "ld")
    installation.environment |= {"CC": "gcc", "CXX": "g++"}
    printed = installation.run("sh", "-ec", "".join(blocks(guide, "sh")))
    assert "acme:0" in printed
    assert set(re.findall(r"(\d+) failed", printed)) == {"0"}
    project = installation.folder = tmp_path / "acme"
    assert "acme:0" in (project / "report.html").read_text()

    headers = "".join(x.read_text() for x in project.rglob("*.o.d"))
    assert {*re.findall(r"(\S+)/absl/", headers)} == {
        f"{installation.package}/lib/crossfuse/abseil"
    }
    installation.run("cmake", "--install", "build", "--prefix", tmp_path / "shipped")
    (shipped,) = tmp_path.glob("shipped/**/crossfuse_acme.so")
    found = re.findall(r"libabsl\S+ => (\S+)", subprocess.check_output(["ldd", shipped], text=True))
    assert {os.path.dirname(path) for path in found} == {str(shipped.with_suffix(".libraries"))}

    installation.add_torch()
    assert installation.run("python", "-c", blocks(guide, "python")[0]).split() == ["True", "True"]
