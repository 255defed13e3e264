"""Seeing what ran: PyTorch's profiler, `explain`, the logged graph and the progress line."""

import copy
import html.parser
import json
import logging
import os
import pty
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from harness import compiled, leaf
from torch import nn
from torch._dynamo.utils import counters

import crossfuse
from crossfuse._devices import PREFIX
from crossfuse.errors import OutOfRangeError

pytestmark = pytest.mark.cpu


class Block(nn.Module):
    def __init__(self, breaks=False):
        super().__init__()
        self.norm, self.up, self.breaks = nn.LayerNorm(16), nn.Linear(16, 16), breaks

    def forward(self, x):
        y = F.gelu(self.up(self.norm(x)))
        if self.breaks and y.sum() > 1e9:
            return y
        return x + y


class Stack(nn.Module):
    def __init__(self, breaks=False):
        super().__init__()
        self.layers = nn.ModuleList(Block(breaks) for _ in range(3))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x


def ranges(profiler):
    return [x.name for x in profiler.events() if x.name.startswith("crossfuse::")]


def test_the_profiler_and_its_trace_name_each_kernel_after_its_ops(tmp_path):
    fn, x = compiled(lambda x: (x.t().sin() + 1).softmax(-1)), leaf(8, 8)
    fn(x).sum().backward()
    with torch.profiler.profile() as profiler, crossfuse.profile() as ours:
        fn(x).sum().backward()
    forward, *backward = names = ranges(profiler)
    assert (forward, len(names)) == ("crossfuse::fused_sin_add_softmax", len(ours.launches))
    assert any("softmax_backward" in name for name in backward)
    profiler.export_chrome_trace(str(tmp_path / "trace.json"))
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert [x["dur"] > 0 for x in events if x["name"] == forward] == [True]


def test_the_profiler_sees_long_launches_that_share_a_team_of_threads():
    fn = compiled(lambda x: x.exp().cumsum(0).tanh().cumsum(1))
    fn(x := torch.randn(300, 400))
    with torch.profiler.profile() as profiler, crossfuse.profile() as ours:
        fn(x)
    assert len(ranges(profiler)) == len(ours.launches) > 1


def test_names_and_places_survive_the_cache_of_traced_graphs(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("TORCHINDUCTOR_AUTOGRAD_CACHE", raising=False)
    model, x = Block(), torch.randn(4, 16)

    def step(x):
        model(x).sum().backward()

    def kernels():
        model.zero_grad()
        report = crossfuse.explain(step, x)
        assert [x.source.partition(":")[0] for x in report.graph_breaks] == ["test_explain.py"]
        return {(k.name, k.backward, k.place) for k in report.kernels}

    with torch._functorch.config.patch(enable_autograd_cache=True):
        counters.clear()
        cold, warm = kernels(), kernels()
    assert counters["aot_autograd"]["autograd_cache_hit"] == 1
    assert cold == warm
    assert {backward for _, backward, place in warm if place.module == "model.up"} == {False, True}


@pytest.mark.parametrize("breaks", [False, True])
def test_kernels_have_places_and_times_and_are_ranked(breaks):
    with torch.no_grad():
        report = crossfuse.explain(Stack(breaks), torch.randn(64, 16))
    assert len(report.kernels) == len(report.launches)
    products = [k for k in report.kernels if "addmm" in k.name]
    assert sorted(k.place.module for k in products) == [f"layers.{i}.up" for i in range(3)]
    line = Block.forward.__code__.co_firstlineno + 1
    assert {k.place.source for k in products} == {f"test_explain.py:{line}"}
    assert {k.place.code for k in products} == {"y = F.gelu(self.up(self.norm(x)))"}
    assert all(k.seconds > 0 and k.roofline_share > 0 for k in report.kernels)
    lost = [k.lost_seconds for k in report.kernels]
    assert lost == sorted(lost, reverse=True)
    assert [x.source for x in report.graph_breaks][:1] == [f"test_explain.py:{line + 1}"] * breaks


@pytest.mark.parametrize("in_place", [False, True])
def test_a_model_that_is_compiled_already_is_explained_and_stays_compiled(in_place):
    model, x = Block().requires_grad_(False), torch.randn(4, 16)
    if in_place:
        model.compile(backend="crossfuse")
    else:
        model = torch.compile(model, backend="crossfuse")
    model(x)
    report = crossfuse.explain(model, x)
    assert ("up" in {k.place.module for k in report.kernels}, report.uncompiled) == (True, [])
    assert crossfuse.compare(model, x).agrees
    with torch.compiler.set_stance("fail_on_recompile"), crossfuse.profile() as profile:
        model(x)
    assert len(profile.launches) == len(report.launches)


def test_timing_changes_no_result_and_calls_the_function_once():
    def train(model, optimizer, x, calls):
        calls.append(1)
        model(x).square().mean().backward()
        optimizer.step()

    model, x, calls = nn.Sequential(Block(), nn.BatchNorm1d(16)), torch.randn(8, 16), []
    twin = copy.deepcopy(model)
    train(twin, torch.optim.SGD(twin.parameters(), 0.1, 0.9), x, [])
    crossfuse.explain(train, model, torch.optim.SGD(model.parameters(), 0.1, 0.9), x, calls=calls)
    assert calls == [1]
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


def test_a_kernel_that_cannot_be_repeated_still_runs_and_a_bad_index_still_raises():
    def advance(table, at):
        at.copy_(table[at])

    table, at = torch.tensor([1, 2, 99]), torch.tensor([0])
    crossfuse.explain(advance, table, at)
    assert at.item() == 1
    with pytest.raises(OutOfRangeError):
        crossfuse.explain(advance, table, torch.tensor([3]))
    assert crossfuse.explain(torch.sin, torch.ones(2)).kernels


def test_code_that_is_not_compiled_is_listed_each_time():
    @torch.compiler.disable
    def apart(x):
        return x.view(-1).cos().cos()

    lstm = nn.LSTM(4, 4)

    def fn(x):
        return apart(lstm(x.sin())[0]) + 1

    for _ in range(2):
        report = crossfuse.explain(fn, torch.randn(3, 4))
        assert {x.place.module_type for x in report.uncompiled} == {"LSTM", ""}
        assert (report.uncompiled[-1].place.code, report.uncompiled[-1].ops) == (
            "return x.view(-1).cos().cos()",
            {"cos": 2},
        )
        assert any("LSTM" in x.reason for x in report.graph_breaks)
        assert "not compiled" in str(report)


def test_ops_that_a_graph_leaves_to_pytorch_are_timed_and_are_not_uncompiled():
    report = crossfuse.explain(lambda x: torch.linalg.matrix_exp(x + 1), torch.ones(2, 2))
    assert [(x.fallback, x.seconds > 0) for x in report.calls] == [("it has no translation", True)]
    assert not report.uncompiled


def test_explain_leaves_no_trace_on_later_compiling():
    def fn(x):
        return x.sin() + 1

    with torch._dynamo.config.patch(recompile_limit=2, accumulated_recompile_limit=3):
        assert all(crossfuse.explain(fn, torch.ones(2 + n)).launches for n in range(5))
        graphs = []
        torch.compile(fn, backend=lambda module, _: graphs.append(module) or module)(torch.ones(9))
    assert [len(x.graph.find_nodes(op="placeholder")) for x in graphs] == [1]  # No dynamic size.


@pytest.mark.parametrize("way", ["called", "found"])
def test_a_modules_name_stays_text_in_the_page(way):
    name = "<img src=x onerror='alert(1)'></table>&lt;\"é"
    model = nn.Sequential()
    model.add_module(name, nn.LayerNorm(4))
    ways = {"called": model, "found": lambda x: getattr(model, name)(x)}
    report, tags, texts = crossfuse.explain(ways[way], torch.randn(2, 4)), set(), []

    class Reader(html.parser.HTMLParser):
        def handle_starttag(self, tag, _):
            tags.add(tag)

        def handle_data(self, data):
            texts.append(data)

    Reader().feed(report.html())
    assert name in [text.removeprefix("model.") for text in texts]
    assert "td" in tags
    assert not tags & {"img", "script"}
    assert report._repr_html_() in report.html()
    assert report.html().isascii()


def test_a_logged_graph_runs_with_its_calls_sizes_and_indices(tmp_path, caplog):
    table, weight = nn.Embedding(5, 8), torch.randn(8, 8)

    def fn(ids, step, scale):
        rows = table(ids // step - 1)[:, ::2].repeat(1, 2) @ weight
        return F.dropout(torch.linalg.matrix_exp(rows[:8]) * scale).gather(1, ids[:8, None] - 2)

    run = compiled(fn, dynamic=True, strict=False, products="library")
    with caplog.at_level(logging.DEBUG, logger="crossfuse"):
        for _ in range(2):
            run(torch.arange(9) % 7 + 2, torch.tensor(2), 0.5).sum().backward()
    graphs = [x.partition("\n")[2] for x in caplog.messages if x.startswith("imported a graph")]
    assert len(graphs) == 2
    for text in graphs:
        (tmp_path / "logged.xf").write_text(text)
        command = [PREFIX / "bin/crossfuse", "run", tmp_path / "logged.xf"]
        result = subprocess.run(command, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr


def test_long_work_shows_progress_only_on_a_terminal():
    code = """if True:
        import time
        from crossfuse import _native
        with _native.Progress("quick"):
            pass
        with _native.Progress("tracing"):
            time.sleep(1.5)
    """
    ours, theirs = pty.openpty()
    start = {"args": [sys.executable, "-c", code], "env": {**os.environ, "TERM": "xterm"}}
    with (
        subprocess.Popen(**start, stderr=theirs) as shown,
        subprocess.Popen(**start, stderr=subprocess.PIPE) as piped,
    ):
        assert (shown.wait(), piped.communicate()[1]) == (0, b"")
    os.close(theirs)
    written = os.read(ours, 4096).decode()
    os.close(ours)
    assert written.startswith("\rcrossfuse: tracing (")
    assert written.endswith("\r\x1b[K")
