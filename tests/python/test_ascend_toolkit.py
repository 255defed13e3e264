"""The Ascend plugin in a folder that is laid out as CANN is."""

import os
import shutil
import subprocess

import pytest
from conftest import ROOT

from crossfuse._devices import PREFIX

SIMULATOR = PREFIX / "lib/crossfuse/simulators/ascend"


@pytest.mark.cpu
@pytest.mark.skipif(not SIMULATOR.exists(), reason="needs the Ascend simulator")
def test_an_upgrade_behind_the_same_aclrtc_misses_the_cache(tmp_path):
    libraries = shutil.copytree(SIMULATOR, tmp_path / "cann/x86_64-linux/lib64")
    variables = {
        "LD_LIBRARY_PATH": str(libraries),
        "CROSSFUSE_SIMULATE": "ascend",
        "CROSSFUSE_CACHE_DIR": str(tmp_path / "cache"),
        "CROSSFUSE_LOG": "cache",
    }

    def compiles():
        command = [PREFIX / "bin/crossfuse", "run", ROOT / "examples/merge_heads.xf"]
        command += ["--device", "ascend:0"]
        result = subprocess.run(
            command, env=os.environ | variables, capture_output=True, text=True, check=True
        )
        return "compiled a kernel" in result.stderr

    assert [compiles(), compiles()] == [True, False]
    for name in "tools/bisheng_compiler/lib/libasrtc.so", "share/info/asc-devkit/version.info":
        file = tmp_path / "cann" / name
        file.parent.mkdir(parents=True)
        file.write_text("9.1.0")
        assert compiles(), name
    file.write_text("9.1.1")
    assert compiles()
