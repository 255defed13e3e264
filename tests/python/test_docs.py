"""The manual's examples run as written, each page's in order, and its links lead somewhere."""

import re
import subprocess

import pytest
from conftest import ROOT

from crossfuse import _torch_devices
from crossfuse._devices import PREFIX

pytestmark = pytest.mark.cpu


def blocks(page, language):
    found = re.findall(r"^```(\w*)\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)
    return [text for name, text in found if name == language]


@pytest.mark.parametrize(
    "page",
    ["README.md", "docs/guide/pytorch.md", "docs/guide/numerics.md", "docs/reference/nvfuser.md"],
)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(_torch_devices, "REGISTERED", dict(_torch_devices.REGISTERED))
    examples = blocks(page, "python")
    assert examples
    scope = {"__name__": "example"}
    for example in examples:
        exec(compile(example, page, "exec"), scope)


@pytest.mark.parametrize(("page", "cases"), [("text-format", 1), ("conformance", 4)])
def test_graphs_pass(page, cases, tmp_path):
    (text,) = [x for x in blocks(f"docs/reference/{page}.md", "") if x.startswith("crossfuse 1\n")]
    (tmp_path / "mine.xf").write_text(text)
    command = [PREFIX / "bin/crossfuse", "conformance", tmp_path / "mine.xf"]
    assert f"{cases} passed, 0 failed" in subprocess.check_output(command, text=True)


def test_links_lead_to_a_file_and_a_heading():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
        return {re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings}

    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]:
        for path, anchor in re.findall(r"\]\(([^)#:]*)#?([\w-]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            assert not anchor or anchor in anchors(target), (page.name, path, anchor)
