"""The small run time, copied out of an installation, with C programs that are built against it."""

import importlib.util
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from conftest import ROOT
from torch import nn

import crossfuse

BUILD, CROSS = ROOT / "build/dev", ROOT / "build/aarch64"
pytestmark = [
    pytest.mark.cpu,
    pytest.mark.skipif(not (BUILD / "CMakeCache.txt").exists(), reason="needs a build tree"),
]
SYSTEM = re.compile(r"/(ld-linux.*|lib(c|m|gcc_s|stdc\+\+)\.so.*)$")
NUMBERS = torch.linspace(-2, 2, 16)


def run(*command, status=0, **options):
    result = subprocess.run(
        [*map(str, command)], capture_output=True, text=True, errors="replace", **options
    )
    assert result.returncode == status, result.stdout + result.stderr
    return result


def build(source, runtime, *more, compiler="cc"):
    program = runtime.parent / source.stem
    library = f"-L{runtime}", f"-Wl,-rpath,{runtime}", "-lcrossfuse_c"
    run(compiler, "-std=c99", "-Wall", "-Werror", source, f"-I{runtime}/include", *library, *more,
        "-o", program)  # fmt: skip
    return program


@pytest.fixture(scope="module")
def runtime(tmp_path_factory):
    folder = tmp_path_factory.mktemp("small")
    run("cmake", "--install", BUILD, "--prefix", folder / "full")
    (folder / "full/lib/crossfuse/runtime").rename(folder / "runtime")
    shutil.rmtree(folder / "full")
    return folder / "runtime"


@pytest.fixture(scope="module")
def example(runtime):
    return build(ROOT / "examples/run_model.c", runtime)


class Network(nn.Module):
    """With a product, a reduction, and functions from SLEEF and from the C library."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(16, 24)

    def forward(self, x):
        return self.layer(x.atan()).softmax(0) + x.double().sinh().sum().float()


@pytest.fixture
def saved(tmp_path):
    """A file without kernels, and its result."""
    network, path = Network().eval(), tmp_path / "model.xfm"
    crossfuse.save(torch.export.export(network, (NUMBERS,)), path, devices=())
    return path, network(NUMBERS).detach()


def alone(program, *arguments, status=0, **variables):
    """With no path, no home and no cache. The loader says what it opens, and in which process."""
    variables = {"LD_DEBUG": "files", **variables}
    result = run(program, *arguments, status=status, env=variables, cwd="/")
    assert len(set(re.findall(r"^ +(\d+):", result.stderr, re.M))) == 1
    return result


def numbers(result):
    return torch.tensor([*map(float, result.stdout.split())])


def add(path, *target):
    run(BUILD / "bin/crossfuse", "compile", path, *target)


def test_all_of_it_is_under_five_megabytes(runtime):
    assert sum(x.stat().st_size for x in runtime.rglob("*") if x.is_file()) < 5_000_000


def test_it_names_the_command_that_adds_its_kernels_and_then_needs_nothing_else(example, saved):
    path, want = saved
    refusal = alone(example, path, *NUMBERS.tolist(), status=1).stderr
    assert "has no kernels for cpu:0" in refusal
    add(*re.search(r"run: crossfuse compile (.*)", refusal)[1].split())

    result = alone(example, path, *NUMBERS.tolist())
    torch.testing.assert_close(numbers(result), want, rtol=1e-5, atol=1e-5)
    loaded = re.findall(r"calling init: (\S+)", result.stderr)
    assert [
        x for x in loaded if not x.startswith(str(example.parent)) and not SYSTEM.search(x)
    ] == []
    assert any(x.endswith("crossfuse_cpu.so") for x in loaded)


@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"), reason="x86")
def test_it_takes_a_target_that_this_processor_can_run(example, saved):
    path, want = saved
    arguments, limited = [path, *NUMBERS.tolist()], {"CROSSFUSE_CPU_TARGET": "avx2"}
    add(path, "--target", "avx512")
    assert "has no kernels" in alone(example, *arguments, status=1, **limited).stderr
    for target in ("sse2", "avx2"):
        add(path, "--target", target)
        torch.testing.assert_close(numbers(alone(example, *arguments)), want, rtol=1e-5, atol=1e-5)


class Mixed(Network):
    """With products of bytes and of bfloat16 too, for which some processors have instructions."""

    def __init__(self):
        super().__init__()
        self.register_buffer("bytes", torch.randint(-128, 128, (2, 48, 48), dtype=torch.int8))
        self.register_buffer("halves", torch.randint(-3, 4, (2, 48, 48)).bfloat16())

    def forward(self, x):
        step = x[-1]
        exact = torch._int_mm(self.bytes[0] + step.char(), self.bytes[1]).sum(0)
        rounded = ((self.halves[0] * step.bfloat16()) @ self.halves[1]).float().sum(0)
        return torch.cat([super().forward(x), exact / 1024, rounded])


@pytest.mark.full
@pytest.mark.skipif(not (CROSS / "lib/libcrossfuse_c.so").exists(), reason="scripts/test-aarch64")
def test_a_model_that_was_compiled_here_runs_on_aarch64(tmp_path):
    run("cmake", "--install", CROSS, "--component", "runtime", "--prefix", tmp_path)
    sysroot, path, model = ROOT / "build/sysroot-aarch64", tmp_path / "model.xfm", Mixed().eval()
    cross = "--target=aarch64-linux-gnu", f"--sysroot={sysroot}", "-fuse-ld=lld"
    runtime = tmp_path / "lib/crossfuse/runtime"
    program = build(ROOT / "examples/run_model.c", runtime, *cross, compiler="clang-19")
    crossfuse.save(torch.export.export(model, (NUMBERS,)), path)

    def emulate(cpu, status=0):
        emulator = shutil.which("qemu-aarch64"), "-L", sysroot, "-cpu", cpu
        return alone(*emulator, program, path, *NUMBERS.tolist(), status=status)

    # The file so far suits only later processors, or another architecture's.
    for cpu, target in [("max", "neon-bf16"), ("neoverse-n1", "neon-dot"), ("cortex-a72", "neon")]:
        assert "has no kernels" in emulate(cpu, status=1).stderr
        add(path, "--target", target)
        result = emulate(cpu)
        torch.testing.assert_close(numbers(result), model(NUMBERS).detach(), rtol=1e-5, atol=1e-5)
        loaded = re.findall(r"calling init: (\S+(?:absl|sleef)\S+)", result.stderr)
        assert loaded and all(x.startswith(str(runtime)) for x in loaded)


def test_it_refuses_the_kernels_of_another_build(runtime, example, saved, tmp_path):
    path, _ = saved
    plugin = (BUILD / "lib/crossfuse/plugins/crossfuse_cpu.so").read_bytes()
    (identity,) = re.findall(rb'"(\w+)"', (BUILD / "backends/cpu/build_id.c").read_bytes())
    (tmp_path / "other.so").write_bytes(plugin.replace(identity, identity[::-1]))
    add(path, "--plugin", tmp_path / "other.so")
    assert "only another build's kernels" in alone(example, path, 1, status=1).stderr


@pytest.mark.skipif(not (BUILD / "lib/crossfuse/simulators/cuda").exists(), reason="needs CUDA")
def test_saved_cubins_run_without_nvrtc_on_tensors_that_stay_on_the_device(
    runtime, saved, tmp_path
):
    path, want = saved
    shutil.copy(BUILD / "lib/crossfuse/plugins/crossfuse_cuda.so", tmp_path)
    driver = BUILD / "lib/crossfuse/simulators/cuda"
    program = build(Path(__file__).with_name("on_device.c"), runtime, driver / "libcuda.so.1")
    variables = {
        "CROSSFUSE_PLUGIN_PATH": str(tmp_path),
        "CROSSFUSE_NVRTC": str(tmp_path / "absent.so"),
        "CROSSFUSE_SIMULATE": "cuda",
        "LD_LIBRARY_PATH": str(driver),
    }
    arguments = [program, path, *NUMBERS.tolist()]
    refusal = alone(*arguments, status=1, **variables).stderr
    add(path, "--device", "cuda", "--target", re.search(r"--target (sm_\d+)", refusal)[1])
    result = alone(*arguments, **variables)
    torch.testing.assert_close(numbers(result), want, rtol=1e-5, atol=1e-5)
    assert "nvrtc" not in result.stderr


SENTENCES = [
    "A man is playing a guitar.",
    "Someone strums an instrument, doesn't he?",
    "Le café coûte 3,50 € à Zürich!",
    "",
    "unbelievably long " * 150,
]


@pytest.mark.full
def test_the_embedding_example_gives_the_results_of_transformers(runtime, tmp_path):
    transformers = pytest.importorskip("transformers")
    if not (found := importlib.util.find_spec("blingfire")):
        pytest.skip("needs blingfire")
    tokenizer, path = Path(found.origin).parent, tmp_path / "minilm.xfm"
    run(sys.executable, ROOT / "examples/embed/save.py", path, env=os.environ)
    library = tokenizer / "libblingfiretokdll.so", f"-Wl,-rpath,{tokenizer}"
    program = build(ROOT / "examples/embed/embed.c", runtime, *library)
    result = alone(program, "--vectors", path, tokenizer / "bert_base_tok.bin", *SENTENCES)
    alone(program, path, tokenizer / "bert_base_tok.bin", os.fsdecode(b"caf\xe9"), status=1)

    name = "sentence-transformers/all-MiniLM-L6-v2"
    settings = {"padding": True, "truncation": True, "max_length": 256, "return_tensors": "pt"}
    batch = transformers.AutoTokenizer.from_pretrained(name)(SENTENCES, **settings)
    with torch.no_grad():
        tokens = transformers.AutoModel.from_pretrained(name)(**batch).last_hidden_state
    want = nn.functional.normalize((tokens * batch.attention_mask[..., None]).sum(1))
    torch.testing.assert_close(numbers(result).view_as(want), want, rtol=0, atol=1e-5)
