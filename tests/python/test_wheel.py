"""The wheel, installed away from the checkout. ccache has its objects from build/dev."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import venv

import pytest
from conftest import ROOT
from test_docs import blocks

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


pytestmark = [pytest.mark.cpu, pytest.mark.full]


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    command = [sys.executable, "-m", "pip", "wheel", "--no-build-isolation", "--no-deps", ROOT]
    subprocess.run(command, cwd=folder, check=True)
    (path,) = folder.glob("*.whl")
    return path


class Installation:
    """A fresh virtual environment that has only the wheel."""

    def __init__(self, wheel, folder):
        dropped = ("CROSSFUSE_", "PYTHONPATH", "LD_LIBRARY_PATH", "CC", "CXX", "CMAKE_")
        self.environment = {k: x for k, x in os.environ.items() if not k.startswith(dropped)}
        self.environment["CROSSFUSE_CACHE_DIR"] = str(folder / "cache")
        self.folder, self.home = folder, folder / "environment"
        venv.create(self.home, symlinks=True)
        python = self.home / "bin/python"
        self.run(sys.executable, "-m", "pip", "--python", python, "install", "--no-index", wheel)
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


def test_the_wheel_needs_nothing_of_the_checkout_or_the_build_machine(wheel, tmp_path):
    installation = Installation(wheel, tmp_path)
    run, package = installation.run, installation.package
    for binary in [package / "bin/crossfuse", *package.rglob("*.so")]:
        for name, path in re.findall(r"(\S+) => (\S+)", run("ldd", binary)):
            assert path.startswith(str(package)) or re.match(r"lib(c|m|gcc_s|stdc\+\+)\.", name)

    assert (package / "lib/crossfuse/runtime/crossfuse/plugins/crossfuse_cpu.so").exists()

    # From here on there is no compiler to find, and at first no PyTorch.
    installation.keep_only()
    assert "cpu:0" in run("python", "-c", "import crossfuse; print(*crossfuse.devices())")
    assert " 0 failed" in run("crossfuse", "conformance", "--device", "cpu:0", "--quick")
    installation.add_torch()
    assert run("python", "-c", MODEL).startswith(str(package))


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
