"""The manual agrees with the product: its examples run, and what it names and quotes exists.

A `python` block is run after the page's earlier ones, and an `output` block after it holds what it
prints. In a `console` block, each line that starts with "$ " is run, and the lines below it are
what it prints. In both, a line that ends in "..." may go on in any way. `pytest --update-docs`
rewrites the lines that do not match.
"""

import contextlib
import io
import os
import re
import subprocess
from urllib.parse import urlsplit

import pytest
from conftest import ROOT

from crossfuse import _torch_devices
from crossfuse._devices import PREFIX

pytestmark = pytest.mark.cpu

BLOCK = re.compile(r"^```(\S*)\n(.*?)^```", re.M | re.S)
COMMAND = re.compile(r"^(\$ .*\n)((?:(?!\$ ).*\n)*)", re.M)
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]


def blocks(page, language):
    return [text for name, text in BLOCK.findall((ROOT / page).read_text()) if name == language]


def prose(page):
    return BLOCK.sub("", page.read_text())


def listing(shown, printed):
    """What was printed, with each line cut short where the page cuts it."""
    starts = [line.removesuffix("...") for line in shown.splitlines() if line.endswith("...")]
    return "".join(
        next((f"{start}..." for start in starts if line.startswith(start)), line) + "\n"
        for line in printed.rstrip("\n").splitlines()
    )


def run_command(match):
    folders = PREFIX / "bin", os.environ["PATH"]
    result = subprocess.run(
        ["bash", "-o", "pipefail", "-c", match[1].removeprefix("$ ")],
        env={**os.environ, "PATH": os.pathsep.join(map(str, folders))},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert result.returncode == 0, match[1] + result.stdout
    return match[1] + listing(match[2], result.stdout)


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        "docs/guide/tutorial.md",
        "docs/guide/pytorch.md",
        "docs/guide/inspecting.md",
        "docs/guide/numerics.md",
        "docs/guide/saved-models.md",
        "docs/reference/nvfuser.md",
        "docs/internals/softmax.md",
    ],
)
def test_examples_run_and_print_what_is_shown(page, tmp_path, monkeypatch, request):
    for folder in ("build", "examples", "scripts", "simulators"):
        (tmp_path / folder).symlink_to(ROOT / folder)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(_torch_devices, "REGISTERED", dict(_torch_devices.REGISTERED))
    scope, printed = {"__name__": "example"}, []

    def run(block):
        language, text = block.groups()
        if language == "python":
            with contextlib.redirect_stdout(io.StringIO()) as output:
                exec(compile(text, page, "exec"), scope)
            printed.append(output.getvalue())
        elif language == "output":
            text = listing(text, printed[-1])
        elif language == "console":
            text = COMMAND.sub(run_command, text)
        return f"```{language}\n{text}```"

    assert blocks(page, "python") or blocks(page, "console")
    true_text = BLOCK.sub(run, (ROOT / page).read_text())
    if request.config.getoption("--update-docs"):
        (ROOT / page).write_text(true_text)
    assert (ROOT / page).read_text() == true_text, "if the change is meant, use --update-docs"


@pytest.mark.parametrize(("page", "cases"), [("text-format", 1), ("conformance", 4)])
def test_graphs_pass(page, cases, tmp_path):
    (text,) = [x for x in blocks(f"docs/reference/{page}.md", "") if x.startswith("crossfuse 1\n")]
    (tmp_path / "mine.xf").write_text(text)
    command = [PREFIX / "bin/crossfuse", "conformance", tmp_path / "mine.xf"]
    assert f"{cases} passed, 0 failed" in subprocess.check_output(command, text=True)


def test_the_guides_matrix_unit_is_the_one_that_the_simulator_runs():
    assert (ROOT / "tests/plugins/guide_unit.inc").read_text() in blocks(
        "docs/guide/plugins.md", "c++"
    )


def links(page):
    """The file and the anchor of each link that stays in the repository."""
    targets = re.findall(r"\]\(([^)]*)\)", re.sub(r"`[^`]*`", "", prose(page)))
    for url in map(urlsplit, targets):
        if not url.scheme:
            yield (page.parent / url.path).resolve() if url.path else page, url.fragment


def test_links_lead_to_a_file_and_a_heading():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", prose(page), re.M)
        return {re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings}

    broken = [
        f"{page}: {target}#{anchor}"
        for page in PAGES
        for target, anchor in links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert not broken


def test_the_index_lists_every_page():
    listed = {target for target, _ in links(ROOT / "docs/README.md")}
    assert set(ROOT.glob("docs/*/**/*.md")) <= listed


def test_paths_from_the_root_exist():
    folders = "backends|benchmarks|cli|cmake|codegen|core|examples|plugins|python|scripts|tests"
    missing = [
        f"{page}: {path}"
        for page in PAGES
        for path in re.findall(rf"`((?:{folders})/[\w./-]*)[` ]", prose(page))
        if not (ROOT / path).exists() and not (ROOT / "codegen/include/crossfuse" / path).exists()
    ]
    assert not missing


@pytest.fixture(scope="module")
def sources():
    folders = "backends cli codegen conformance core plugins python scripts simulators".split()
    files = [x for folder in folders for x in (ROOT / folder).rglob("*") if x.is_file()]
    return "".join(x.read_text(errors="ignore") for x in files if x.suffix != ".pyc")


def test_troubleshooting_quotes_real_messages(sources):
    page = prose(ROOT / "docs/guide/troubleshooting.md")
    quoted = re.findall(r"`([^`]+)`", "".join(re.findall(r"^\| (`.*?) \|", page, re.M)))
    pieces = [piece.strip() for message in quoted for piece in message.split("...")]
    assert pieces
    assert not [piece for piece in pieces if piece not in sources]


def test_every_environment_variable_is_documented(sources):
    read = set(re.findall(r'"(CROSSFUSE_[A-Z_]*[A-Z])"', sources))
    pages = "docs/reference/environment.md", "docs/internals/simulators.md"
    listed = set(re.findall(r"\bCROSSFUSE_\w+", "".join(prose(ROOT / page) for page in pages)))
    assert "CROSSFUSE_LOG" in read
    assert read <= listed
    assert not [name for name in listed if name not in sources]


def test_the_performance_page_shows_the_stored_results(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    import report

    assert report.HEADLINE.search((ROOT / "README.md").read_text())
    for path, text in report.pages().items():
        assert path.read_text() == text, "run benchmarks/report.py"
    assert report.fingerprint() in report.CHART.read_text(), "run benchmarks/report.py"
