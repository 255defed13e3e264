import os
import subprocess
import sys

import pytest
from conftest import ROOT

from crossfuse._devices import PREFIX


@pytest.mark.skipif(
    not (PREFIX / "lib/crossfuse/plugins/crossfuse_cuda.so").exists(),
    reason="the CUDA plugin was not built",
)
@pytest.mark.cpu
def test_fusions_offload_to_simulated_cuda():
    tests = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"]
    result = subprocess.run(
        [ROOT / "scripts/simulate", "cuda", *tests, ROOT / "tests/python/test_fusion.py"],
        env={**os.environ, "CROSSFUSE_TEST_DEVICE": "cuda:0"},
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == 0, result.stdout + result.stderr
