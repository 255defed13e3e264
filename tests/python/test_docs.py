"""The manual's Python examples run as written, each page's in order."""

import re

import pytest
from conftest import ROOT

from crossfuse import _torch_devices


@pytest.mark.cpu
@pytest.mark.parametrize(
    "page", ["README.md", "docs/pytorch.md", "docs/numerics.md", "docs/nvfuser.md"]
)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(_torch_devices, "REGISTERED", dict(_torch_devices.REGISTERED))
    examples = re.findall(r"^```python\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)
    assert examples
    scope = {"__name__": "example"}
    for example in examples:
        exec(compile(example, page, "exec"), scope)
