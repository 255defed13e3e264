"""The wheel, installed away from the checkout. ccache has its objects from build/dev."""

import os
import re
import subprocess
import sys
import sysconfig
import venv

import pytest
from conftest import ROOT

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


@pytest.mark.cpu
@pytest.mark.full
def test_the_wheel_needs_nothing_of_the_checkout_or_the_build_machine(tmp_path):
    dropped = ("CROSSFUSE_", "PYTHONPATH", "LD_LIBRARY_PATH")
    environment = {name: x for name, x in os.environ.items() if not name.startswith(dropped)}

    def run(*command):
        result = subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=False
        )
        assert result.returncode == 0, result.stdout[-4000:] + result.stderr[-4000:]
        return result.stdout

    pip, home = [sys.executable, "-m", "pip"], tmp_path / "environment"
    run(*pip, "wheel", "--no-build-isolation", "--no-deps", ROOT)
    venv.create(home, symlinks=True)
    run(*pip, "--python", home / "bin/python", "install", "--no-index", *tmp_path.glob("*.whl"))
    (package,) = home.glob("lib/python*/site-packages/crossfuse")

    for binary in [package / "bin/crossfuse", *package.rglob("*.so")]:
        for name, path in re.findall(r"(\S+) => (\S+)", run("ldd", binary)):
            assert path.startswith(str(package)) or re.match(r"lib(c|m|gcc_s|stdc\+\+)\.", name)

    # From here on there is no compiler to find, and at first no PyTorch.
    environment |= {"PATH": str(home / "bin"), "CROSSFUSE_CACHE_DIR": str(tmp_path / "cache")}
    assert "cpu:0" in run("python", "-c", "import crossfuse; print(*crossfuse.devices())")
    assert " 0 failed" in run("crossfuse", "conformance", "--device", "cpu:0", "--quick")
    (package.parent / "torch.pth").write_text(sysconfig.get_path("purelib"))
    assert run("python", "-c", MODEL).startswith(str(package))
