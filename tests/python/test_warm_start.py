"""AOTAutograd's cache: a hit behaves as tracing does, and whatever tracing depends on is a miss."""

import contextlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from harness import check, compiled, is_direct, leaf
from torch._dynamo.utils import counters
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel

import crossfuse
from crossfuse._devices import PREFIX
from crossfuse.pytorch.cache import key
from crossfuse.pytorch.cache import torch_internals as caches
from crossfuse.pytorch.chunks import loop, rule

pytestmark = [
    pytest.mark.cpu,
    pytest.mark.skipif(not caches.is_supported(), reason="this PyTorch's cache is not used"),
]


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "inductor"))
    monkeypatch.delenv("TORCHINDUCTOR_AUTOGRAD_CACHE", raising=False)
    with torch._functorch.config.patch(enable_autograd_cache=True):
        yield


def hits(scenario):
    """How many graphs come from the cache, when Dynamo has forgotten all that it compiled."""
    torch.compiler.reset()
    counters.clear()
    scenario()
    return counters["aot_autograd"]["autograd_cache_hit"]


def twice(scenario):
    assert (hits(scenario), hits(scenario)) == (0, 1)


def block(x, w):
    return F.layer_norm(F.gelu(x @ w), w.shape[1:]).transpose(0, 1), x.amax(0)


def scale(x):
    return x * 3


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_hit_gives_eagers_results_and_gradients(dynamic):
    calls = [(leaf(n, 8), leaf(8, 16)) for n in ((5, 9) if dynamic else (5,))]
    twice(lambda: check(block, *calls, dynamic=dynamic, atol=1e-4, rtol=1e-4))


def test_a_hit_keeps_fallbacks_constants_and_sizes_from_data():
    def fn(x):
        rows = torch.linalg.qr(x + torch.tensor([1.0, -2.0, 0.5])).Q
        return rows[rows[:, 0] > -2].exp()

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        twice(lambda: check(fn, (torch.randn(9, 3),), strict=False))


def test_a_hit_keeps_a_loss_in_chunks(monkeypatch):
    def fn(x, w, labels):
        return F.cross_entropy(x @ w.t(), labels)

    def scenario():
        loops.clear()
        check(fn, (leaf(64, 4), leaf(200, 4), torch.randint(200, (64,))))
        assert loops

    monkeypatch.setitem(rule.LIMITS, "cpu", rule.Limits(1, 16, 1))
    loops, call = [], loop.Loop.__call__
    monkeypatch.setattr(loop.Loop, "__call__", lambda *x: loops.append(1) or call(*x))
    twice(scenario)


def test_a_hit_keeps_the_shortcuts():
    def inference():
        run, x, frames = compiled(scale), torch.ones(4), []
        run(x)
        sys.setprofile(lambda frame, *_: frames.append(frame.f_code.co_filename))
        run(x)
        sys.setprofile(None)
        assert not [name for name in frames if "_functorch" in name or "/crossfuse/" in name]

    def training():
        run, x = compiled(scale), leaf(4)
        for _ in range(2):
            (y := run(x)).sum().backward()
        assert is_direct(y)

    twice(inference)
    twice(training)


def double_first(x, y):
    x.mul_(2)
    return y + 1


def test_a_hit_still_hands_overlap_and_tangents_to_pytorch():
    def scenario():
        run, memory = compiled(double_first, strict=False), torch.arange(5.0)
        run(torch.ones(4), torch.ones(4))
        assert run(memory[1:], memory[:4]).tolist() == [1, 3, 5, 7]
        with forward_ad.dual_level():
            y = run(torch.ones(4), forward_ad.make_dual(torch.ones(4), torch.ones(4)))
            assert forward_ad.unpack_dual(y).tangent.tolist() == [1] * 4

    twice(scenario)


def test_a_hit_skips_the_branch_of_an_unused_result():
    def scenario():
        x, w = torch.zeros(3, requires_grad=True), leaf(3)
        compiled(lambda x, w: (x * 2, x.sqrt() * w))(x, w)[0].sum().backward()
        assert (x.grad.tolist(), w.grad) == ([2] * 3, None)

    twice(scenario)


def test_a_hit_has_the_guards_that_tracing_added():
    def fn(x):
        return F.adaptive_avg_pool1d(x.t(), 2)

    def scenario():
        run = compiled(fn, dynamic=True)
        for rows in (4, 6, 4):
            x = torch.randn(rows, 6)
            torch.testing.assert_close(run(x), fn(x))

    assert hits(scenario) == 0
    assert hits(scenario) > 0


@pytest.mark.parametrize("dynamic", [False, True])
def test_inputs_that_overlapped_when_traced_may_move(dynamic):
    def scenario():
        run = compiled(double_first, dynamic=dynamic, strict=False)
        for start, want in ((1, [1, 3, 5, 7]), (2, [1, 2, 5, 7])):
            memory = torch.arange(6.0)
            assert run(memory[start : start + 4], memory[:4]).tolist() == want

    # With dynamic sizes AOTAutograd adds a guard on the overlap, which a hit would lose.
    assert (hits(scenario), hits(scenario)) == (0, 0 if dynamic else 1)


def test_strict_and_freezing_hold_after_a_hit():
    def frozen():
        layer, x = torch.nn.Linear(8, 8).eval(), torch.randn(2, 8)
        with torch.no_grad():
            torch.testing.assert_close(compiled(layer, freezing=True)(x), layer(x))

    def refused():
        rows = torch.tensor([[0, 2]])
        y = compiled(lambda x: F.embedding_bag(rows, x, scale_grad_by_freq=True))(leaf(4, 3))
        with pytest.raises(crossfuse.errors.UnsupportedError, match="strict is set"):
            y.sum().backward()

    twice(frozen)
    twice(refused)


CHANGES = {
    "numerics": {"options": {"numerics": "fast"}},
    "products": {"options": {"products": "library"}},
    "device": {"options": {"device": "reference"}},
    "attention": {"context": lambda: sdpa_kernel(SDPBackend.MATH)},
    "the user's tag": {"context": lambda: torch.compiler.config.patch(cache_key_tag="mine")},
    "autocast": {"context": lambda: torch.autocast("cpu")},
    "offset": {"input": lambda: torch.ones(5)[1:]},
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_misses(change):
    def changed():
        with change.get("context", contextlib.nullcontext)():
            compiled(scale, **change.get("options", {}))(change.get("input", lambda: x)())

    x = torch.ones(4)
    with torch.no_grad():
        twice(lambda: compiled(scale)(x))
        twice(changed)


def test_graphs_that_differ_in_a_number_a_type_or_a_stride_share_no_entry():
    x = torch.randn(4, 4)
    for factor, y in ((2, x), (3, x), (3.0, x), (3, x.double()), (3, x.t()), (3, x.int())):
        for default in (torch.float32, torch.float64):
            torch.set_default_dtype(default)
            try:
                assert hits(lambda n=factor, y=y: check(lambda x: x * n / 2, (y,))) == 0
            finally:
                torch.set_default_dtype(torch.float32)


def test_an_error_names_the_line_of_the_function_that_ran():
    def first(x, i):
        return x[i]

    def second(x, i):
        return x[i]

    for fn in (first, second):
        with pytest.raises(IndexError, match=f"py:{fn.__code__.co_firstlineno + 1}"):
            compiled(fn)(torch.ones(3), torch.tensor([5]))


def test_the_code_behind_a_custom_op_may_change():
    for factor in (2, 3):
        with torch.library._scoped_library("warm", "FRAGMENT") as library:
            library.define("times(Tensor x) -> Tensor")
            library.impl("times", lambda x, n=factor: x * n, "CompositeImplicitAutograd")
            torch.compiler.reset()
            assert compiled(lambda x: torch.ops.warm.times(x))(torch.ones(1)).item() == factor


def test_saved_artifacts_fill_an_empty_cache(tmp_path):
    from torch.compiler._cache import CacheArtifactManager

    def scenario():
        check(scale, (leaf(4),))

    with CacheArtifactManager.with_fresh_cache():
        assert hits(scenario) == 0
        artifacts, _ = torch.compiler.save_cache_artifacts()
    shutil.rmtree(tmp_path / "inductor" / "aotautograd")
    torch.compiler.load_cache_artifacts(artifacts)
    assert hits(scenario) == 1


def reloaded(fn, path, *args, **options):
    compiled(fn, **options).aot_compile((args, {})).save_compiled_function(path)
    torch.compiler.reset()
    with open(path, "rb") as file:
        return torch.compiler.load_compiled_function(file)


def test_aot_compile_keeps_the_guards_and_the_shortcuts(tmp_path):
    run = reloaded(double_first, tmp_path / "f", torch.ones(4), torch.ones(4), strict=False)
    memory = torch.arange(5.0)
    with crossfuse.profile() as profile:
        assert run(torch.ones(4), torch.ones(4)).tolist() == [2] * 4
    assert profile.launches
    assert run(memory[1:], memory[:4]).tolist() == [1, 3, 5, 7]

    run, x = reloaded(scale, tmp_path / "f", leaf(4)), leaf(4)
    for _ in range(2):
        (y := run(x)).sum().backward()
    assert (is_direct(y), x.grad.tolist()) == (True, [6] * 4)


def test_aot_compile_keeps_control_flow_and_what_only_eager_can_run(tmp_path):
    def branch(x):
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x * 2,))

    def through_unfold(x):
        (y := x.clone()).unfold(0, 2, 1).add_(1)
        return F.max_pool1d(y[None], 2)

    for fn in (branch, through_unfold):
        run = reloaded(fn, tmp_path / "f", torch.ones(4), strict=False)
        for x in (torch.ones(4), -torch.ones(4)):
            torch.testing.assert_close(run(x), fn(x))


def test_aot_compile_refuses_another_builds_file(tmp_path, monkeypatch):
    reloaded(scale, tmp_path / "f", torch.ones(4))
    monkeypatch.setattr(key, "BUILD", "another")
    with open(tmp_path / "f", "rb") as file, pytest.raises(RuntimeError, match="another build"):
        torch.compiler.load_compiled_function(file)


CHILD = """
import torch, crossfuse
from torch._dynamo.utils import counters

@torch.compile(backend="crossfuse")
def double_first(x, y):
    x.mul_(2)
    return y + 1

with crossfuse.profile() as profile:
    assert double_first(torch.ones(4), torch.ones(4)).tolist() == [2] * 4
assert profile.launches
memory = torch.arange(5.0)
assert double_first(memory[1:], memory[:4]).tolist() == [1, 3, 5, 7]
torch.compiler.save_cache_artifacts()
print(counters["aot_autograd"]["total"], counters["aot_autograd"]["autograd_cache_hit"])
"""


def child(folder, **variables):
    """How many graphs reached the backend, and how many of those were hits."""
    (script := folder / "child.py").write_text(CHILD)
    printed = subprocess.check_output([sys.executable, script], env=os.environ | variables)
    return tuple(map(int, printed.split()))


def test_a_second_process_hits_unless_the_plugin_has_changed(tmp_path):
    assert (child(tmp_path), child(tmp_path)) == ((1, 0), (1, 1))
    plugin = (PREFIX / "lib/crossfuse/plugins/crossfuse_cpu.so").read_bytes()
    (tmp_path / "crossfuse_cpu.so").write_bytes(plugin + b"rebuilt")
    assert child(tmp_path, CROSSFUSE_PLUGIN_PATH=str(tmp_path)) == (1, 0)


def test_another_build_misses(tmp_path, monkeypatch):
    twice(lambda: compiled(scale)(torch.ones(4)))
    package = shutil.copytree(Path(key.__file__).resolve().parents[2], tmp_path / "crossfuse")
    monkeypatch.setattr(key, "__file__", str(package / "pytorch/cache/key.py"))
    assert key._identify_build() == key.BUILD
    with open(package / "pytorch/trace/decompositions/table.py", "a") as file:
        file.write("\n")
    monkeypatch.setattr(key, "BUILD", key._identify_build())
    assert hits(lambda: compiled(scale)(torch.ones(4))) == 0


@pytest.mark.full
def test_the_precompile_cache_skips_the_backend_and_keeps_its_guards(tmp_path):
    runs = [child(tmp_path, TORCH_CACHING_PRECOMPILE="1") for _ in range(2)]
    assert runs == [(1, 0), (0, 0)]
